"""Engine replies, as an OpenAI response body."""

import codecs
import time
import uuid
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from intentkv_jax.reply import Logprob, Reply
from serve.api.parser import CHAT, RESPONSES, Call

type TokenBytes = Callable[[int], bytes]

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def build_body(call: Call, replies: Sequence[Reply], token_bytes: TokenBytes) -> dict[str, Any]:
    """`replies` answer `call.requests`, in order."""
    if call.url == RESPONSES:
        return _response(call, replies[0], token_bytes)
    prefix, kind, choice = (
        ("chatcmpl-", "chat.completion", _chat_choice)
        if call.url == CHAT
        else ("cmpl-", "text_completion", _text_choice)
    )
    # A prompt counts once, however many choices it has.
    prompts = [reply.usage for reply in replies[:: call.n]]
    prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
    completion_tokens = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "id": _new_id(prefix),
        "object": kind,
        "created": int(time.time()),
        "model": replies[0].model,
        "choices": [
            {"index": index, **choice(reply, token_bytes), "finish_reason": reply.finish_reason}
            for index, reply in enumerate(replies)
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        },
    }


def _new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def _token(token_id: int, logprob: float, token_bytes: TokenBytes) -> dict[str, Any]:
    raw = token_bytes(token_id)
    return {
        "token": raw.decode(errors="backslashreplace"),
        "logprob": max(LOWEST_LOGPROB, logprob),
        "bytes": list(raw),
    }


def _entries(logprobs: Sequence[Logprob], token_bytes: TokenBytes) -> list[dict[str, Any]]:
    return [
        _token(entry.token_id, entry.logprob, token_bytes)
        | {"top_logprobs": [_token(*other, token_bytes) for other in entry.top]}
        for entry in logprobs
    ]


def _chat_choice(reply: Reply, token_bytes: TokenBytes) -> dict[str, Any]:
    logprobs = None if reply.logprobs is None else {"content": _entries(reply.logprobs, token_bytes)}
    return {"message": reply.message, "logprobs": logprobs}


def _text_choice(reply: Reply, token_bytes: TokenBytes) -> dict[str, Any]:
    if reply.logprobs is None:
        return {"text": reply.content, "logprobs": None}
    entries = _entries(reply.logprobs, token_bytes)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    lengths = (len(decoder.decode(bytes(entry["bytes"]))) for entry in entries)
    logprobs = {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {token["token"]: token["logprob"] for token in (*entry["top_logprobs"], entry)} for entry in entries
        ],
        "text_offset": list(accumulate(lengths, initial=0))[:-1],
    }
    return {"text": reply.content, "logprobs": logprobs}


def _response(call: Call, reply: Reply, token_bytes: TokenBytes) -> dict[str, Any]:
    cut_short = reply.finish_reason == "length"
    status = "incomplete" if cut_short else "completed"
    output: list[dict[str, Any]] = []
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        output.append({"id": _new_id("rs_"), "type": "reasoning", "summary": [], "content": [thought]})
    if reply.content or not (reply.reasoning or reply.tool_calls):
        text = {"type": "output_text", "text": reply.content, "annotations": []}
        output.append(
            {
                "id": _new_id("msg_"),
                "type": "message",
                "role": "assistant",
                "status": status,
                "content": [text],
            }
        )
    output += [
        {
            "id": _new_id("fc_"),
            "type": "function_call",
            "status": "completed",
            "call_id": tool_call.id,
            "name": tool_call.name,
            "arguments": tool_call.arguments,
        }
        for tool_call in reply.tool_calls
    ]
    usage = reply.usage
    return {
        "id": _new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": reply.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
        "output": output,
        "tools": call.body.get("tools") or [],
        "tool_choice": call.body.get("tool_choice") or "auto",
        "parallel_tool_calls": call.requests[0].parallel_tool_calls,
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.prompt_tokens - usage.cached_tokens,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": _reasoning_tokens(reply, token_bytes)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
    }


def _reasoning_tokens(reply: Reply, token_bytes: TokenBytes) -> int:
    if not reply.reasoning:
        return 0
    ends = (count for count, token in enumerate(reply.token_ids, 1) if token_bytes(token) == b"</think>")
    return next(ends, len(reply.token_ids))
