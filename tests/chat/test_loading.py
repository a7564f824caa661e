import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from intentkv_jax.api.errors import ModelError, RequestError
from intentkv_jax.chat import Chat
from tests.chat.helpers import HELLO, LLAMA_3, Model, llama_tokenizer, make_request


def test_a_folder_loads_quietly_without_torch_or_llguidance(toy, tmp_path):
    toy.tokenizer.save_pretrained(tmp_path)
    # Older versions of transformers import torch with any tokenizer, which is beyond our control.
    script = (
        "import sys; from transformers import PreTrainedTokenizerFast; before = set(sys.modules);"
        "from intentkv_jax.chat import Chat; chat = Chat.from_folder(sys.argv[1]);"
        "print(chat.markers, {'torch', 'llguidance'} & set(sys.modules) - before)"
    )
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert (run.stdout, run.stderr) == (f"{toy.chat.markers} set()\n", "")


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer.json": "{"},
        {"tokenizer_config.json": '{"tokenizer_class": "Qwen2Tokenizer"}'},
        {"tokenizer_config.json": '{"tokenizer_class": "CustomTokenizer"}'},
    ],
)
def test_an_unusable_folder_is_named(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=tmp_path.name):
        Chat.from_folder(tmp_path)


def test_a_broken_template_is_refused_at_load():
    with pytest.raises(ModelError, match="chat template"):
        Chat(llama_tokenizer("{% if"))


def test_a_model_without_a_template_takes_only_text():
    chat = Chat(llama_tokenizer(None))
    assert len(chat.encode(make_request(text="abc"))) == 3
    with pytest.raises(RequestError, match="chat template"):
        chat.encode(make_request())


def test_the_vocabulary_includes_added_tokens(model):
    assert model.chat.vocab_size == len(model.tokenizer)
    assert model.chat.token_bytes(model.chat.eos_id).decode() == model.tokenizer.eos_token
    assert model.chat.token_bytes(model.chat.vocab_size) == b""


def test_a_sentencepiece_vocabulary():
    pieces = ["▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eot_id|>", chat_template=LLAMA_3)
    model = Model(tokenizer, Chat(tokenizer))
    assert model.encode() == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert model.read(" a 🙂", text="x").content == " a 🙂"
