"""Feeds the sampling programs. No method waits for the device."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt

from intentkv_jax.api.sampling import SamplingParams
from intentkv_jax.cache import Allocation, Limits
from intentkv_jax.cache.limits import fit
from intentkv_jax.device.programs import Programs
from intentkv_jax.device.sampling import SHORTLIST, Rows, SamplerState, SamplingPath, draw, log_probabilities
from intentkv_jax.model import Decoder
from intentkv_jax.model.mesh import WHOLE

GREEDY_BELOW = 1e-5
"""Dividing by a lower temperature could overflow."""


@dataclass
class SamplingMetadata:
    """The tokens to draw in one step."""

    chunks: list[int] = field(default_factory=list)
    table_rows: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    allowed: dict[int, UInt[np.ndarray, " words"]] = field(default_factory=dict)
    """A grammar's mask, by row."""
    logprobs: bool = False


class SamplerOutput(NamedTuple):
    tokens: Int[Array, " rows"]
    logprobs: tuple[Array, Array, Array] | None


def _path(sampling: SamplingParams) -> SamplingPath:
    if sampling.temperature < GREEDY_BELOW or 0 < sampling.top_k <= SHORTLIST:
        return SamplingPath.SHORTLIST
    return SamplingPath.ALL if sampling.top_k <= 0 and sampling.top_p == 1 else SamplingPath.SORTED


class Sampler:
    def __init__(self, decoder: Decoder, known: int, limits: Limits, programs: Programs) -> None:
        """The tokenizer knows the ids below `known`."""
        config, sequences = decoder.config, limits.max_sequences
        self._programs, self._vocab, self._max_sequences = programs, config.vocab_size, sequences
        self._decoder = decoder.replace(layers=())
        self._sizes = (*(size for size in limits.step_sizes[:3] if size < sequences), sequences)
        self._put, jit = decoder.split.put, decoder.split.jit
        shapes = (
            jax.ShapeDtypeStruct((sequences,), jnp.int32),
            jax.ShapeDtypeStruct((sequences, self._vocab), jnp.uint32),
        )
        self.state = SamplerState._make(shapes)
        # `Rows` for each row of the tables, and for padding.
        self._integers, self._reals = np.zeros((5, sequences + 1), np.uint32), np.ones((6, sequences + 1), np.float32)
        self._paths = [SamplingPath.SHORTLIST] * sequences
        words = -(-self._vocab // 32)
        self._anything = {size: np.full((size, words), 2**32 - 1, np.uint32) for size in self._sizes}

        def logits(decoder: Decoder, hidden: Array, chunks: Array) -> Array:
            return decoder.logits(hidden[chunks])

        def set_counts(state: SamplerState, table_row: Array, counts: Array) -> SamplerState:
            return state._replace(counts=state.counts.at[table_row].set(counts))

        hidden = jax.ShapeDtypeStruct((sequences, config.hidden_size), decoder.dtype)
        counts, specs = np.zeros(self._vocab, np.uint32), self._decoder.specs
        programs.define("counts", jit(set_counts, donate_argnums=0), self.state, np.int32(0), counts)
        for size in self._sizes:
            indices, scores = np.zeros(size, np.int32), jax.ShapeDtypeStruct((size, self._vocab), jnp.float32)
            programs.define(("logits", size), jit(logits, (specs, WHOLE, WHOLE)), self._decoder, hidden, indices)
            programs.define(("logprobs", size), jit(partial(log_probabilities, known=known)), scores, indices)
            for path in SamplingPath:
                function = jit(partial(draw, known=known, path=path), donate_argnums=0)
                programs.define(
                    ("draw", size, path), function, self.state, scores, self._pack(SamplingMetadata(), size)
                )

    def allocate(self) -> None:
        self.state = self._put(jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self.state))
        self._anything = self._put(self._anything)

    def admit(self, allocation: Allocation, s: SamplingParams) -> None:
        """Note how a newly admitted sequence is sampled, and give the device what its penalties need."""
        temperature = s.temperature if s.temperature >= GREEDY_BELOW else 0
        penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        self._integers[2:, allocation.row] = max(s.top_k, 0), *divmod(int(s.seed or 0) % 2**64, 2**32)
        self._reals[:, allocation.row] = temperature, s.top_p, s.min_p, *penalties
        self._paths[allocation.row] = _path(s)
        if s.penalises:
            prompt, reply = np.split(allocation.sequence.tokens, [allocation.sequence.prompt_length])
            counts = 2 * np.bincount(reply, minlength=self._vocab).astype(np.uint32)
            counts[prompt] |= 1
            self.state = self._programs["counts"](self.state, np.int32(allocation.row), counts)

    def sample(self, hidden: Float[Array, "sequences hidden"], metadata: SamplingMetadata) -> SamplerOutput:
        size = fit(self._sizes, len(metadata.chunks))
        chunks = np.zeros(size, np.int32)
        chunks[: len(metadata.chunks)] = metadata.chunks
        logits = self._programs["logits", size](self._decoder, hidden, chunks)
        path = max(map(self._paths.__getitem__, metadata.table_rows))
        self.state, tokens = self._programs["draw", size, path](self.state, logits, self._pack(metadata, size))
        output = SamplerOutput(tokens, self._programs["logprobs", size](logits, tokens) if metadata.logprobs else None)
        for array in jax.tree.leaves(output):
            array.copy_to_host_async()
        return output

    def _pack(self, metadata: SamplingMetadata, size: int) -> Rows:
        table_rows = np.array(metadata.table_rows + [self._max_sequences] * (size - len(metadata.table_rows)))
        integers, allowed = self._integers.take(table_rows, axis=1), self._anything[size]
        integers[0], integers[1, : len(metadata.positions)] = table_rows, metadata.positions
        if metadata.allowed:
            masks = np.full(allowed.shape, 2**32 - 1, np.uint32)
            masks[list(metadata.allowed)] = list(metadata.allowed.values())
            allowed = self._put(masks)
        return Rows(integers.view(np.int32), self._reals.take(table_rows, axis=1), allowed)  # type: ignore[arg-type]
