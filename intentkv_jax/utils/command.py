"""What every command line shares: short errors, logging, and exit statuses."""

import argparse
import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from intentkv_jax.api.errors import IntentKVError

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
    configure_logging()
    try:
        return run(args)
    except KeyboardInterrupt as stop:
        _complain(name, "Interrupted.", stop)
        return INTERRUPTED
    except (IntentKVError, OSError) as error:
        _complain(name, str(error), error)
        return 1


def configure_logging() -> None:
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _print_unraisable
    handler = logging.StreamHandler()
    handler.addFilter(_is_shown)
    logging.basicConfig(format="%(message)s", handlers=[handler])
    logging.getLogger("intentkv").setLevel(logging.INFO)


def _is_shown(record: logging.LogRecord) -> bool:
    """The hub's client prints its own records. Orbax logs a failure at length, and then we report it.

    So does asyncio, for each further transfer of that checkpoint whose error Orbax never collects.
    """
    is_orbax = record.name == "absl" and "orbax" in record.pathname
    is_transfer = record.name == "asyncio" and "OCDBT database" in record.getMessage()
    return not (is_orbax or is_transfer or record.name.startswith("huggingface_hub"))


def _print_unraisable(event: Any) -> None:
    """After one read or write fails, Orbax closes its event loop under each one that is still in flight."""
    if repr(event.exc_value) != "RuntimeError('Event loop is closed')":
        sys.__unraisablehook__(event)


def _complain(name: str, message: str, cause: BaseException) -> None:
    words = " ".join([message, *getattr(cause, "__notes__", ())]).splitlines()
    print(f"{name}:", *words, file=sys.stderr)
