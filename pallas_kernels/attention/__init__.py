"""Paged attention for decode and prefill at once, over heads of very uneven length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.attention import xla
from pallas_kernels.attention.received import attention_received
from pallas_kernels.attention.work import Segments, Tiling, Work, collect, merge, plan, split_shared
from pallas_kernels.backend import Backend
from pallas_kernels.pages import Pool

__all__ = ["Segments", "Work", "attention_received", "paged_attention", "plan_attention"]


def _tilings(tokens: int, group: int, pool: Pool, backend: Backend) -> tuple[Tiling, ...]:
    """One tiling for all segments, or one for decoding tokens and one for longer segments."""
    match backend.pool_path("attention", pool):
        case "mosaic-gpu":
            from pallas_kernels.attention import gpu

            return (gpu.tiling(tokens, backend.interpret),)
        case "mosaic-tpu":
            from pallas_kernels.attention import tpu

            return (tpu.tiling(tokens, backend.interpret),)
        case "xla":
            return xla.tilings(tokens, group, backend)


def plan_attention(
    segments: Segments,
    tokens: int,
    group: int,
    pool: Pool,
    backend: Backend,
    shared_pages: Int[Array, " segments"] | None = None,
) -> tuple[Work, ...]:
    """The work of one layer. It needs no queries, so `jax.vmap` can plan all layers at once.

    `shared_pages` counts the leading pages whose rows equal the previous segment's. The XLA path reads those once
    for a run of decoding tokens.
    """
    tilings, page_size = _tilings(tokens, group, pool, backend), pool.shape[2]
    is_long, always = segments.length > 1, segments.length >= 0
    if len(tilings) == 1:
        return (plan(segments, tokens, group, page_size, tilings[0], always),)
    narrow, wide = tilings
    # A wide tile costs about as much as a quarter of its tokens do one by one.
    least = max(wide.rows // group // 4, 2)
    shared_pages = jnp.zeros_like(segments.length) if shared_pages is None else shared_pages
    common, rest = split_shared(segments, shared_pages, page_size, least)
    long = segments._replace(
        length=jnp.where(is_long, segments.length, common.length),
        rows_before=jnp.where(is_long[:, None], segments.rows_before, common.rows_before),
    )
    return (
        plan(rest._replace(length=rest.length * ~is_long), tokens, group, page_size, narrow, always),
        plan(long, tokens, group, page_size, wide, is_long),
    )


def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    table: Int[Array, " entries"],
    works: tuple[Work, ...],
    backend: Backend,
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "tokens heads"]]:
    """Causal attention of each token over its sequence's live rows, and the log2 of its softmax's sum.

    Padding tokens get zeros. Only pages in the table are read.
    Their unwritten rows must be finite: clear a page when it is handed out.
    """
    on_cpu = backend.platform == "cpu" and not backend.interpret  # An interpreter's callbacks must be inlined early.
    return (_on_cpu if on_cpu else _on_accelerator)(q, pool, table, works, backend)


def _attention(q: Array, pool: Pool, table: Array, works: tuple[Work, ...], backend: Backend) -> tuple[Array, Array]:
    tokens, heads, dim = q.shape
    kv_heads = works[0].splits.shape[1]
    group = heads // kv_heads
    rows = q.reshape(tokens, kv_heads, group, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    partials = []
    for work, tiling in zip(works, _tilings(tokens, group, pool, backend), strict=True):
        padded = jnp.pad(rows, ((0, 0), (0, tiling.rows + -tokens * group % tiling.align), (0, 0)))
        match backend.pool_path("attention", pool):
            case "mosaic-gpu":
                from pallas_kernels.attention.gpu import attend
            case "mosaic-tpu":
                from pallas_kernels.attention.tpu import attend
            case "xla":
                from pallas_kernels.attention.xla import attend
        partials.append(collect(*attend(padded, pool, table, work.items, group, tiling, backend), work, tiling))
    return merge(partials)


# Under its own jit, the layers of a model share one trace and one lowering of the kernel. Inlining it late lets them
# share most of the CPU's compilation too, but would keep a GPU from fusing its ends with their neighbours.
_on_accelerator = jax.jit(_attention, static_argnames="backend")
_on_cpu = jax.jit(_attention, static_argnames="backend", inline=jax.Inline.XLA_LATE)
