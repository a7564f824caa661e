"""Write an HTML page that shows how many heads still hold each token of a session, turn by turn."""

import argparse
from pathlib import Path

from intentkv_jax.api.errors import SettingsError
from intentkv_jax.api.session import Session
from intentkv_jax.utils.files import check_outputs, replacing
from intentkv_jax.utils.progress import progress
from serve.cli.options import add_engine_flags, settings_from
from serve.loading import load_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", type=Path, help="a file or a folder of recorded sessions")
    parser.add_argument("--session", type=int, default=0, metavar="N", help="which one, counted from 0 (default: 0)")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the HTML page")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    # These import numpy and the tokenizers, which --help should not wait for.
    from train.evaluation.inspection import Setup, build_page, probe_turns
    from train.traces import TraceError, render, trace_files

    settings = settings_from(args)
    session = _choose(args.traces, args.session)
    check_outputs(trace_files(args.traces), {"the output": args.output})
    with load_engine(args.model, settings) as engine:
        context = engine.limits.max_model_len
        rendered = render(engine.chat, session, context)
        if not (turns := len(rendered.replies)):
            raise TraceError(f"Session {session.id!r} has no reply within the context of {context:,} tokens.")
        holders = progress(probe_turns(engine, rendered), total=turns, unit="turn")
        page = build_page(Setup.of(engine), engine.chat, rendered, holders)
    with replacing(args.output) as file:
        file.write(page.encode())
    print(f"Wrote {args.output}: session {session.id!r}, {turns} turns, {len(rendered.tokens):,} tokens.")
    if turns < len(session.prompts()) or len(rendered.tokens) == context:
        print(f"The session is cut to fit the context of {context:,} tokens.")
    return 0


def _choose(traces: Path, wanted: int) -> Session:
    from train.traces import read_traces

    if wanted < 0:
        raise SettingsError(f"--session must be at least 0, not {wanted}.")
    for index, session in enumerate(read_traces(traces)):
        if index != wanted:
            continue
        if not session.prompts():
            raise SettingsError(f"Session {session.id!r} has no assistant message, so it has no turn to show.")
        return session
    raise SettingsError(f"--session is {wanted}, but the sessions in {traces} are numbered 0 to {index}.")
