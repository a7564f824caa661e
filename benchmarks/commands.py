"""Wall time and peak memory of each command, on a small input and on one ten times as large."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from intentkv_jax.policies.registry import POLICIES
from serve.cli.demo import MODEL
from train.traces.generated import generate_session


def timed(*words: object) -> dict:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([sys.executable, "-m", *map(str, words)], stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise RuntimeError(errors.read())
    return {"seconds": time.perf_counter() - start, "peak_rss_mb": usage.ru_maxrss / 1e3}


def write_inputs(folder: Path, count: int) -> tuple[Path, Path]:
    """Sessions of about 1,000 tokens: as traces, and as requests for each one's last reply."""
    sessions = [generate_session(seed, questions=3) for seed in range(count)]
    options = {"max_tokens": 8, "temperature": 0}
    requests = [{"messages": one.prompts()[-1], "tools": one.tools, **options} for one in sessions]
    paths = folder / f"traces-{count}.jsonl", folder / f"requests-{count}.jsonl"
    for path, lines in zip(paths, (map(asdict, sessions), requests), strict=True):
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return paths


def cases(folder: Path, model: str, policies: list[str]) -> Iterator[tuple[dict, tuple]]:
    engine = ("--model", model, "--budget", 256)
    yield {"command": "--help"}, ("serve", "--help")
    yield {"command": "convert"}, ("serve", "convert", model, "-o", folder / "converted")
    for count in (1, 10):
        traces, requests = write_inputs(folder, count)
        for policy in policies:
            case, out = {"sessions": count, "policy": policy}, folder / f"{policy}-{count}"
            train = ("train.residual", "--model", model, "--data", traces, "--out", out, "--policy", policy)
            if policy in ("intentkv", "paper"):
                yield {"command": "train.residual", **case}, train
            chosen = ("--policy", policy, *(("--head", out) if policy == "paper" else ()))
            yield {"command": "batch", **case}, ("serve", "batch", requests, "-o", f"{out}.jsonl", *engine, *chosen)
        yield {"command": "eval", "sessions": count}, ("serve", "eval", traces, *engine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--policy", nargs="+", choices=POLICIES, default=POLICIES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for case, words in cases(Path(folder), args.model, args.policy):
            print(json.dumps(case | timed(*words)), flush=True)


if __name__ == "__main__":
    main()
