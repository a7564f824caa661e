"""`python -m serve.batch` is `intentkv batch`."""

import sys

from serve.cli import main

if __name__ == "__main__":
    sys.exit(main(["batch", *sys.argv[1:]]))
