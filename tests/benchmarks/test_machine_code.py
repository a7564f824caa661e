"""These compile for a GPU, so they need the cuda extra, and JAX_PLATFORMS=cpu on a machine with no driver."""

from functools import cache
from importlib.metadata import entry_points

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks.cards import CARDS
from benchmarks.machine_code import compile_for_gpu, pallas_kernels
from pallas_kernels import Backend, Segments, gather_pages, paged_attention, plan_attention, rule_scores
from pallas_kernels.delta_rule import causal_convolution, gated_delta_rule
from pallas_kernels.experts import routed_experts
from pallas_kernels.mosaic_gpu import launch
from tests.kernels.test_delta_rule import real_shapes

pytestmark = needs_cuda = pytest.mark.skipif(not entry_points(group="jax_plugins"), reason="it needs the cuda extra")
HOPPER = Backend("mosaic-gpu", "gpu")


@cache
def h100():
    return jax.sharding.make_single_device_sharding(CARDS["h100"].devices()[0])


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=h100())


def ints(*shape):
    return array(*shape, dtype=jnp.int32)


def machine_code(function, *args, **options):
    with pallas_kernels() as kernels:
        code = compile_for_gpu(jax.jit(function, **options).trace(*args).lower().compile)
    return code, kernels


def spills(code, kernels):
    return [kernel for kernel in code.kernels + kernels if kernel.spilled_bytes]


@pytest.mark.parametrize(
    ("function", "donated", "copied"),
    [
        (lambda pool, at: pool.at[at].set(1), (0,), False),
        (lambda pool, at: pool.at[at].set(1), (), True),
        (lambda pool, at: pool[::-1], (0,), True),
        (lambda pool, at: jax.lax.optimization_barrier(pool[:, 0])[at], (), True),
    ],
    ids=["in place", "not donated", "reversed", "all keys"],
)
def test_finds_a_copy_of_the_pool(function, donated, copied):
    pool = array(1000, 2, 16, 128)
    code, kernels = machine_code(function, pool, ints(4), donate_argnums=donated)
    assert bool(code.copies_of([2 * pool.size])) == copied
    assert code.launches >= len(code.kernels) > 0 and not spills(code, kernels)


def test_finds_a_spill():
    def hold_too_much(x_ref, out_ref):
        x = plgpu.load(x_ref, layout=plgpu.Layout.WGMMA, optimized=False)
        out_ref[...] = jax.lax.fori_loop(0, x_ref[0, 0].astype(int), lambda _, x: x * x + 1, x)

    x = array(64, 640, dtype=jnp.float32)
    found = machine_code(launch(hold_too_much, 1, jax.ShapeDtypeStruct(x.shape, x.dtype), [], False), x)
    assert [(kernel.name, kernel.registers) for kernel in spills(*found)] == [("hold_too_much", 255)]


@pytest.mark.parametrize(("kv_heads", "group", "dim"), [(4, 6, 256), (1, 8, 256), (4, 4, 128)])
def test_the_pool_kernels_do_not_spill(kv_heads, group, dim):
    def run(q, pool, table, segments, memory, pages):
        works = plan_attention(segments, len(q), group, pool, HOPPER)
        scores = rule_scores(memory, pool, pages, pages[:, 0], HOPPER)
        return paged_attention(q, pool, table, works, HOPPER), scores, gather_pages(pool, pages, HOPPER)

    segments = Segments(ints(16), ints(16), ints(16, kv_heads), ints(16, kv_heads))
    q, pool = array(16, kv_heads * group, dim), array(10**6, 2, 16, dim)
    code, kernels = machine_code(run, q, pool, ints(2**20), segments, array(kv_heads, group, dim), ints(64, 4))
    assert "attend_item" in {kernel.name for kernel in kernels}
    assert code.compiled.as_text().count('custom_call_target="mosaic_gpu') == 3
    assert not spills(code, kernels) and not code.copies_of([2 * pool.size])


def test_the_experts_do_not_spill_and_are_not_copied():
    args = (
        array(128, 2048),
        array(256, 1024, 2048),
        array(256, 2048, 512),
        ints(128, 8),
        array(128, 8, dtype=jnp.float32),
    )
    code, kernels = machine_code(lambda *args: routed_experts(*args, HOPPER), *args)
    assert [kernel.name for kernel in kernels] == ["multiply_tile"] * 2
    assert not spills(code, kernels) and code.compiled.memory_analysis().temp_size_in_bytes < 2**25


def test_recurrent_layers_do_not_spill_or_copy_the_pool():
    def layers(weight, q, k, v, log_decay, beta, pool, segments):
        for layer in range(2):
            own = segments._replace(pages=segments.pages + layer)
            x, pool = causal_convolution(v.reshape(len(v), -1), weight, pool, own._replace(pages=own.pages[:, :3]))
            v, pool = gated_delta_rule(q, k, x.reshape(v.shape), log_decay, beta, pool, own, HOPPER)
        return v, pool

    args = jax.tree.map(lambda x: array(*x.shape, dtype=x.dtype), real_shapes(2048, 16, 48))
    code, kernels = machine_code(layers, array(48 * 128, 4), *args, donate_argnums=6)
    assert {kernel.name for kernel in kernels} == {"delta_rule_decode", "delta_rule_prefill"}
    assert not spills(code, kernels) and not code.copies_of([2 * args[5].size])
