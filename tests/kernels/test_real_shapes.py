"""The kernels at Qwen's own shapes, which only their own devices run in good time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.shapes import shape_config
from pallas_kernels import Backend
from pallas_kernels.checks import compare
from pallas_kernels.experts import experts_path, reference, routed_experts
from tests.kernels import test_attention
from tests.kernels.backends import needs_own_kernels

pytestmark = needs_own_kernels


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "qwen3.5-27b", "qwen3.5-35b-a3b"])
@pytest.mark.parametrize(("lengths", "tokens"), [([1] * 5, 16), ([1, 150, 1, 2, 90], 256)], ids=["decode", "mixed"])
def test_attention_equals_numpy(shape, lengths, tokens):
    config, backend = shape_config(shape), Backend.choose()
    sizes = {"kv_heads": config.num_kv_heads, "group": config.group, "dim": config.head_dim}
    args, want = test_attention.make_case(
        lengths, tokens=tokens, page_size=16, dtype=jnp.bfloat16, longest=3000, **sizes
    )
    assert backend.pool_path("attention", args[1]) != "xla"
    compare(jax.jit(test_attention.run, static_argnums=4)(*args, backend), want, 0.02)


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "qwen3.5-35b-a3b"])
@pytest.mark.parametrize("tokens", [1, 2048])
def test_experts_equal_the_reference_and_repeat_exactly(shape, tokens):
    config, backend, rng = shape_config(shape), Backend.choose(), np.random.default_rng(0)
    moe, hidden = config.moe, config.hidden_size
    x = rng.normal(size=(tokens, hidden)).astype(jnp.bfloat16)
    gate_up, down = (
        jax.random.normal(jax.random.key(inputs), (moe.experts, outputs, inputs), x.dtype) * inputs**-0.5
        for outputs, inputs in [(2 * moe.width, hidden), (hidden, moe.width)]
    )
    # Some experts are chosen by most tokens, and some by none.
    chosen = (rng.gumbel(size=(tokens, moe.experts)) + 2 * rng.normal(size=moe.experts)).argsort()[:, -moe.per_token :]
    args = x, gate_up, down, chosen, rng.random(chosen.shape, np.float32)
    assert experts_path(gate_up, backend) != "xla"
    got = routed_experts(*args, backend)
    compare(got, jax.jit(reference.experts)(*args), 0.02)
    # A race would show as a difference between runs.
    assert all(jnp.array_equal(routed_experts(*args, backend), got) for _ in range(20))
