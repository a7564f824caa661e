"""Peak memory of `intentkv batch` by the length of its input: a whole run, and a run that resumes near the end.

Other flags go to the command. With `--ray`, the memory is the driver's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import timed

LEFT = 1000


def write_model(folder: Path) -> None:
    # In another process, since Linux counts a parent's memory towards the peak of its children.
    script = "import sys, tests.tiny; tests.tiny.write_tiny_model(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, folder], check=True)


def write_requests(path: Path, count: int) -> None:
    with path.open("w") as file:
        for index in range(count):
            line = {"id": f"request-{index}", "messages": [{"role": "user", "content": str(index)}], "max_tokens": 1}
            file.write(json.dumps(line) + "\n")


def keep_lines(path: Path, count: int) -> None:
    with path.open("r+b") as file:
        file.truncate(sum(len(file.readline()) for _ in range(count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--kv-memory", default="16MiB", help="small, so that the shortest input fills the pool too")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        model, requests, replies, report = (Path(name) / part for part in ("model", "in", "out", "report"))
        write_model(model)
        command = ("serve", "batch", requests, "-o", replies, "--report", report, "--model", model)

        def measure() -> dict:
            figures = timed(*command, "--kv-memory", args.kv_memory, *flags)
            return json.loads(report.read_text())["lines"] | figures

        # Fitting the head and compiling would otherwise set the first peak.
        write_requests(requests, LEFT)
        measure()
        for count in args.lines:
            write_requests(requests, count)
            for kept in (0, max(count - LEFT, 0)):
                keep_lines(replies, kept)
                print(json.dumps(measure()), flush=True)


if __name__ == "__main__":
    main()
