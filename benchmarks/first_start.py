"""The time to fit the default head for a model that has none, compilation included."""

import argparse
import json
import time

import jax

from benchmarks.random_qwen import shape_decoder
from benchmarks.shapes import SHAPES, shape_chat
from intentkv_jax.calibration.default_head import fit_on_generated_sessions
from pallas_kernels import Backend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    shape = parser.parse_args().shape
    decoder, chat = jax.block_until_ready(shape_decoder(shape)), shape_chat(shape)
    start = time.perf_counter()
    head = fit_on_generated_sessions(decoder, chat, Backend.choose())
    print(json.dumps({"seconds": time.perf_counter() - start, "head": repr(head)}))


if __name__ == "__main__":
    main()
