"""What every command line shares: short errors, logging, and exit statuses."""

import argparse
import logging
import sys
from collections.abc import Callable
from typing import NoReturn

from intentkv_jax.errors import IntentKVError

MODEL_HELP = "a Hugging Face name, a model folder, or a folder written by `intentkv convert`"
INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def run_command(name: str, run: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """A user's error becomes one line, with no traceback."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("intentkv").setLevel(logging.INFO)
    try:
        return run(args)
    except KeyboardInterrupt as stop:
        _complain(name, "Interrupted.", stop)
        return INTERRUPTED
    except (IntentKVError, OSError) as error:
        _complain(name, str(error), error)
        return 1


def _complain(name: str, message: str, cause: BaseException) -> None:
    words = " ".join([message, *getattr(cause, "__notes__", ())]).splitlines()
    print(f"{name}:", *words, file=sys.stderr)
