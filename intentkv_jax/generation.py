"""One request's reply, from sampled tokens to the caller."""

import contextlib
from collections.abc import Callable, Set
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from intentkv_jax.chat import Grammar, ReplyReader
from intentkv_jax.probe import Tap
from intentkv_jax.reply import Delta, Logprob, Reply, Usage
from intentkv_jax.sampling import Sampling
from intentkv_jax.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from intentkv_jax.engine import Engine


@dataclass(eq=False, kw_only=True)
class Generation:
    """The reply is its deltas, joined, whether or not anyone streams them."""

    engine: "Engine"
    """Held so that it is not collected, and so closed, while a request is under way."""
    sequence: Sequence
    sampling: Sampling
    reader: ReplyReader
    grammar: Grammar | None
    eos_ids: Set[int]
    top_logprobs: int | None
    on_delta: Callable[[Delta], object] | None
    tap: Tap | None = None
    future: Future[Reply] = field(default_factory=Future)
    _deltas: list[Delta] = field(default_factory=list)

    def accept(self, token: int, logprob: Logprob | None) -> Literal["stop", "length"] | None:
        """Take the next token. Returns why the reply ends, if it does."""
        self.sequence.append(token)
        ended = token in self.eos_ids
        if self.grammar and not ended:
            self.grammar.accept(token)
        text = Delta() if ended else self.reader.feed(token)
        self._emit(Delta(text.content, text.reasoning, text.tool_calls, (token,), (logprob,) if logprob else ()))
        if ended or self.reader.stopped:
            return "stop"
        return "length" if self.sequence.length == self.sequence.max_length else None

    def finish(self, reason: Literal["stop", "length"], usage: Usage) -> None:
        last, finish_reason = self.reader.finish(reason)
        whole = Delta.join([*self._deltas, last])
        reply = Reply(
            model=self.engine.name,
            content=whole.content,
            reasoning=whole.reasoning,
            tool_calls=whole.tool_calls,
            finish_reason=finish_reason,
            token_ids=whole.token_ids,
            logprobs=None if self.top_logprobs is None else whole.logprobs,
            usage=usage,
        )
        self._emit(replace(last, reply=reply))
        with contextlib.suppress(InvalidStateError):  # The caller has just cancelled it.
            self.future.set_result(reply)

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def _emit(self, delta: Delta) -> None:
        self._deltas.append(delta)
        if self.on_delta:
            self.on_delta(delta)
