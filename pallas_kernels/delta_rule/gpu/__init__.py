"""The delta rule for Mosaic GPU on Hopper."""

from pallas_kernels.delta_rule.gpu.chunked import prefill
from pallas_kernels.delta_rule.gpu.decoding import decode

__all__ = ["decode", "prefill"]
