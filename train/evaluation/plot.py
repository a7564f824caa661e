"""Quality against live rows, one line for each policy."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from intentkv_jax.utils.files import replacing
from train.evaluation.report import Row, caveats, evicted_nothing, label

PANELS = {"kl": "KL from the full cache (nats a token)", "argument_match": "argument match"}


def write_plot(path: Path, rows: Sequence[Row]) -> None:
    """The first row is the full cache's. A row that evicted nothing gets a caveat and no point."""
    full, pruned, notes = rows[0], [row for row in rows[1:] if not evicted_nothing(row)], caveats(rows)
    figures = [figure for figure in PANELS if full[figure] is not None]
    canvas = Figure(figsize=(5.5 * len(figures) + 1.5, 4.2 + 0.15 * len(notes)), layout="constrained")
    for axes, figure in zip(canvas.subplots(1, len(figures), squeeze=False)[0], figures, strict=True):
        if figure == "kl" and pruned and all((row["kl_interval"] or [row["kl"]])[0] > 0 for row in pruned):
            axes.set_yscale("log")
        else:
            axes.axhline(full[figure], color="black", linestyle="--", linewidth=1, label="full cache")
        for index, (name, group) in enumerate(groupby(pruned, label)):
            _draw(axes, figure, name, sorted(group, key=lambda row: row["live_rows"]), f"C{index}")
        axes.set(xlabel="live KV rows a head, mean over replies", ylabel=PANELS[figure])
        axes.grid(alpha=0.3)
    canvas.legend(*canvas.axes[-1].get_legend_handles_labels(), loc="outside right upper")
    sample = "1 session" if full["sessions"] == 1 else f"{full['sessions']} sessions, 95% intervals"
    canvas.suptitle(f"{full['model']}: {sample}", parse_math=False)
    if notes:
        canvas.supxlabel("\n".join(notes), fontsize=8, parse_math=False, wrap=True)
    with replacing(path) as file:
        canvas.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def _draw(axes: Axes, figure: str, name: str, rows: Sequence[Row], color: str) -> None:
    for row in rows:
        if interval := row[f"{figure}_interval"]:
            axes.vlines(row["live_rows"], *interval, color=color, alpha=0.4)
    for is_auto, style, text in ((False, "o-", name), (True, "*", f"{name}, auto")):
        if points := [(row["live_rows"], row[figure]) for row in rows if (row["budget"] == "auto") == is_auto]:
            axes.plot(*zip(*points, strict=True), style, color=color, label=text, markersize=12 if is_auto else 5)
