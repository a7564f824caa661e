"""The full cache's replay, kept in a file for later runs."""

import hashlib
import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from intentkv_jax.engine import Engine
from intentkv_jax.utils.files import replacing
from intentkv_jax.utils.folders import locate_model
from train.evaluation.errors import EvaluationError
from train.evaluation.measure import States
from train.evaluation.sums import SessionSums
from train.traces import Rendered

VERSION = 1


def reference_key(engine: Engine, sessions: Sequence[Rendered]) -> dict[str, Any]:
    """All that the full cache's hidden states depend on. The names appear in a refusal."""
    digest = hashlib.sha256()
    for session in sessions:
        digest.update(json.dumps([session.tokens.tolist(), np.asarray(session.replies).tolist()]).encode())
    return {
        "format version": VERSION,
        "model": locate_model(engine.name),
        "dtype": engine.settings.dtype,
        "RoPE": repr(engine.config.rope),
        "hash of the sessions' tokens": digest.hexdigest()[:32],
    }


@dataclass(frozen=True)
class Reference:
    tallies: list[SessionSums]
    states: States
    page_size: int
    """That of the tallies. The states hold at any page size."""

    def save(self, path: Path, key: dict[str, Any]) -> None:
        about = {"key": key, "page_size": self.page_size, "tallies": [asdict(tally) for tally in self.tallies]}
        arrays: dict[str, Any] = {_name(*at): hidden for at, hidden in self.states.items()}
        with replacing(path) as file:
            np.savez(file, about=json.dumps(about, default=int), **arrays)

    @classmethod
    def load(cls, path: Path, key: dict[str, Any]) -> Self:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                about = json.loads(stored["about"].item())
                for name, wanted in key.items():
                    if (found := about["key"][name]) != wanted:
                        raise EvaluationError(
                            f"The reference {path} is of another run: its {name} is {found}, not {wanted}. "
                            "Name another file, or delete it."
                        )
                tallies = [SessionSums(**tally) for tally in about["tallies"]]
                turns = [(index, turn) for index, tally in enumerate(tallies) for turn in range(tally.turns)]
                return cls(tallies, {at: stored[_name(*at)] for at in turns}, about["page_size"])
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise EvaluationError(f"{path} is not a reference that `intentkv eval` wrote, or is damaged.") from error


def _name(index: int, turn: int) -> str:
    return f"hidden_{index}_{turn}"
