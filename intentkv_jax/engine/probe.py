"""A look inside a prompt's pass, for evaluation and study."""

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
    holders: Int[np.ndarray, " logical_pages"]
    """How many heads hold each logical page at the prompt's end."""
    pages_per_head: Int[np.ndarray, " heads"]
    usage: Usage


def live_rows(holders: Int[np.ndarray, " logical_pages"], length: int, page_size: int, heads: int) -> float:
    """The mean over heads, for a prompt of `length` tokens. The last page may be part full."""
    return float(np.repeat(holders, page_size)[:length].sum()) / heads


@dataclass(eq=False)
class ProbeRecorder:
    """Collects a `Probe` from the chunks of a request for one token."""

    start: int
    hidden: np.ndarray
    slots: SlotMap = field(init=False)

    def read(self, chunk: Chunk, states: Float[np.ndarray, "chunk hidden"]) -> None:
        if (first := max(chunk.start, self.start)) < chunk.end:
            self.hidden[first - self.start : chunk.end - self.start] = states[first - chunk.start :]
        if chunk.samples:
            self.slots = chunk.allocation.slots

    def follow(self, reply: Future[Reply]) -> Future[Probe]:
        probe: Future[Probe] = Future()

        def finish(_: object) -> None:
            if not reply.cancelled() and probe.set_running_or_notify_cancel():
                if error := reply.exception():
                    probe.set_exception(error)
                else:
                    probe.set_result(
                        Probe(self.hidden, self.slots.holders(), self.slots.lengths(), reply.result().usage)
                    )

        probe.add_done_callback(lambda _: reply.cancel())
        reply.add_done_callback(finish)
        return probe
