"""Child processes that end with their block, `intentkv serve` among them."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from intentkv_jax.api.errors import IntentKVError
from serve.cli.serve import KEY_VARIABLES


@contextlib.contextmanager
def logged_process(command: Sequence[Any], log: Path, **options: Any) -> Iterator[subprocess.Popen]:
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def running_server(flags: Sequence[str], log: Path) -> Iterator[str]:
    """Yields the URL of a server on a free port. It takes no key from the environment."""
    log.write_text("")
    variables = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    with logged_process([sys.executable, "-m", "serve", "serve", *flags, "--port", "0"], log, env=variables) as server:
        while not (found := re.search(r"Listening on (\S+)\n", log.read_text(errors="replace"))):
            if server.poll() is not None:
                raise IntentKVError(f"The server did not start: see {log}.")
            time.sleep(0.2)
        yield found[1]
