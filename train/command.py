"""What every command line shares: short errors, logging, and exit statuses."""

import argparse
import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn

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
    _configure_stderr()
    try:
        return run(args)
    except KeyboardInterrupt as stop:
        _complain(name, "Interrupted.", stop)
        return INTERRUPTED
    except (IntentKVError, OSError) as error:
        _complain(name, str(error), error)
        return 1


def _configure_stderr() -> None:
    """Orbax raises a failed read or write, but also prints it, and once more for each transfer still in flight."""

    def unraisable(event: Any) -> None:
        if repr(event.exc_value) != "RuntimeError('Event loop is closed')":
            sys.__unraisablehook__(event)

    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = unraisable
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: not (record.name == "absl" and record.exc_info))
    logging.basicConfig(format="%(message)s", handlers=[handler])
    logging.getLogger("intentkv").setLevel(logging.INFO)


def _complain(name: str, message: str, cause: BaseException) -> None:
    words = " ".join([message, *getattr(cause, "__notes__", ())]).splitlines()
    print(f"{name}:", *words, file=sys.stderr)
