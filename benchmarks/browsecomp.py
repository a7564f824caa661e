"""Run BrowseComp-Plus's Qwen agent against `intentkv serve`, over policies and budgets. Run it again to resume.

Flags that are not listed here go to the server.
"""

import argparse
import contextlib
import csv
import json
import os
import subprocess
import sys
import urllib.request
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import logged_process, running_server
from intentkv_jax.api.errors import IntentKVError
from intentkv_jax.utils.command import Parser, positive, run_command
from serve.cli.options import settings_from
from serve.cli.serve import add_arguments

# The client always sends a temperature of 0.7 but no top_k, so a default top_k of 1 makes it greedy.
SERVER_FLAGS = ("--yarn-factor", "4", "--yarn-original-length", "32768", "--override-generation-config", '{"top_k": 1}')
CLIENT_VARIABLES = {"QWEN_AGENT_MAX_LLM_CALL_PER_RUN": "32", "QWEN_AGENT_DEFAULT_MAX_INPUT_TOKENS": "1000000"}
RESERVED_FLAGS = {
    "--policy": "give --policies",
    "--budget": "give --budgets",
    "--head": "give --policies NAME=FOLDER",
    "--port": "each server takes a free one",
    "--served-model-name": "the client asks for --model",
    "--api-key": "the client sends none",
}

type Queries = Mapping[str, str]


class SweepError(IntentKVError):
    pass


@dataclass(frozen=True)
class Cell:
    """One policy at one budget."""

    folder: Path
    flags: tuple[str, ...]

    def record(self, query_id: str) -> Path:
        return self.folder / "runs" / f"run_{query_id}.json"

    def evaluations(self, queries: Queries) -> list[dict[str, Any]]:
        found = map(_read_json, self.folder.glob("evals/**/run_*_eval.json"))
        return [evaluation for evaluation in found if evaluation and str(evaluation["query_id"]) in queries]


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="browsecomp", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--checkout", type=Path, required=True, help="a clone of texttron/BrowseComp-Plus, set up as it says")
    add("--python", type=Path, help="of that clone's environment (default: its .venv)")
    add("--mcp-url", required=True, help="of its retriever, already running")
    add("-o", "--output", type=Path, required=True, help="a folder")
    add("--model", default="Qwen/Qwen3-8B", help="(default: %(default)s)")
    add("--policies", nargs="+", default=["full", "intentkv", "paper-rule", "streaming", "snapkv", "h2o"])
    add("--budgets", nargs="+", type=positive, default=[8192, 16384])
    add("--workers", type=positive, default=16, help="queries under way at once (default: %(default)s)")
    add("--limit", type=positive, help="only the first so many queries")
    add("--no-judge", dest="judge", action="store_false", help="leave judging to a later run")
    args, args.server_flags = parser.parse_known_args(argv)
    return run_command(parser.prog, sweep, args)


def sweep(args: argparse.Namespace) -> int:
    args.checkout, output = args.checkout.absolute(), args.output.absolute()
    args.python = (args.python or args.checkout / ".venv/bin/python").absolute()
    if not args.python.is_file():
        raise SweepError(f"{args.python} does not exist. Set up the clone, or give --python.")
    with (args.checkout / "topics-qrels/queries.tsv").open(newline="", encoding="utf-8") as file:
        queries = {row[0].strip(): row[1] for row in list(csv.reader(file, delimiter="\t"))[: args.limit]}

    cells = list(_cells(args, output))
    for cell in cells:
        _answer(args, cell, queries)
    # Only now, since the judge needs the GPU to itself.
    for cell in cells if args.judge else ():
        if len(cell.evaluations(queries)) < sum(cell.record(name).exists() for name in queries):
            flags = ["--input_dir", cell.folder / "runs", "--eval_dir", cell.folder / "evals"]
            with _in_checkout(args, "scripts_evaluation/evaluate_run.py", flags, cell.folder / "judge.log") as judge:
                _wait(judge, cell.folder / "judge.log")
    rows = [json.dumps(_summarize(cell, queries)) + "\n" for cell in cells]
    (output / "summary.jsonl").write_text("".join(rows))
    sys.stdout.writelines(rows)
    return 0


def _cells(args: argparse.Namespace, output: Path) -> Iterator[Cell]:
    """Checks every server's flags, since the last one starts days after the first."""
    for flag in args.server_flags:
        if reason := RESERVED_FLAGS.get(name := flag.partition("=")[0]):
            raise SweepError(f"{name} cannot go to the server: {reason}.")
    server = Parser(prog="intentkv serve", allow_abbrev=False)
    add_arguments(server)
    folders = set()
    for entry in args.policies:
        policy, _, head = entry.partition("=")
        for budget in [None] if policy == "full" else args.budgets:
            flags = ["--model", args.model, *SERVER_FLAGS, *args.server_flags, "--policy", policy]
            flags += ["--budget", str(budget)] if budget else []
            flags += ["--head", head] if head else []
            folder = output / (f"{policy}-{budget}" if budget else policy)
            settings_from(server.parse_args(flags))
            if folder in folders:
                raise SweepError(f"{folder.name} is asked for twice. To compare heads, give each its own --output.")
            folders.add(folder)
            stamp = folder / "flags.json"
            if any(folder.glob("**/run_*.json")) and _read_json(stamp) != flags:
                raise SweepError(f"{folder} was run with other flags, which {stamp} lists.")
            (folder / "runs").mkdir(parents=True, exist_ok=True)
            stamp.write_text(json.dumps(flags))
            yield Cell(folder, tuple(flags))


def _answer(args: argparse.Namespace, cell: Cell, queries: Queries) -> None:
    """The client runs one query at a time, and names its records by the second, so each worker has its own folder."""
    _collect(cell)
    pending = [(name, text) for name, text in queries.items() if not cell.record(name).exists()]
    if not pending:
        return
    print(f"{cell.folder.name}: {len(pending)} queries to run.", file=sys.stderr)
    with running_server(cell.flags, cell.folder / "server.log") as url, contextlib.ExitStack() as running:
        workers = []
        for number in range(min(args.workers, len(pending))):
            folder = cell.folder / "workers" / str(number)
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "queries.tsv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, delimiter="\t").writerows(pending[number :: args.workers])
            flags = ["--model", args.model, "--model-server", f"{url}/v1", "--mcp-url", args.mcp_url]
            flags += ["--query", folder / "queries.tsv", "--output-dir", folder]
            flags += ["--query-template", "QUERY_TEMPLATE"]
            log = folder / "client.log"
            workers.append((running.enter_context(_in_checkout(args, "search_agent/qwen_client.py", flags, log)), log))
        for worker, log in workers:
            _wait(worker, log)
        _collect(cell)
        try:
            # The client carries on past a query that fails, and so past a server that has died.
            _get(f"{url}/health")
        except OSError as error:
            raise SweepError(f"The server failed: see {cell.folder / 'server.log'}.") from error
        with (cell.folder / "metrics.txt").open("a") as file:
            file.write(_get(f"{url}/metrics"))


def _collect(cell: Cell) -> None:
    for path in cell.folder.glob("workers/*/run_*.json"):
        if record := _read_json(path):
            path.replace(cell.record(record["query_id"]))


def _summarize(cell: Cell, queries: Queries) -> dict[str, Any]:
    """Completion and true accuracy are over all queries, so that one which left no record counts as wrong."""
    records = [record for name in queries if (record := _read_json(cell.record(name)))]
    completed = sum(record["status"] == "completed" for record in records)
    evaluations = cell.evaluations(queries)
    correct = sum(bool(evaluation["judge_result"].get("correct")) for evaluation in evaluations)
    judged = len(evaluations) == len(records)

    totals: Counter[str] = Counter()
    metrics = cell.folder / "metrics.txt"
    for family in text_string_to_metric_families(metrics.read_text() if metrics.exists() else ""):
        totals[family.name.removeprefix("intentkv_")] += sum(sample.value for sample in family.samples)

    def share(part: float, whole: float) -> float | None:
        return round(part / whole, 4) if whole else None

    return {
        "cell": cell.folder.name,
        "queries": len(queries),
        "missing": len(queries) - len(records),
        "evaluated": len(evaluations),
        "completion": share(completed, len(queries)),
        "raw_accuracy": share(correct, completed) if judged else None,
        "true_accuracy": share(correct, len(queries)) if judged else None,
        "prefix_hit": share(totals["cached_tokens"], totals["prompt_tokens"]),
        "peak_kv_share": share(totals["peak_kv_bytes"], totals["full_kv_bytes"]),
        "kv_read_share": share(totals["kv_bytes_read"], totals["full_kv_bytes_read"]),
    }


def _in_checkout(
    args: argparse.Namespace, script: str, flags: Sequence[Any], log: Path
) -> contextlib.AbstractContextManager[subprocess.Popen]:
    # The judge imports from the clone's root before it puts that on its path.
    variables = CLIENT_VARIABLES | dict(os.environ) | {"PYTHONPATH": str(args.checkout)}
    return logged_process([args.python, script, *flags], log, cwd=args.checkout, env=variables)


def _wait(process: subprocess.Popen, log: Path) -> None:
    if status := process.wait():
        raise SweepError(f"A process ended with status {status}: see {log}.")


def _get(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return response.read().decode()


def _read_json(path: Path) -> Any:
    """None if the file is missing, or was cut off by a kill."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


if __name__ == "__main__":
    sys.exit(main())
