import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Backend
from pallas_kernels.delta_rule import (
    StateSegments,
    causal_convolution,
    convolution_pages,
    delta_rule_path,
    gated_delta_rule,
    reference,
    state_pages,
)
from pallas_kernels.delta_rule.state import read_states
from tests.kernels.backends import needs_gpu_kernels

CPU = Backend()
KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 4, 8, 12
STEPS = [[70, 1, 0, 2, 1], [1, 0, 3, 75, 1], [0, 1, 1, 0, 1]]


def draw(rng, tokens, key_heads=KEY_HEADS, heads=HEADS, key_dim=KEY_DIM, value_dim=VALUE_DIM):
    q, k = rng.normal(size=(2, tokens, key_heads, key_dim))
    v = rng.normal(size=(tokens, heads, value_dim))
    log_decay, beta = -rng.exponential(0.1, (tokens, heads)), rng.uniform(size=(tokens, heads))
    return [x.astype(np.float32) for x in (q, k, v, log_decay, beta)]


def oracle(*sequence):
    """The outputs and last state of one whole sequence, by transformers."""
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    out, state = torch_recurrent_gated_delta_rule(
        *(torch.tensor(x[None]) for x in sequence), output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return out[0].numpy(), state[0].mT.numpy()


def run_steps(operation, sequences, steps, per_state, page):
    """Feed the sequences in uneven steps, with NaNs in all padding. Gives their outputs, their pages and the pool."""
    pages = 1 + np.random.default_rng(0).permutation(len(sequences) * per_state + 2)[2:].reshape(len(sequences), -1)
    pool = np.full((pages.size + 3, *page.shape[1:]), 7, page.dtype)
    pool[pages] = 0
    pool, tokens = jnp.asarray(pool), max(map(sum, steps)) + 1
    outputs, done = [[] for _ in sequences], np.zeros(len(sequences), int)
    for length in map(np.array, steps):
        start = np.cumsum(length) - length
        batch = [np.full((tokens, *x.shape[1:]), np.nan, x.dtype) for x in sequences[0]]
        for sequence, at, first, count in zip(sequences, start, done, length, strict=True):
            for flat, x in zip(batch, sequence, strict=True):
                flat[at : at + count] = x[first : first + count]
        # Padding segments name the pages of one that is running.
        named = np.where(length[:, None] > 0, pages, pages[length.argmax()])
        segments = StateSegments(*map(jnp.asarray, (start, length, named)))
        out, pool = operation(*map(jnp.asarray, batch), pool, segments)
        out = np.asarray(out, np.float32)
        assert not out[length.sum() :].any()
        for output, at, count in zip(outputs, start, length, strict=True):
            output.append(out[at : at + count])
        done += length
    assert (np.delete(np.asarray(pool), pages.ravel(), axis=0) == 7).all()
    return [np.concatenate(output) for output in outputs], pages, pool


def check_rule(operation, sequences, steps, page):
    shape = reference.Tokens(*sequences[0]).state_shape
    outputs, pages, pool = run_steps(operation, sequences, steps, state_pages(*shape, page), page)
    states = jax.jit(read_states, static_argnums=2)(pool, pages, shape)
    for sequence, out, state in zip(sequences, outputs, np.asarray(states), strict=True):
        want, want_state = oracle(*sequence)
        if np.isnan(want_state).any():
            assert np.isnan(state).any()
            continue
        np.testing.assert_allclose(out, want, atol=5e-6)
        np.testing.assert_allclose(state, want_state, atol=1e-5)


def page_of(page_size, dim, dtype):
    return jax.ShapeDtypeStruct((1, 2, page_size, dim), dtype)


def on(backend):
    return lambda *args: gated_delta_rule(*args, backend)


@jax.jit
def token_by_token(*args):
    return reference.gated_delta_rule(reference.Tokens(*args[:5]), *args[5:])


@pytest.mark.parametrize(
    ("operation", "page"),
    [
        (token_by_token, page_of(1, 16, jnp.float16)),
        (on(CPU), page_of(16, 16, jnp.float32)),
        (on(Backend("xla", "gpu")), page_of(2, 20, jnp.bfloat16)),
    ],
    ids=["reference", "cpu", "accelerator"],
)
def test_equals_transformers(operation, page):
    rng = np.random.default_rng(0)
    steps = [*STEPS, [150, 1, 0, 0, 0]]
    check_rule(operation, [draw(rng, n) for n in np.sum(steps, axis=0)], steps, page)


@pytest.mark.parametrize(("width", "page"), [(4, page_of(1, 16, jnp.bfloat16)), (2, page_of(16, 16, jnp.float32))])
def test_convolution_equals_numpy(width, page):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(20, width)).astype(np.float32)
    sequences = [[rng.normal(size=(n, 20)).astype(page.dtype).astype(np.float32)] for n in np.sum(STEPS, axis=0)]
    sequences[1][0][:] = np.nan

    def convolve(x, pool, segments):
        return causal_convolution(x, jnp.asarray(weight), pool, segments)

    outputs, _, _ = run_steps(convolve, sequences, STEPS, convolution_pages(20, width, page), page)
    for (x,), out in zip(sequences, outputs, strict=True):
        want = [np.convolve(column, taps[::-1])[: len(x)] for column, taps in zip(x.T, weight, strict=True)]
        np.testing.assert_allclose(out, np.transpose(want), atol=1e-5)


@pytest.mark.parametrize(
    ("kernels", "heads", "key_dim", "page"),
    [
        pytest.param("gpu", 2, 64, page_of(8, 256, jnp.float16), marks=needs_gpu_kernels),
        pytest.param("gpu", 1, 128, page_of(64, 256, jnp.bfloat16), marks=needs_gpu_kernels),
        ("tpu", 4, 128, page_of(32, 256, jnp.bfloat16)),
    ],
)
def test_kernels_equal_transformers(kernels, heads, key_dim, page):
    rng, backend, steps = np.random.default_rng(0), Backend.choose(kernels), [[2, 0, 3], [1, 0, 1], [1, 2, 0]]
    assert delta_rule_path(heads, key_dim, 128, page, backend) == f"mosaic-{kernels}"
    check_rule(on(backend), [draw(rng, n, 1, heads, key_dim, 128) for n in np.sum(steps, axis=0)], steps, page)
