from transformers import AutoTokenizer

from benchmarks.byte_tokenizer import ADDED_TOKENS, SPECIAL_TOKENS, byte_tokenizer
from tests.tiny import write_tiny_model


def test_text_is_its_bytes():
    tokenizer, text = byte_tokenizer(), "a \n\t\x00é 漢🙂 ."
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_markers_are_single_tokens_and_only_the_special_ones_are_skipped(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_tiny_model(tmp_path))
    ids = tokenizer.encode("".join(SPECIAL_TOKENS + ADDED_TOKENS))
    assert ids == list(range(256, 265))
    assert tokenizer.decode(ids, skip_special_tokens=True) == "".join(ADDED_TOKENS)
