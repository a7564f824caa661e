"""Feeds the sampling programs. No method waits for the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt

from intentkv_jax.device.draw import SHORTLIST, History, Reach, Rows, draw, log_probabilities
from intentkv_jax.device.programs import Programs
from intentkv_jax.model import Decoder
from intentkv_jax.model.split import WHOLE
from intentkv_jax.sampling import Sampling
from intentkv_jax.scheduling.limits import Limits, fit
from intentkv_jax.scheduling.step import Seat

GREEDY_BELOW = 1e-5
"""Dividing by a lower temperature could overflow."""


class Order(NamedTuple):
    """One token to draw."""

    chunk: int
    seat: int
    position: int
    sampling: Sampling
    allowed: UInt[np.ndarray, " words"] | None
    logprobs: bool


class Drawn(NamedTuple):
    tokens: Int[Array, " rows"]
    logprobs: tuple[Array, Array, Array] | None


def _reach(sampling: Sampling) -> Reach:
    if sampling.temperature < GREEDY_BELOW or 0 < sampling.top_k <= SHORTLIST:
        return Reach.SHORTLIST
    return Reach.ALL if sampling.top_k <= 0 and sampling.top_p == 1 else Reach.SORTED


class Sampler:
    def __init__(self, decoder: Decoder, known: int, limits: Limits, programs: Programs) -> None:
        """The tokenizer knows the ids below `known`."""
        config, seats = decoder.config, limits.max_sequences
        self._programs, self._vocab, self._seats = programs, config.vocab_size, seats
        self._decoder = decoder.replace(layers=())
        self._sizes = (*(size for size in limits.step_sizes[:3] if size < seats), seats)
        self._put, jit = decoder.split.put, decoder.split.jit
        self.history = self._put(History(jnp.zeros(seats, jnp.int32), jnp.zeros((seats, self._vocab), jnp.uint32)))
        words = -(-self._vocab // 32)
        self._anything = {size: self._put(np.full((size, words), 2**32 - 1, np.uint32)) for size in self._sizes}

        def logits(decoder: Decoder, hidden: Array, chunks: Array) -> Array:
            return decoder.logits(hidden[chunks])

        def set_counts(history: History, seat: Array, counts: Array) -> History:
            return history._replace(counts=history.counts.at[seat].set(counts))

        hidden = jax.ShapeDtypeStruct((seats, config.hidden_size), decoder.dtype)
        counts, specs = np.zeros(self._vocab, np.uint32), self._decoder.specs
        programs.define("counts", jit(set_counts, donate_argnums=0), self.history, np.int32(0), counts)
        for size in self._sizes:
            indices, scores = np.zeros(size, np.int32), jax.ShapeDtypeStruct((size, self._vocab), jnp.float32)
            programs.define(("logits", size), jit(logits, (specs, WHOLE, WHOLE)), self._decoder, hidden, indices)
            programs.define(("logprobs", size), jit(partial(log_probabilities, known=known)), scores, indices)
            for reach in Reach:
                function = jit(partial(draw, known=known, reach=reach), donate_argnums=0)
                programs.define(("draw", size, reach), function, self.history, scores, self._pack([], size))

    def count_tokens(self, seat: Seat) -> None:
        """Give the device what the penalties of a newly seated sequence need."""
        prompt, reply = np.split(seat.sequence.tokens, [seat.sequence.prompt_length])
        counts = 2 * np.bincount(reply, minlength=self._vocab).astype(np.uint32)
        counts[prompt] |= 1
        self.history = self._programs["counts"](self.history, np.int32(seat.index), counts)

    def sample(self, hidden: Float[Array, "seats hidden"], orders: list[Order]) -> Drawn:
        size = fit(self._sizes, len(orders))
        chunks = np.zeros(size, np.int32)
        chunks[: len(orders)] = [order.chunk for order in orders]
        logits = self._programs["logits", size](self._decoder, hidden, chunks)
        reach = max(_reach(order.sampling) for order in orders)
        self.history, tokens = self._programs["draw", size, reach](self.history, logits, self._pack(orders, size))
        wanted = any(order.logprobs for order in orders)
        drawn = Drawn(tokens, self._programs["logprobs", size](logits, tokens) if wanted else None)
        for array in jax.tree.leaves(drawn):
            array.copy_to_host_async()
        return drawn

    def _pack(self, orders: list[Order], size: int) -> Rows:
        integers, reals = np.zeros((size, 5), np.uint32), np.ones((size, 6), np.float32)
        integers[:, 0] = self._seats
        for row, (_, seat, position, s, _, _) in enumerate(orders):
            integers[row] = seat, position, max(s.top_k, 0), *divmod(int(s.seed or 0) % 2**64, 2**32)
            temperature = s.temperature if s.temperature >= GREEDY_BELOW else 0
            reals[row] = (
                temperature,
                s.top_p,
                s.min_p,
                s.repetition_penalty,
                s.presence_penalty,
                s.frequency_penalty,
            )
        allowed = self._anything[size]
        if any(order.allowed is not None for order in orders):
            masks = np.full(allowed.shape, 2**32 - 1, np.uint32)
            for row, order in enumerate(orders):
                if order.allowed is not None:
                    masks[row] = order.allowed
            allowed = self._put(masks)
        return Rows(integers.T.copy().view(np.int32), reals.T.copy(), allowed)  # type: ignore[arg-type]
