"""The `intentkv` command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from intentkv_jax.errors import IntentKVError
from serve import convert, demo, evaluate, inspect
from serve.batch import command as batch

COMMANDS = {"batch": batch, "convert": convert, "demo": demo, "eval": evaluate, "inspect": inspect}
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="intentkv", description="An inference engine for long agent sessions.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("intentkv").setLevel(logging.INFO)
    try:
        return COMMANDS[args.command].run(args)
    except KeyboardInterrupt as stop:
        _complain(args.command, "Interrupted.", stop)
        return INTERRUPTED
    except (IntentKVError, OSError) as error:
        _complain(args.command, str(error), error)
        return 1


def _complain(command: str, message: str, cause: BaseException) -> None:
    words = " ".join([message, *getattr(cause, "__notes__", ())]).splitlines()
    print(f"intentkv {command}:", *words, file=sys.stderr)
