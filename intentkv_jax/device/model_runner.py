"""Runs the scheduler's steps on the device. No method waits for the device."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from intentkv_jax.cache.limits import Limits, fit
from intentkv_jax.cache.slot_map import Pages, SlotMap, ranks
from intentkv_jax.device import paged_cache
from intentkv_jax.device.forward import OUTPUT_SPECS, SAMPLED, Batch, Entry, Forward, Outputs
from intentkv_jax.device.paged_cache import PagedCache, table_entries
from intentkv_jax.device.programs import Programs, shapes_of
from intentkv_jax.model import Decoder
from intentkv_jax.model.split import NOWHERE, PARTS, WHOLE
from intentkv_jax.policies import Policy
from intentkv_jax.scheduling.output import Chunk, SchedulerOutput
from pallas_kernels import Backend

GROWTH_COLUMNS = 32
INSTALL_COLUMNS = 512


def _columns(first: Int[np.ndarray, " heads"], count: int) -> Int[np.ndarray, " n"]:
    """The table entries of `count` columns, one after another."""
    return first if count == 1 else (first[None] + np.arange(count, dtype=np.int32)[:, None]).reshape(-1)


class ModelRunner:
    def __init__(self, decoder: Decoder, policy: Policy, limits: Limits, backend: Backend, programs: Programs) -> None:
        self._decoder, self._limits, self._programs = decoder, limits, programs
        split = decoder.split
        self.cache = PagedCache.create(limits, split, decoder.dtype, policy.annotates)
        self.params = split.put(policy.params)
        device, rank = np.divmod(split.by_head(np.arange(limits.heads, dtype=np.int32)), limits.own_heads)
        self._first_offsets = device * table_entries(limits) + rank * limits.table_width
        self._evicted = np.zeros((limits.max_sequences, limits.heads), np.int32)
        # An accelerator wants one launch for the whole pass. The CPU loses nothing by a call a layer, and so
        # compiles one layer instead of all.
        self._staged = backend.platform == "cpu"
        for size in limits.step_sizes:
            self._define_forward(Forward.create(policy, limits, backend), size)
        for name, function, columns in (
            ("install", paged_cache.set_entries, INSTALL_COLUMNS),
            ("grow", paged_cache.add_pages, GROWTH_COLUMNS),
            ("copy", partial(paged_cache.copy_pages, backend=backend), 1),
        ):
            indices = np.zeros(columns * limits.heads, np.int32)
            program = split.jit_each(partial(function, split=split), (PARTS, WHOLE, WHOLE), PARTS, donate_argnums=0)
            programs.define(name, program, self.cache, indices, indices)

    def run(self, step: SchedulerOutput, last_tokens: jax.Array) -> Outputs | None:
        for source, target in step.copies:
            self.cache = self._programs["copy"](self.cache, source, target)
        for seat, slots in step.installs:
            self._evicted[seat] = slots.columns - slots.lengths()
            self._update(self._programs["install"], INSTALL_COLUMNS, self._entries(seat, slots), slots.pages())
        if step.growth:
            entries = [_columns(self._offsets(seat) + slots.lengths(), len(new)) for seat, slots, new in step.growth]
            pages = [column for growth in step.growth for column in growth.columns]
            self._update(self._programs["grow"], GROWTH_COLUMNS, np.concatenate(entries), np.concatenate(pages))
        if not step.chunks:
            return None
        _, starts, ends, observed_from, _ = zip(*step.chunks, strict=True)
        size = fit(self._limits.step_sizes, sum(ends) - sum(starts))
        run = self._forward(size)
        self.cache, outputs = run(self._decoder, self.cache, self.params, last_tokens, self._pack(step.chunks, size))
        for total in outputs.sums[: sum(map(operator.lt, observed_from, ends))]:
            total.copy_to_host_async()
        return outputs

    def _define_forward(self, forward: Forward, size: int) -> None:
        programs, decoder, cache = self._programs, self._decoder, shapes_of(self.cache)
        inputs = (np.zeros(self._limits.max_sequences, np.int32), self._pack([], size))
        if not self._staged:
            programs.define(("forward", size), forward.fused(decoder), decoder, cache, self.params, *inputs)
            return
        ends, layers, params = decoder.replace(layers=()), decoder.layers, self.params
        stages: Any = forward.staged(decoder, OUTPUT_SPECS)

        def layer_inputs() -> tuple:
            return layers[0], cache, *programs.trace(("prepare", size)).out_info, np.int32(0)

        def last_inputs() -> tuple:
            _, x, seen = programs.trace(("run_layer", size)).out_info
            return ends, cache, params, layer_inputs()[3], [x] * (len(layers) + 1), [seen] * len(layers)

        programs.define(("prepare", size), stages.prepare, ends, cache, *inputs)
        programs.define(("run_layer", size), stages.run_layer, layer_inputs)
        programs.define(("conclude", size), stages.conclude, last_inputs)

    def _forward(self, size: int) -> Callable[..., tuple[PagedCache, Outputs]]:
        if not self._staged:
            return self._programs["forward", size]
        keys = [(stage, size) for stage in Forward._fields]
        return Forward(*self._programs.get_all(keys)).__call__

    def _offsets(self, seat: int) -> Int[np.ndarray, " heads"]:
        limits = self._limits
        return self._first_offsets + seat * limits.own_heads * limits.table_width

    def _entries(self, seat: int, slots: SlotMap) -> Int[np.ndarray, " n"]:
        """The table entry of each of `slots.pages()`."""
        lead = self._offsets(seat)
        history = lead + len(slots.lead)
        tail = _columns(history + slots.counts, len(slots.tail))
        return np.concatenate([_columns(lead, len(slots.lead)), ranks(slots.counts, history), tail])

    def _update(
        self, program: Callable[..., PagedCache], columns: int, entries: Int[np.ndarray, " n"], pages: Pages
    ) -> None:
        size = columns * self._limits.heads
        padded = np.full((2, len(pages) + -len(pages) % size), NOWHERE, np.int32)
        padded[:, : len(pages)] = entries, pages
        for start in range(0, len(pages), size):
            self.cache = program(self.cache, *padded[:, start : start + size])

    def _pack(self, chunks: list[Chunk], size: int) -> Batch:
        batch = Batch.empty(size, min(size, self._limits.max_sequences), self._limits.heads)
        batch.tokens[:] = SAMPLED
        at, held_system, page_size = 0, None, self._limits.page_size
        fields: list[int] = []  # Those of each `Entry`, in order: NumPy reads a flat list much faster.
        for seat, start, end, observed_from, _ in chunks:
            sequence, length = seat.sequence, end - start
            if start < sequence.length:
                batch.tokens[at : at + length] = sequence.tokens[start:end]
            system = sequence.system
            key = system.key if start >= system.position else None
            shared = system.position // page_size if key and key == held_system else 0
            fields += seat.index, start, length, observed_from, sequence.fixed_columns, shared
            at, held_system = at + length, key
        batch.tokens[at:] = 0
        batch.chunks.reshape(-1)[: len(fields)] = fields
        batch.evicted[: len(chunks)] = self._evicted[Entry(*batch.chunks[: len(chunks)].T).seat]
        return batch
