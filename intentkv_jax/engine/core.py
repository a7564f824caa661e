"""The engine's step: plan, run, record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import jax
import numpy as np

from intentkv_jax.api.errors import RequestError
from intentkv_jax.api.reply import Logprob, Usage
from intentkv_jax.api.stats import Stats
from intentkv_jax.cache.limits import Limits
from intentkv_jax.cache.manager import Prune
from intentkv_jax.cache.sequence import Sequence
from intentkv_jax.device.forward import Outputs
from intentkv_jax.device.model_runner import ModelRunner
from intentkv_jax.device.programs import Programs
from intentkv_jax.device.sampler import Sampler, SamplerOutput, SamplingMetadata
from intentkv_jax.device.scorer import Scorer
from intentkv_jax.engine.generation import Generation
from intentkv_jax.model import Decoder
from intentkv_jax.policies import Policy
from intentkv_jax.scheduling.output import Chunk
from intentkv_jax.scheduling.scheduler import Scheduler
from pallas_kernels import Backend


@dataclass
class _InFlight:
    """A step that the device has been given, and whose results the host has not read."""

    chunks: list[Chunk]
    outputs: Outputs
    sampled: list[Sequence] = field(default_factory=list)
    drawn: SamplerOutput | None = None


class EngineCore:
    """Not thread-safe. The device always has the next step's forward pass queued while the host records this one."""

    def __init__(self, decoder: Decoder, known: int, policy: Policy, limits: Limits, backend: Backend) -> None:
        self.stats = Stats(pool_pages=limits.pool_pages, free_pages=limits.pool_pages)
        self.programs = Programs(self.stats, backend)
        self.scheduler = Scheduler(limits, self.stats)
        self.runner = runner = ModelRunner(decoder, policy, limits, backend, self.programs)
        self.generations: dict[Sequence, Generation] = {}
        self._sampler = Sampler(decoder, known, limits, self.programs)
        self._scorer = Scorer(policy, runner.cache, runner.params, decoder.split, limits, backend, self.programs)
        self._limits = limits
        self._in_flight: _InFlight | None = None
        self._scoring: list[tuple[Prune, Callable[[], np.ndarray]]] = []

    @property
    def idle(self) -> bool:
        return not self.generations and self._in_flight is None

    def add(self, generation: Generation) -> None:
        self.generations[generation.sequence] = generation
        self.scheduler.add(generation.sequence)

    def remove(self, sequence: Sequence) -> None:
        if self.generations.pop(sequence, None):
            self.scheduler.remove(sequence)
            self._gauge()

    def step(self) -> None:
        step = self.scheduler.plan()
        for seat in step.admitted:
            if seat.active:
                self._sampler.admit(seat, self.generations[seat.sequence].sampling)
        outputs = self.runner.run(step, self._sampler.state.last_tokens)
        self._count(step.chunks)
        self._record()
        # Sampling waits until here because a grammar's mask depends on the token that was just recorded.
        self._in_flight = self._sample(_InFlight(step.chunks, outputs)) if outputs else None
        self._gauge()

    def _sample(self, flight: _InFlight) -> _InFlight:
        orders = SamplingMetadata()
        for index, (seat, _, end, _, samples) in enumerate(flight.chunks):
            if not (samples and seat.active):
                continue
            generation = self.generations[seat.sequence]
            if generation.grammar:
                try:
                    orders.allowed[len(orders.chunks)] = generation.grammar.mask()
                except RequestError as error:
                    self._fail(generation, error)
                    continue
            orders.chunks.append(index)
            orders.seats.append(seat.index)
            orders.positions.append(end)
            orders.logprobs |= generation.top_logprobs is not None
            flight.sampled.append(seat.sequence)
        if orders.chunks:
            flight.drawn = self._sampler.sample(flight.outputs.last_hidden, orders)
        return flight

    def _record(self) -> None:
        sessions, flight = self.scheduler.sessions, self._in_flight
        scored, self._scoring = self._scoring, []
        for prune, scores in scored:
            if prune.seat.active:
                self.stats.evicted_pages += sessions.prune(prune, scores())
        if flight is None:
            return
        self._record_taps(flight)
        if flight.drawn:
            self._record_tokens(flight.sampled, flight.drawn)
        else:
            # Without this wait the host would plan a whole prefill ahead, and answer no cancellation meanwhile.
            flight.outputs.last_hidden.block_until_ready()
        sums = iter(flight.outputs.sums)
        for seat, _, end, observed_from, _ in flight.chunks:
            if end > seat.sequence.prompt_length:
                continue
            total = next(sums) if observed_from < end else None
            if not seat.active:
                continue
            if total is not None:
                seat.tally = seat.tally.add(end, self._scorer.read_sum(seat, total))
            if seat.next_boundary and end == seat.next_boundary.position:
                if due := sessions.arrive(seat):
                    self._scoring.append((due, self._scorer.start(self.runner.cache, due)))
            elif end == seat.sequence.prompt_length:
                sessions.end_prefill(seat)

    def _record_taps(self, flight: _InFlight) -> None:
        at = 0
        for chunk in flight.chunks:
            generation, end = self.generations.get(chunk.seat.sequence), at + chunk.end - chunk.start
            if generation and generation.tap:
                generation.tap.read(chunk, np.asarray(flight.outputs.hidden)[at:end])
            at = end

    def _record_tokens(self, sequences: list[Sequence], drawn: SamplerOutput) -> None:
        tokens, logprobs = np.asarray(drawn.tokens).tolist(), jax.device_get(drawn.logprobs)
        for row, sequence in enumerate(sequences):
            if (generation := self.generations.get(sequence)) is None:
                continue
            logprob = None
            if logprobs and (count := generation.top_logprobs) is not None:
                chosen, values, ids = (array[row].tolist() for array in logprobs)
                logprob = Logprob(tokens[row], chosen, tuple(zip(ids[:count], values[:count], strict=True)))
            try:
                if tokens[row] < 0:
                    raise RequestError("The model's logits are not finite. Try a wider dtype.", code="not_finite")
                if reason := generation.accept(tokens[row], logprob):
                    self._finish(generation, reason)
            except RequestError as error:
                self._fail(generation, error)

    def _fail(self, generation: Generation, error: RequestError) -> None:
        self.remove(generation.sequence)
        generation.fail(error)

    def _finish(self, generation: Generation, reason: Literal["stop", "length"]) -> None:
        sequence, limits, stats = generation.sequence, self._limits, self.stats
        seat = self.scheduler.running.get(sequence)
        usage = Usage(
            prompt_tokens=sequence.prompt_length,
            completion_tokens=sequence.length - sequence.prompt_length,
            cached_tokens=sequence.cached_tokens or 0,
            peak_kv_bytes=sequence.peak_pages * limits.page_bytes,
            full_kv_bytes=limits.columns(seat.position if seat else sequence.length) * limits.heads * limits.page_bytes,
        )
        stats.requests += 1
        for name, value in vars(usage).items():
            setattr(stats, name, getattr(stats, name) + value)
        self.scheduler.remove(sequence)
        self._gauge()
        generation.finish(reason, usage)
        del self.generations[sequence]

    def _gauge(self) -> None:
        scheduler, stats = self.scheduler, self.stats
        stats.running, stats.waiting = len(scheduler.running), scheduler.waiting
        stats.free_pages = scheduler.sessions.allocator.free

    def _count(self, chunks: list[Chunk]) -> None:
        limits, stats = self._limits, self.stats
        if not chunks:
            return
        seats, starts, ends, *_ = zip(*chunks, strict=True)
        full = sum(ends) * limits.heads * limits.page_bytes // limits.page_size
        stats.steps += 1
        stats.computed_tokens += sum(ends) - sum(starts)
        stats.full_kv_bytes_read += full
        stats.kv_bytes_read += full - sum(seat.slots.evicted for seat in seats) * limits.page_bytes
