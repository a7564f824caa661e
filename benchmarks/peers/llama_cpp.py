"""llama.cpp's server, with 16-bit weights and KV, a slot for each session, and the shared prefix computed once.

`llama-server` must be on PATH. Its own `LLAMA_ARG_*` variables override its defaults.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import gguf
import numpy as np
from safetensors.torch import load_file

from benchmarks.replay import Generate
from benchmarks.workloads import Script, shared_length
from intentkv_jax.chat import Chat
from intentkv_jax.model import find_model


def write_gguf(folder: Path, path: Path) -> None:
    """For a Llama-style model in one shard, with a byte-level BPE tokenizer."""
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in ("config.json", "tokenizer.json"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    vocab = tokenizer["model"]["vocab"]
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        weight = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring pairs, not halves.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.astype(np.float16) if weight.ndim == 2 else weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def server(args: argparse.Namespace, _: Chat, scripts: Sequence[Script]) -> Iterator[Generate]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lock, primed = threading.Lock(), threading.Event()

    def call(route: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        with urlopen(Request(f"http://127.0.0.1:{port}/{route}", data, {"Content-Type": "application/json"})) as reply:
            return json.load(reply)

    def complete(index: int, prompt: np.ndarray, length: int) -> list[int]:
        options = {"temperature": 0, "top_k": 1, "ignore_eos": True, "return_tokens": True, "cache_prompt": True}
        return call("completion", prompt=prompt.tolist(), id_slot=index, n_predict=length, **options)["tokens"]

    def generate(index: int, prompt: np.ndarray, length: int) -> list[int]:
        with lock:
            if not primed.is_set() and (shared := shared_length(scripts)):
                complete(0, prompt[:shared], 1)
                for slot in range(len(scripts)):
                    call(f"slots/{slot}?action={'restore' if slot else 'save'}", filename="shared")
            primed.set()
        return complete(index, prompt, length)

    context = len(scripts) * (max(script.replies[-1][1] for script in scripts) + 256)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(find_model(args.model), model := Path(folder) / "model.gguf")
        flags = {"-m": model, "--port": port, "-t": os.cpu_count(), "-np": len(scripts), "-c": context, "-cram": 0}
        command = ["llama-server", "--slot-save-path", folder, *(str(word) for pair in flags.items() for word in pair)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with suppress(OSError):
                        call("health")
                        break
                    time.sleep(0.2)
                yield generate
            finally:
                process.terminate()
