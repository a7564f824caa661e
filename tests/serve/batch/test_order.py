import random
import tracemalloc
from itertools import groupby
from queue import SimpleQueue

import pytest

from intentkv_jax.api.request import Request
from serve.batch import runner
from serve.batch.order import MAX_PIECES, order_key
from serve.batch.source import Source
from tests.serve.helpers import chat_line, make_reply, read_records, user, write_lines
from train.traces.generated import generate_session


def chatml(messages):
    return "".join(f"<|im_start|>{m['role']}\n{m}<|im_end|>\n" for m in messages) + "<|im_start|>assistant\n"


@pytest.mark.parametrize("raw", [False, True])
def test_a_session_runs_together_and_shortest_first(batch, echo, source, raw):
    system = {"role": "system", "content": "The same long policy. " * 500}
    turns = {
        chatml(messages := [system, *user(f"Task {seed}"), *prompt[2:]]): (seed, messages)
        for seed in range(4)
        for prompt in generate_session(seed, questions=MAX_PIECES // 4 + 2, events=0).prompts()
    }
    lines = [
        {"url": "/v1/completions", "body": {"prompt": text}} if raw else {"messages": messages}
        for text, (_, messages) in turns.items()
    ]
    write_lines(source, random.Random(0).sample(lines, len(lines)))
    batch()
    ran = [turns[request.text or chatml(request.messages)] for request in echo.requests]
    sessions = [[len(messages) for _, messages in group] for _, group in groupby(ran, lambda turn: turn[0])]
    assert len(sessions) == 4
    assert all(lengths == sorted(lengths) for lengths in sessions)


@pytest.mark.parametrize("form", ["messages", "token_ids"])
def test_questions_on_one_document_meet(form):
    def request(text):
        return Request(messages=user(text)) if form == "messages" else Request(token_ids=list(text.encode()))

    pairs = [(name, request(name * 2000 + "?" * index)) for index in range(4) for name in "abc"]
    ordered = sorted(pairs, key=lambda pair: order_key(pair[1]))
    assert len(list(groupby(name for name, _ in ordered))) == 3


def test_the_index_keeps_no_prompts(source):
    write_lines(source, [chat_line(str(index), f"{index} " * 3000) for index in range(300)])
    with source.open("rb") as file:
        reader = Source(source, file)
        reader.index()  # Imports would count otherwise.
        tracemalloc.start()
        try:
            entries = reader.index()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held / len(entries) < 600


def test_the_number_in_flight_is_bounded(batch, echo, source, output, monkeypatch):
    waiting, depths = [], []

    class AnswersWhenWaitedFor(SimpleQueue):
        def get(self):
            depths.append(len(waiting))
            waiting.pop().set_result(make_reply())
            return super().get()

    monkeypatch.setattr(runner, "SimpleQueue", AnswersWhenWaitedFor)
    echo.answer = lambda request, future: waiting.append(future)
    write_lines(source, [chat_line(str(index), n=2) for index in range(50)])
    assert batch("--max-sequences", 2) == 0
    assert max(depths) in (2 * runner.QUEUE_DEPTH, 2 * runner.QUEUE_DEPTH + 1)
    assert [len(record["response"]["body"]["choices"]) for record in read_records(output)] == [2] * 50
