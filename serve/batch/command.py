"""Answer a JSONL file of requests. Run it again to resume."""

import argparse
import json
import logging
import time
from pathlib import Path
from typing import Any

from intentkv_jax.errors import IntentKVError, RequestError
from intentkv_jax.settings import Settings
from serve.batch.errors import BatchError, writing
from serve.batch.output import Output, make_stamp
from serve.batch.report import describe_engine, make_report, summarize
from serve.batch.runner import run_lines
from serve.batch.source import Entry, Line, Source
from serve.options import add_engine_flags, load_engine, settings_from
from train.files import check_outputs, replacing
from train.progress import progress

log = logging.getLogger("intentkv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help='OpenAI Batch lines, or bare {"messages": ...} lines')
    parser.add_argument("-o", "--output", type=Path, required=True, help="OpenAI Batch output lines")
    parser.add_argument("--report", type=Path, help="also write the summary here, as JSON")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    if not args.input.is_file():
        problem = "must be a regular file, not a folder, pipe or device" if args.input.exists() else "does not exist"
        raise BatchError(f"The input {args.input} {problem}.")
    check_outputs([args.input], {"the output": args.output, "the report": args.report})
    with args.input.open("rb") as reader, args.output.open("a+b", buffering=0) as writer:
        source = Source(args.input, reader)
        output = Output(args.output, writer, make_stamp(source.digest, args.model, settings))
        pending = [entry for entry in source.index() if entry.number not in output.done]
        if source.labels:
            log.info("Ignoring keys that are not request fields: %s", ", ".join(sorted(source.labels)))
        engine = None
        try:
            if any(entry.key for entry in pending):
                engine = _answer(args.model, settings, source, pending, output)
            else:
                for line in map(source.read, pending):
                    if isinstance(line.content, RequestError):
                        output.write(line, line.content)
        except (IntentKVError, KeyboardInterrupt) as stop:
            if saved := output.answered + output.failed:
                total = len(output.done) + len(pending)
                stop.add_note(f"{saved:,} of {total:,} lines are saved: run the command again to resume.")
            raise
        output.sync()

    report = make_report(str(args.input), output, engine)
    print(summarize(report))
    # A run with nothing to do keeps the figures of the run that did the work.
    if args.report and (pending or not args.report.exists()):
        with writing(args.report), replacing(args.report) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")
    return 0 if output.answered else 1


def _answer(model: str, settings: Settings, source: Source, pending: list[Entry], output: Output) -> dict[str, Any]:
    # Nothing is written until the model has loaded: a misspelt --model must not stamp the output.
    started = time.perf_counter()
    with load_engine(model, settings) as engine:
        loaded = time.perf_counter()
        done = len(output.done)
        with progress(total=done + len(pending), initial=done, unit="line") as bar:

            def record(line: Line, result: dict[str, Any] | RequestError) -> None:
                output.write(line, result)
                bar.update()

            run_lines(engine, map(source.read, pending), record)
        return describe_engine(engine, loaded - started, time.perf_counter() - loaded)
