"""One reply's tokens, turned into deltas."""

import codecs
from collections.abc import Iterable
from itertools import filterfalse
from typing import Literal

from intentkv_jax.api.reply import Delta, FinishReason
from intentkv_jax.chat.scanner import Scanner
from intentkv_jax.chat.splitter import Splitter
from intentkv_jax.chat.vocabulary import Vocabulary


class ReplyReader:
    """Bytes become characters, stop strings cut the text, and the splitter sorts what is left."""

    def __init__(self, vocabulary: Vocabulary, stops: tuple[str, ...], splitter: Splitter) -> None:
        self.stopped = False
        """A stop string has matched, or the one allowed call has closed."""
        self.can_stop = bool(stops) or splitter.single_call
        self._vocabulary = vocabulary
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = Scanner(stops)
        self._stop_ids = {vocabulary.added_ids.get(stop) for stop in stops}
        self._splitter = splitter

    def feed(self, token_id: int) -> Delta:
        if self.stopped:
            return Delta()
        if token_id in self._vocabulary.special_ids:
            if token_id not in self._stop_ids:
                return Delta()
            delta = self._splitter.feed(self._held_text())
            self.stopped = True
            return delta
        text, stop, _ = self._stops.feed(self._characters.decode(self._vocabulary.token_bytes(token_id)))
        delta = self._splitter.feed(text)
        self.stopped = bool(stop) or self._splitter.done
        return delta

    def feed_all(self, token_ids: Iterable[int]) -> Delta:
        """What feeding each in turn gives, at a fraction of the cost. It is for a reader that cannot stop."""
        ordinary = filterfalse(self._vocabulary.special_ids.__contains__, token_ids)
        return self._splitter.feed(self._characters.decode(b"".join(map(self._vocabulary.token_bytes, ordinary))))

    def finish(self, reason: Literal["stop", "length"]) -> tuple[Delta, FinishReason]:
        """Release the text that was held back, and give the reply's finish reason."""
        delta = self._splitter.feed("" if self.stopped else self._held_text(), last=True)
        if reason == "length" and not self.stopped:
            return delta, "length"
        return delta, "tool_calls" if self._splitter.called else "stop"

    def _held_text(self) -> str:
        return self._stops.flush() + self._characters.decode(b"", final=True)
