"""The rows of an evaluation, as JSON and as a table."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from intentkv_jax.api.settings import Budget, Settings
from intentkv_jax.utils.files import replacing

VERSION = 1

type Row = dict[str, Any]


def heading(settings: Settings, budget: Budget | None) -> Row:
    """What a row was measured with."""
    return {
        "version": VERSION,
        "policy": "-no-".join([settings.policy, *sorted(settings.ablated)]),
        "head": settings.head,
        "budget": budget,
        "page_size": settings.page_size,
    }


def label(row: Row) -> str:
    return f"{row['policy']}={row['head']}" if row["head"] else row["policy"]


def write_json(path: Path, rows: Sequence[Row]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(rows, indent=2, default=int).encode() + b"\n")


def table(rows: Sequence[Row], columns: Mapping[str, Callable[[float], str]], intervals: Sequence[str]) -> str:
    """`columns` gives each figure's format, and `intervals` names those that show theirs."""

    def cell(row: Row, figure: str) -> str:
        if row[figure] is None:
            return "-"
        show = columns[figure]
        spread = f" ({' to '.join(map(show, row[f'{figure}_interval']))})" if figure in intervals else ""
        return show(row[figure]) + spread

    lines = [["policy", "budget", *columns]]
    lines += [[label(row), str(row["budget"] or "-"), *(cell(row, figure) for figure in columns)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in lines)
