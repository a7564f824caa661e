"""Deltas, as the events of a streamed Responses API answer."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from intentkv_jax.api.reply import Delta, Reply
from serve.api.builder import Stamp, TokenBytes, build_body, empty_response, message_item, reasoning_item
from serve.api.parser import Call
from serve.api.wire import sent_event

type Item = dict[str, Any]


class ResponseEvents:
    """The items come as `build_body` lists them. Text can follow a call, so the calls wait for the reply's end."""

    def __init__(self, call: Call, token_bytes: TokenBytes, stamp: Stamp) -> None:
        self._call, self._token_bytes, self._stamp = call, token_bytes, stamp
        self._numbers = count()
        self._closed = 0
        self._open: Item = {}
        self._reasoning = ""

    def start(self) -> str:
        response = empty_response(self._call, self._stamp)
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def feed(self, index: int, delta: Delta) -> str:
        events = ""
        if delta.reasoning:
            self._reasoning += delta.reasoning
            if not self._open:
                events += self._begin(reasoning_item("", self._stamp))
            events += self._text_event("delta", delta=delta.reasoning)
        if delta.content:
            if self._open.get("type") == "reasoning":
                events += self._end(reasoning_item(self._reasoning, self._stamp))
            if not self._open:
                events += self._begin(message_item("", self._stamp))
            events += self._text_event("delta", delta=delta.content)
        return events

    def finish(self, replies: Sequence[Reply]) -> str:
        response = build_body(self._call, replies, self._token_bytes, self._stamp)
        events = ""
        for item in response["output"][self._closed :]:
            if not self._open:
                events += self._begin(item)
            events += self._end(item)
        return events + self._event(response["status"], response=response)

    def fail(self, error: dict[str, Any]) -> str:
        # A response's error has a closed list of codes, unlike an error body's.
        code = "server_error" if error["type"] == "server_error" else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": error["message"]}}
        return self._event("failed", response=empty_response(self._call, self._stamp) | failure)

    def _begin(self, item: Item) -> str:
        self._open = item
        is_call = item["type"] == "function_call"
        blank = {**item, "arguments": ""} if is_call else {**item, "content": []}
        added = self._event("output_item.added", output_index=self._closed, item={**blank, "status": "in_progress"})
        if is_call:
            return added + self._item_event("function_call_arguments.delta", delta=item["arguments"])
        return added + self._item_event("content_part.added", content_index=0, part=item["content"][0])

    def _end(self, item: Item) -> str:
        if item["type"] == "function_call":
            events = self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            events = self._text_event("done", text=part["text"])
            events += self._item_event("content_part.done", content_index=0, part=part)
        events += self._event("output_item.done", output_index=self._closed, item=item)
        self._open, self._closed = {}, self._closed + 1
        return events

    def _text_event(self, stage: str, **fields: Any) -> str:
        if self._open["type"] == "reasoning":
            return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._open["id"], output_index=self._closed, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        kind = f"response.{kind}"
        return sent_event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)
