"""A look inside a prompt's pass, for evaluation and study."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int

from intentkv_jax.api.reply import Reply, Usage
from intentkv_jax.cache.slot_map import SlotMap
from intentkv_jax.scheduling import Chunk


@dataclass(frozen=True)
class Probe:
    hidden: Float[np.ndarray, "tokens hidden"]
    """The final hidden states, from the position asked for to the prompt's end. `Engine.logits` takes them."""
    row_holders: Int[np.ndarray, " prompt"]
    """How many heads hold each token's row at the prompt's end."""
    holders: Int[np.ndarray, " logical_pages"]
    """The same for each page's worth of tokens: the most for any one of them."""
    pages_per_head: Int[np.ndarray, " heads"]
    usage: Usage

    @property
    def live_rows(self) -> float:
        """The mean over heads."""
        return float(self.row_holders.sum()) / len(self.pages_per_head)


@dataclass(eq=False)
class ProbeRecorder:
    """Collects a `Probe` from the chunks of a request for one token."""

    start: int
    hidden: np.ndarray
    holders: np.ndarray = field(init=False)
    slots: SlotMap = field(init=False)

    def read(
        self, chunk: Chunk, states: Float[np.ndarray, "chunk hidden"], count_holders: Callable[[SlotMap], np.ndarray]
    ) -> None:
        if (first := max(chunk.start, self.start)) < chunk.end:
            self.hidden[first - self.start : chunk.end - self.start] = states[first - chunk.start :]
        if chunk.samples:
            self.slots, self.holders = chunk.allocation.slots, count_holders(chunk.allocation.slots)

    def _probe(self, usage: Usage) -> Probe:
        by_page = self.holders.reshape(self.slots.columns, -1).max(axis=1)
        return Probe(self.hidden, self.holders[: usage.prompt_tokens], by_page, self.slots.lengths(), usage)

    def follow(self, reply: Future[Reply]) -> Future[Probe]:
        probe: Future[Probe] = Future()

        def finish(_: object) -> None:
            if not reply.cancelled() and probe.set_running_or_notify_cancel():
                if error := reply.exception():
                    probe.set_exception(error)
                else:
                    probe.set_result(self._probe(reply.result().usage))

        probe.add_done_callback(lambda _: reply.cancel())
        reply.add_done_callback(finish)
        return probe
