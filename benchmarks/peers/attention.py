"""FlashAttention-2 and cuDNN, through torch, on the work of `benchmarks.attention` with even, contiguous heads."""

import json
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.testing import do_bench

KV_HEADS, GROUP, DIM, ROWS = 8, 4, 128, 11370
BACKENDS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
# name: (sequences, tokens of each)
CASES = {"decode": (34, 1), "prefill": (1, 2048)}


def main() -> None:
    for case, (sequences, tokens) in CASES.items():
        # No mask, which favours them, and as many pairs as the causal mask leaves.
        rows = ROWS + tokens // 2
        q = torch.randn(sequences, KV_HEADS * GROUP, tokens, DIM, dtype=torch.bfloat16, device="cuda")
        k, v = torch.randn(2, sequences, KV_HEADS, rows, DIM, dtype=torch.bfloat16, device="cuda")
        for name, backend in BACKENDS.items():
            with sdpa_kernel(backend):
                attend = partial(scaled_dot_product_attention, q, k, v, enable_gqa=True)
                took = do_bench(attend, return_mode="median") / 1e3
            figures = {
                "tb_per_second": 2 * k.nbytes / took / 1e12,
                "tflop_per_second": 4 * q.numel() * rows / took / 1e12,
            }
            print(json.dumps({"case": case, "kernel": name, "us": took * 1e6, **figures}), flush=True)


if __name__ == "__main__":
    main()
