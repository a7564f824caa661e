"""What each token id stands for."""

import re
from itertools import compress, takewhile

from tokenizers import AddedToken, Tokenizer

from intentkv_jax.chat import tags


class Vocabulary:
    def __init__(self, backend: Tokenizer) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._backend = backend
        self._added = dict(sorted(backend.get_added_tokens_decoder().items()))
        self.size: int = max(backend.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)
        self.added_ids: dict[str, int] = {token.content: index for index, token in self._added.items()}
        self.special_ids = frozenset(
            index for index, token in self._added.items() if token.special and token.content not in tags.ALL
        )
        """Tokens that are left out of a reply's text."""
        self.control_ids = {
            text: index
            for text, index in self.added_ids.items()
            if index in self.special_ids or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", text)
        }
        """Tokens that only the template may write. DeepSeek's have full-width bars, and are not marked as special."""
        others = self.added_ids.keys() - self.control_ids.keys()
        self.markup_ids = frozenset(self.added_ids[text] for text in others if re.fullmatch("<.*>", text))
        """The other added tokens that are tags, such as `<think>`."""
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        self._byte_of = {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}
        self._bytes: dict[int, bytes] = {}

    def token_bytes(self, token_id: int) -> bytes:
        """The token's bytes, which may be part of a character. Padding ids have none."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def _spell(self, token_id: int) -> bytes:
        piece = (self._backend.id_to_token(token_id) if 0 <= token_id < self.size else None) or ""
        if token_id in self._added:
            return self._added[token_id].content.encode()
        if self._byte_level:
            return b"".join(self._byte_of.get(char) or char.encode() for char in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def special_edges(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer adds before a text, such as BOS, and those that it adds after it."""
        if self._backend.post_processor is None:
            return [], []
        encoding = self._backend.post_processor.process(self.tokenizer(read_controls=True).encode("a"))
        ids, is_added = encoding.ids, encoding.special_tokens_mask
        before = len(list(takewhile(bool, is_added)))
        return ids[:before], list(compress(ids[before:], is_added[before:]))

    def tokenizer(self, *, read_controls: bool) -> Tokenizer:
        """A private tokenizer over the same merges, free of any truncation or padding the caller set."""
        twin = Tokenizer(self._backend.model)
        for stage in ("normalizer", "pre_tokenizer", "decoder"):
            setattr(twin, stage, getattr(self._backend, stage))
        twin.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                    special=token.content in self.control_ids,
                )
                for token in self._added.values()
            ]
        )
        twin.encode_special_tokens = not read_controls
        return twin
