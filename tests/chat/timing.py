"""Prints the figures in docs/chat.md: python -m tests.chat.timing TOKENIZER_FOLDER TRACES.jsonl"""

import json
import sys
import time
from pathlib import Path

from intentkv_jax.chat import Chat
from intentkv_jax.chat.loading import load_tokenizer
from intentkv_jax.request import Request


def report(label, action, count=1):
    start = time.process_time()
    result = action()
    print(f"{label}: {(time.process_time() - start) / count * 1e3:.4f} ms")
    return result


def main(folder, traces):
    tokenizer = report("load", lambda: load_tokenizer(Path(folder)))
    chat = report("set up", lambda: Chat(tokenizer))
    sessions = [json.loads(line) for line in Path(traces).read_bytes().splitlines()]
    tools, history = sessions[0]["tools"], []
    for session in sessions:
        history += session["messages"][1:]
        if len(chat.encode(Request(messages=history, cache_salt="sizing"))) > 55_000:
            break
    request = Request(messages=history, tools=tools, stop="Observation:")
    prompt = report("first turn", lambda: chat.encode(request))
    print(f"{len(prompt)} tokens, {len(history)} messages")
    longer = Request(messages=[*history, {"role": "user", "content": "Go on."}], tools=tools)
    report("next turn", lambda: chat.encode(longer))
    report("transformers", lambda: tokenizer.apply_chat_template(longer.messages, tools=tools))
    reader, tokens = chat.reader(request, prompt), prompt.tolist()
    report("reading, per token", lambda: all(map(reader.feed, tokens)), len(tokens))

    forced = Request(messages=history, tools=tools, tool_choice="required")
    for label in ("first grammar", "next grammar"):
        grammar = report(label, lambda: chat.grammar(forced, prompt, [chat.eos_id], chat.vocab_size))
    thought = tokenizer.encode("<think>\n" + sessions[0]["messages"][0]["content"])
    report("mask, per token", lambda: [(grammar.mask(), grammar.accept(t)) for t in thought], len(thought))


if __name__ == "__main__":
    main(*sys.argv[1:])
