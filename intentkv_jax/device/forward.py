"""The model's pass over one flat batch of tokens, on the paged cache. Each stage is one device's share of it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from intentkv_jax.cache.limits import MAX_OBSERVED_CHUNKS, Limits
from intentkv_jax.device.paged_cache import PagedCache
from intentkv_jax.model import Decoder, Layer
from intentkv_jax.model.decoder import Hidden, Queries
from intentkv_jax.model.rope import Rotation
from intentkv_jax.model.split import NOWHERE, PARTS, WHOLE
from intentkv_jax.policies import Policy
from intentkv_jax.policies.statistics import AttentionReceived, QueryMemory
from pallas_kernels import Backend, Segments, Work, attention_received, paged_attention, plan_attention

SAMPLED = -1
"""In place of a token id: the seat's last sampled token, which the host has not seen yet."""


class Entry[T](NamedTuple):
    """A row of `Batch.chunks`."""

    seat: T
    position: T
    length: T
    observed_from: T
    fixed: T
    """How many leading pages are never evicted."""
    shared: T | int = 0
    """How many leading pages equal the previous chunk's."""


class Batch(NamedTuple):
    """A step's chunks, packed in order. Padding chunks have length 0."""

    tokens: Int[np.ndarray, " tokens"]
    chunks: Int[np.ndarray, "chunks fields"]
    evicted: Int[np.ndarray, "chunks heads"]
    """How many pages each head has lost."""

    @classmethod
    def empty(cls, tokens: int, chunks: int, heads: int) -> "Batch":
        return cls(*(np.zeros(shape, np.int32) for shape in (tokens, (chunks, len(Entry._fields)), (chunks, heads))))


class Outputs(NamedTuple):
    hidden: Hidden
    last_hidden: Float[Array, "seats hidden"]
    """By chunk: the state of its last token."""
    sums: tuple[Float[Array, "..."], ...]
    """The policy's statistic, for the chunks that have observed tokens, in order. Each is the devices' parts."""


OUTPUT_SPECS = Outputs(WHOLE, WHOLE, PARTS)  # type: ignore[arg-type]


class Plan(NamedTuple):
    """What the layers need of a batch. It is worked out for all of them at once, on a leading axis."""

    rotation: Rotation
    page: Int[Array, "layers tokens kv_heads"]
    """Where each token's row is written."""
    row: Int[Array, "tokens kv_heads"]
    works: tuple[Work, ...]
    observed: Segments
    """The observed tokens of each chunk that has any, against the rows past its never-evicted pages."""
    last: Int[Array, " seats"]


def prepare(
    decoder: Decoder,
    cache: PagedCache,
    last_tokens: Int[Array, " seats"],
    batch: Batch,
    *,
    limits: Limits,
    backend: Backend,
) -> tuple[Hidden, Plan]:
    config, page_size, count = decoder.config, limits.page_size, len(batch.tokens)
    seat, first_position, length, observed_from, fixed, shared = jnp.unstack(batch.chunks, axis=1)
    end = jnp.cumsum(length)
    start = end - length
    index = jnp.arange(count)
    real = index < end[-1]
    chunk = jnp.minimum((index[:, None] >= end[None]).sum(axis=1), len(end) - 1)
    positions = jnp.where(real, first_position[chunk] + index - start[chunk], 0)
    x, rotation = decoder.embed(jnp.where(batch.tokens == SAMPLED, last_tokens[seat[chunk]], batch.tokens), positions)

    evicted = decoder.split.own_heads(jnp.asarray(batch.evicted))
    heads = evicted.shape[1]
    offset = (seat[:, None] * heads + jnp.arange(heads)[None]) * limits.table_width
    rows_before = first_position[:, None] - evicted * page_size
    entry = (offset - evicted)[chunk] + (positions // page_size)[:, None]

    def by_layer(heads: Array) -> Array:
        return heads.reshape(len(heads), config.num_layers, -1).swapaxes(0, 1)

    def segments(start: Array, length: Array, offset: Array, rows_before: Array) -> Segments:
        return jax.vmap(partial(Segments, start, length))(by_layer(offset), by_layer(rows_before))

    plan_layer = partial(
        plan_attention, tokens=count, group=config.group, pool=cache.pool, backend=backend, shared_pages=shared
    )
    unobserved = observed_from - first_position
    which = jnp.flatnonzero(unobserved < length, size=MAX_OBSERVED_CHUNKS, fill_value=len(length))
    observed = (
        start + unobserved,
        length - unobserved,
        offset + fixed[:, None],
        rows_before + (unobserved - fixed * page_size)[:, None],
    )
    return x, Plan(
        rotation=rotation,
        page=by_layer(jnp.where(real[:, None], cache.table[entry], NOWHERE)),
        row=jnp.broadcast_to((positions % page_size)[:, None], (count, heads // config.num_layers)),
        works=jax.vmap(plan_layer)(segments(start, length, offset, rows_before)),
        observed=segments(*(field.at[which].get(mode="fill", fill_value=0) for field in observed)),
        last=jnp.pad(jnp.maximum(end - 1, 0), (0, limits.max_sequences - len(end))),
    )


type Observe = Callable[[Queries, Float[Array, "tokens heads"], PagedCache, Segments], Any]
"""(queries, their softmax sums, the cache, the layer's observed segments) -> what to keep of a layer"""


def run_layer(
    layer: Layer, cache: PagedCache, x: Hidden, plan: Plan, index: Int[Array, ""], *, backend: Backend, observe: Observe
) -> tuple[PagedCache, Hidden, Any]:
    q, k, v = layer.before_attention(x, plan.rotation)
    # A mask hides a broken key but not a broken value, which would reach earlier tokens and forks as 0 * NaN.
    k, v = jnp.where(jnp.isfinite(v), k, jnp.nan), jnp.where(jnp.isfinite(v), v, 0)
    page, works, observed = jax.tree.map(lambda field: field[index], (plan.page, plan.works, plan.observed))
    cache = cache._replace(pool=cache.pool.at[page, :, plan.row].set(jnp.stack([k, v], axis=2), mode="drop"))
    attended, log2_sums = paged_attention(q, cache.pool, cache.table, works, backend)
    return cache, layer.after_attention(x, attended), observe(q, log2_sums, cache, observed)


def _observe(policy: Policy, limits: Limits, q: Queries, sums: Array, cache: PagedCache, observed: Segments) -> Any:
    if isinstance(policy.statistic, AttentionReceived):
        rows = limits.table_width * limits.page_size
        return attention_received(q, sums, cache.pool, cache.table, observed, rows).sum(axis=1)
    return q if policy.statistic else None


def sum_queries(
    queries: list[Queries], start: Int[Array, " spans"], length: Int[Array, " spans"], group: int
) -> Float[Array, "spans heads group dim"]:
    """All layers' queries, summed over each span of the batch in one product."""
    flat = jnp.concatenate([q.reshape(len(q), -1) for q in queries], axis=1)
    # A NaN in one sequence must not reach another's sum as 0 * NaN.
    flat = jnp.where(jnp.isfinite(flat), flat, 0)
    rank = jnp.arange(len(flat))[None] - start[:, None]
    inside = ((rank >= 0) & (rank < length[:, None])).astype(flat.dtype)
    total = jnp.matmul(inside, flat, precision="highest", preferred_element_type=jnp.float32)
    return total.reshape(len(start), -1, group, queries[0].shape[2])


def conclude(
    decoder: Decoder,
    cache: PagedCache,
    params: Any,
    plan: Plan,
    states: list[Hidden],
    seen: list[Any],
    *,
    policy: Policy,
) -> tuple[PagedCache, Outputs]:
    """`states` has each layer's input, then the last one's output. `seen` has what `observe` kept of each."""
    sums: Any = ()
    if isinstance(policy.statistic, QueryMemory):
        sums = sum_queries(seen, plan.observed.start[0], plan.observed.length[0], decoder.config.group)
    elif policy.statistic:
        sums = sum(seen)
    if cache.residuals is not None:
        page = plan.page.swapaxes(0, 1).reshape(len(plan.row), -1)
        residuals = decoder.split.own_heads(policy.annotate(params, jnp.stack(states[:-1], axis=1)))
        cache = cache._replace(residuals=cache.residuals.at[page, plan.row[:, :1]].set(residuals, mode="drop"))
    hidden = decoder.finish(states[-1])
    return cache, Outputs(hidden, hidden[plan.last], tuple(sums))


class Forward(NamedTuple):
    """The pass, as its stages. They are either traced into one program, or each a program already."""

    prepare: Callable[..., Any]
    run_layer: Callable[..., Any]
    conclude: Callable[..., Any]

    @classmethod
    def create(cls, policy: Policy, limits: Limits, backend: Backend) -> "Forward":
        return cls(
            partial(prepare, limits=limits, backend=backend),
            jax.jit(partial(run_layer, backend=backend, observe=partial(_observe, policy, limits))),
            partial(conclude, policy=policy),
        )

    def fused(self, decoder: Decoder) -> jax.stages.Wrapped:
        """One program over all devices."""
        inputs = (decoder.specs, PARTS, WHOLE, WHOLE, WHOLE)
        return decoder.split.jit_each(self.__call__, inputs, (PARTS, OUTPUT_SPECS), donate_argnums=1)

    def staged(self, decoder: Decoder, outputs: Any, **options: Any) -> "Forward":
        """A program for each stage. All layers share one, so it compiles quickly.

        `outputs` are the specs of what `conclude` gives beside the cache.
        """
        jit: Any = partial(decoder.split.jit_each, **options)
        specs = decoder.specs
        ends = specs.replace(layers=())
        return Forward(
            jit(self.prepare, (ends, PARTS, WHOLE, WHOLE), PARTS),
            jit(self.run_layer, (specs.layers[0], PARTS, PARTS, PARTS, WHOLE), PARTS, donate_argnums=1),
            jit(self.conclude, (ends, PARTS, WHOLE, PARTS, PARTS, PARTS), (PARTS, outputs), donate_argnums=1),
        )

    def __call__(
        self, decoder: Decoder, cache: PagedCache, params: Any, last_tokens: Int[ArrayLike, " seats"], batch: Batch
    ) -> tuple[PagedCache, Any]:
        ends = decoder.replace(layers=())
        x, plan = self.prepare(ends, cache, last_tokens, batch)
        states, seen = [x], []
        for index, layer in enumerate(decoder.layers):
            cache, x, kept = self.run_layer(layer, cache, x, plan, np.int32(index))
            states.append(x)
            seen.append(kept)
        return self.conclude(ends, cache, params, plan, states, seen)
