"""Feeds the sampling programs. No method waits for the device."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt

from intentkv_jax.api.sampling import SamplingParams
from intentkv_jax.cache.limits import Limits, fit
from intentkv_jax.device.programs import Programs
from intentkv_jax.device.sampling import SHORTLIST, Rows, SamplerState, SamplingPath, draw, log_probabilities
from intentkv_jax.model import Decoder
from intentkv_jax.model.split import WHOLE
from intentkv_jax.scheduling.output import Seat

GREEDY_BELOW = 1e-5
"""Dividing by a lower temperature could overflow."""


@dataclass
class SamplingMetadata:
    """The tokens to draw in one step."""

    chunks: list[int] = field(default_factory=list)
    seats: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    allowed: dict[int, UInt[np.ndarray, " words"]] = field(default_factory=dict)
    """A grammar's mask, by row."""
    logprobs: bool = False


class SamplerOutput(NamedTuple):
    tokens: Int[Array, " rows"]
    logprobs: tuple[Array, Array, Array] | None


def _reach(sampling: SamplingParams) -> SamplingPath:
    if sampling.temperature < GREEDY_BELOW or 0 < sampling.top_k <= SHORTLIST:
        return SamplingPath.SHORTLIST
    return SamplingPath.ALL if sampling.top_k <= 0 and sampling.top_p == 1 else SamplingPath.SORTED


class Sampler:
    def __init__(self, decoder: Decoder, known: int, limits: Limits, programs: Programs) -> None:
        """The tokenizer knows the ids below `known`."""
        config, seats = decoder.config, limits.max_sequences
        self._programs, self._vocab, self._seats = programs, config.vocab_size, seats
        self._decoder = decoder.replace(layers=())
        self._sizes = (*(size for size in limits.step_sizes[:3] if size < seats), seats)
        self._put, jit = decoder.split.put, decoder.split.jit
        self.state = self._put(SamplerState(jnp.zeros(seats, jnp.int32), jnp.zeros((seats, self._vocab), jnp.uint32)))
        # `Rows` for each seat, and for padding.
        self._integers, self._reals = np.zeros((5, seats + 1), np.uint32), np.ones((6, seats + 1), np.float32)
        self._reaches = [SamplingPath.SHORTLIST] * seats
        words = -(-self._vocab // 32)
        self._anything = {size: self._put(np.full((size, words), 2**32 - 1, np.uint32)) for size in self._sizes}

        def logits(decoder: Decoder, hidden: Array, chunks: Array) -> Array:
            return decoder.logits(hidden[chunks])

        def set_counts(state: SamplerState, seat: Array, counts: Array) -> SamplerState:
            return state._replace(counts=state.counts.at[seat].set(counts))

        hidden = jax.ShapeDtypeStruct((seats, config.hidden_size), decoder.dtype)
        counts, specs = np.zeros(self._vocab, np.uint32), self._decoder.specs
        programs.define("counts", jit(set_counts, donate_argnums=0), self.state, np.int32(0), counts)
        for size in self._sizes:
            indices, scores = np.zeros(size, np.int32), jax.ShapeDtypeStruct((size, self._vocab), jnp.float32)
            programs.define(("logits", size), jit(logits, (specs, WHOLE, WHOLE)), self._decoder, hidden, indices)
            programs.define(("logprobs", size), jit(partial(log_probabilities, known=known)), scores, indices)
            for reach in SamplingPath:
                function = jit(partial(draw, known=known, reach=reach), donate_argnums=0)
                programs.define(
                    ("draw", size, reach), function, self.state, scores, self._pack(SamplingMetadata(), size)
                )

    def admit(self, seat: Seat, s: SamplingParams) -> None:
        """Note how a newly seated sequence is sampled, and give the device what its penalties need."""
        temperature = s.temperature if s.temperature >= GREEDY_BELOW else 0
        penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        self._integers[2:, seat.index] = max(s.top_k, 0), *divmod(int(s.seed or 0) % 2**64, 2**32)
        self._reals[:, seat.index] = temperature, s.top_p, s.min_p, *penalties
        self._reaches[seat.index] = _reach(s)
        if s.penalises:
            prompt, reply = np.split(seat.sequence.tokens, [seat.sequence.prompt_length])
            counts = 2 * np.bincount(reply, minlength=self._vocab).astype(np.uint32)
            counts[prompt] |= 1
            self.state = self._programs["counts"](self.state, np.int32(seat.index), counts)

    def sample(self, hidden: Float[Array, "seats hidden"], orders: SamplingMetadata) -> SamplerOutput:
        size = fit(self._sizes, len(orders.chunks))
        chunks = np.zeros(size, np.int32)
        chunks[: len(orders.chunks)] = orders.chunks
        logits = self._programs["logits", size](self._decoder, hidden, chunks)
        reach = max(map(self._reaches.__getitem__, orders.seats))
        self.state, tokens = self._programs["draw", size, reach](self.state, logits, self._pack(orders, size))
        drawn = SamplerOutput(tokens, self._programs["logprobs", size](logits, tokens) if orders.logprobs else None)
        for array in jax.tree.leaves(drawn):
            array.copy_to_host_async()
        return drawn

    def _pack(self, orders: SamplingMetadata, size: int) -> Rows:
        seats = np.array(orders.seats + [self._seats] * (size - len(orders.seats)))
        integers, allowed = self._integers.take(seats, axis=1), self._anything[size]
        integers[0], integers[1, : len(orders.positions)] = seats, orders.positions
        if orders.allowed:
            masks = np.full(allowed.shape, 2**32 - 1, np.uint32)
            masks[list(orders.allowed)] = list(orders.allowed.values())
            allowed = self._put(masks)
        return Rows(integers.view(np.int32), self._reals.take(seats, axis=1), allowed)  # type: ignore[arg-type]
