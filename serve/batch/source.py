"""The input file. One pass indexes it, and each line is read again when its turn comes."""

import hashlib
import zlib
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

from intentkv_jax.api.errors import RequestError
from intentkv_jax.utils.json_files import numbered_lines
from serve.api import CHAT, CHAT_FIELDS, MAX_BODY_BYTES, Call, load_json, parse_body
from serve.api.fields import Fields
from serve.batch.errors import BatchError
from serve.batch.order import Key, order_key

MAX_ID_LENGTH = 1024
MAX_LABELS = 16


@dataclass(frozen=True, slots=True)
class Entry:
    """All that is kept in memory of a line that is waiting."""

    number: int
    offset: int
    checksum: int
    key: Key | None
    """Its place in the order. None for a bad line."""
    repeats: int | None
    """The earlier line that has the same id."""


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: str | None
    content: Call | RequestError


class Source:
    def __init__(self, path: Path, file: BufferedReader) -> None:
        self.path = path
        self._file = file
        self.labels: set[str] = set()
        """Keys of bare lines that no request uses. They are shown, since one may be a misspelt option."""
        self.digest = hashlib.file_digest(file, "sha256").hexdigest()

    def index(self) -> list[Entry]:
        """Every line that is not blank, in the order in which to run them: bad lines first."""
        entries = []
        first_use: dict[bytes, int] = {}
        self._file.seek(0)
        for number, offset, raw in numbered_lines(self._file, MAX_BODY_BYTES):
            line = self._parse(number, raw)
            first = number
            if line.custom_id is not None:
                name = hashlib.blake2b(line.custom_id.encode(errors="surrogatepass"), digest_size=16).digest()
                first = first_use.setdefault(name, number)
            repeats = first if first != number else None
            key = order_key(line.content.requests[0]) if isinstance(line.content, Call) and not repeats else None
            entries.append(Entry(number, offset, zlib.crc32(raw), key, repeats))
        if not entries:
            raise BatchError(f"{self.path} is empty.")
        return sorted(entries, key=lambda entry: entry.key or ())

    def read(self, entry: Entry) -> Line:
        self._file.seek(entry.offset)
        raw = self._file.readline(MAX_BODY_BYTES + 1)
        if zlib.crc32(raw) != entry.checksum:
            raise BatchError(f"{self.path} changed during the run, at line {entry.number}.")
        line = self._parse(entry.number, raw)
        if entry.repeats is None:
            return line
        # The record has no id of its own, so that each id is in the output once.
        message = f"Line {entry.repeats} already has the id {line.custom_id!r}."
        return Line(entry.number, None, RequestError(message, code="duplicate_custom_id", param="custom_id"))

    def _parse(self, number: int, raw: bytes) -> Line:
        custom_id = None
        try:
            record = load_json(raw)
            custom_id = _custom_id(record, number)
            return Line(number, custom_id, self._call(record))
        except RequestError as error:
            return Line(number, custom_id, error)

    def _call(self, record: dict[str, Any]) -> Call:
        fields = Fields(record)
        fields.take_all(("custom_id", "id"))
        if record.get("messages") is not None and record.get("body") is None:
            body = {name: value for name, value in record.items() if name in CHAT_FIELDS}
            if len(self.labels) < MAX_LABELS:
                self.labels.update(sorted(record.keys() - body.keys() - {"custom_id", "id"})[:MAX_LABELS])
            return parse_body(CHAT, body)
        if (body := fields.take("body")) is None:
            raise RequestError("A line needs either url and body, or messages.")
        if (method := fields.take("method", str, default="POST")).upper() != "POST":
            raise fields.error("method", f"must be POST, not {method!r:.60}")
        # An option beside the body instead of inside it would otherwise be lost.
        if misplaced := fields.take_all(sorted(CHAT_FIELDS - {"metadata", "user", "model"})):
            raise fields.error(next(iter(misplaced)), "belongs inside body")
        return parse_body(fields.take("url", default=CHAT), body)


def _custom_id(record: dict[str, Any], number: int) -> str | None:
    # Something that is no request, such as a header, must not take an id that a real line may have.
    if all(record.get(name) is None for name in ("custom_id", "id", "body", "messages")):
        return None
    fields = Fields(record)
    name = "id" if record.get("custom_id") is None else "custom_id"
    custom_id = str(fields.take(name, str, int, default=number))
    if len(custom_id) > MAX_ID_LENGTH:
        raise fields.error(name, f"is over {MAX_ID_LENGTH} characters")
    return custom_id
