"""Rendered text to token ids, tokenising only the pieces that have not been seen lately."""

import re
import threading
from collections import OrderedDict
from itertools import pairwise

import numpy as np

from intentkv_jax.chat.turns import Tokens
from intentkv_jax.chat.vocabulary import Vocabulary

CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 300  # The key, the array's header and the dictionary's slot.
# A lone surrogate: requests may not hold one, so it cannot be forged.
_BREAK = "\ud800"


class Encoder:
    """A tokenizer never merges across a control token, so the pieces between them can be cached apart."""

    def __init__(self, vocabulary: Vocabulary, cache_bytes: int = CACHE_BYTES) -> None:
        self._control_ids = vocabulary.control_ids
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._tokenizer = vocabulary.tokenizer(read_controls=True)
        self._literal_tokenizer = vocabulary.tokenizer(read_controls=False)
        self._cache: OrderedDict[tuple[str | None, str], Tokens] = OrderedDict()
        self._free_bytes = cache_bytes
        self._lock = threading.Lock()

    def escape(self, text: str) -> str:
        """Mark the control tokens in `text`, so that `encode` spells them out as ordinary text."""
        return self._control.sub(lambda match: _BREAK.join(match[0]), text)

    def encode(self, text: str, salt: str | None = None) -> Tokens:
        """Only equal salts share cached pieces, or timing would tell one caller what another sent."""
        cuts = [0, *(match.start() for match in self._control.finditer(text)), len(text)]
        return np.concatenate([self._cached(text[start:end], salt) for start, end in pairwise(cuts)])

    def _cached(self, piece: str, salt: str | None) -> Tokens:
        key = (salt, piece)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        tokens = self._tokenise(piece)
        with self._lock:
            if key not in self._cache:
                self._cache[key] = tokens
                self._free_bytes -= _cost(key, tokens)
            while self._free_bytes < 0:
                self._free_bytes += _cost(*self._cache.popitem(last=False))
        return tokens

    def _tokenise(self, piece: str) -> Tokens:
        tokenizer, head = self._tokenizer, []
        if _BREAK in piece:
            if control := self._control.match(piece):
                head, piece = [self._control_ids[control[0]]], piece[control.end() :]
            tokenizer, piece = self._literal_tokenizer, piece.replace(_BREAK, "")
        # Unlike `encode`, the batch call lets the engine's thread run meanwhile.
        (encoding,) = tokenizer.encode_batch_fast([piece], add_special_tokens=False)
        return np.array(head + encoding.ids, np.int32)


def _cost(key: tuple[str | None, str], tokens: Tokens) -> int:
    # Not `getsizeof` of the piece, which grows when the tokenizer makes Python keep a UTF-8 copy.
    salt, piece = key
    return _ENTRY_BYTES + len(salt or "") + len(piece) * (1 if piece.isascii() else 4) + tokens.nbytes
