"""Times the chat layer: python -m benchmarks.chat TOKENIZER_FOLDER TRACES.jsonl"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from intentkv_jax.api.request import Request
from intentkv_jax.chat import Chat
from intentkv_jax.chat.loading import load_tokenizer
from train.traces import read_traces

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
HELD_BACK = [("", "\n"), ("<think>a", "\n"), ("", "a"), ('<tool_call>"', "</tool_call>"), (CALL, " ")]
"""Replies whose text the reader has to hold, as (opening, filler). The time a token must not grow with them."""


def report[T](label: str, action: Callable[[], T], count: int = 1) -> T:
    start = time.process_time()
    result = action()
    print(f"{label}: {(time.process_time() - start) / count * 1e3:.4f} ms")
    return result


def read(chat: Chat, request: Request, prompt: np.ndarray, tokens: list[int]) -> None:
    reader = chat.reader(request, prompt)
    for token in tokens:
        reader.feed(token)


def main(folder: str, traces: str) -> None:
    tokenizer = report("load", lambda: load_tokenizer(Path(folder)))
    chat = report("set up", lambda: Chat(tokenizer))
    sessions = list(read_traces(traces))
    tools, history = sessions[0].tools, []
    for session in sessions:
        history += session.messages[1:]
        if len(chat.encode(Request(messages=history, cache_salt="sizing"))) > 55_000:
            break
    request = Request(messages=history, tools=tools, stop="Observation:")
    prompt = report("first turn", lambda: chat.encode(request))
    print(f"{len(prompt)} tokens, {len(history)} messages")
    longer = Request(messages=[*history, {"role": "user", "content": "Go on."}], tools=tools)
    report("next turn", lambda: chat.encode(longer))
    report("transformers", lambda: tokenizer.apply_chat_template(longer.messages, tools=tools))
    report("reading, per token", partial(read, chat, request, prompt, prompt.tolist()), len(prompt))

    stopping = Request(messages=history, tools=tools, stop="a" * 1023 + "b")
    for opening, filler in HELD_BACK:
        for repeats in (4_000, 32_000):
            tokens = tokenizer.encode(opening) + tokenizer.encode(filler) * repeats
            label = f"reading {opening[:12]!r} and {repeats} of {filler!r}, per token"
            report(label, partial(read, chat, stopping, prompt, tokens), len(tokens))

    forced = Request(messages=history, tools=tools, tool_choice="required")
    for label in ("first grammar", "next grammar"):
        grammar = report(label, lambda: chat.grammar(forced, prompt, [chat.eos_id], chat.vocab_size))
    thought = tokenizer.encode("<think>\n" + sessions[0].messages[0]["content"])
    report("mask, per token", lambda: [(grammar.mask(), grammar.accept(t)) for t in thought], len(thought))


if __name__ == "__main__":
    main(*sys.argv[1:])
