"""The lines of a JSONL file, in flat memory."""

import codecs
from collections.abc import Iterator
from typing import BinaryIO


def numbered_lines(file: BinaryIO, limit: int) -> Iterator[tuple[int, int, bytes]]:
    """Number, offset and bytes of each line that is not blank.

    A line of over `limit` bytes is cut just past the limit, and never held whole.
    """
    number, offset, at_start = 0, 0, True
    while raw := file.readline(limit + 1):
        if at_start:
            number += 1
            if len(raw) > limit or raw.removeprefix(codecs.BOM_UTF8).strip():
                yield number, offset, raw
        offset += len(raw)
        at_start = raw.endswith(b"\n")
