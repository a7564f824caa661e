"""Train a retention head on recorded sessions. The model stays frozen, and a killed run resumes."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from intentkv_jax.api.settings import DTYPES, Settings
from intentkv_jax.policies.registry import LEARNED
from intentkv_jax.utils.command import MODEL_HELP, Parser, positive, run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help=MODEL_HELP)
    add("--data", required=True, nargs="+", type=Path, metavar="TRACES", help="files or folders of recorded sessions")
    add("--out", required=True, type=Path, metavar="FOLDER", help="where the head goes")
    add("--policy", choices=LEARNED, default="intentkv", help="whose head to train (default: %(default)s)")
    add("--dtype", choices=DTYPES, default=Settings.dtype, help="of the frozen model (default: %(default)s)")
    add("--max-tokens", type=positive, default=32768, metavar="N", help="cut sessions here (default: %(default)s)")
    add("--sessions", type=positive, metavar="N", help="use at most N sessions of each --data entry (default: all)")
    add("--every", type=positive, default=1, metavar="N", help="use every Nth session (default: %(default)s)")
    add("--short-system", action="store_true", help="save time: drop tool schemas and cut system messages short")
    add("--devices", type=positive, metavar="N", help="use the first N devices (default: all)")


def run(args: argparse.Namespace) -> int:
    # This imports jax, which --help should not wait for.
    from train.recipes.training import Options, train

    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    train(args.model, args.data, args.out, options, args.devices)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m train.residual", description=__doc__)
    add_arguments(parser)
    return run_command("train.residual", run, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
