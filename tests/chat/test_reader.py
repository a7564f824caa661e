import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.byte_tokenizer import CHATML
from intentkv_jax.api.reply import Delta
from intentkv_jax.chat import Chat
from intentkv_jax.chat.scanner import Scanner
from tests.chat.helpers import HELLO, TOOLS, Model, call_text, llama_tokenizer, make_request

CALL = call_text('{"city": "Oslo"}')
FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "\n", " ", "a", '"', "\\", "<", "<t"]
markup = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@pytest.fixture(params=["qwen3", "llama"])
def thinker(request, models):
    return models(request.param)


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def test_random_tokens_decode_as_they_do_all_at_once(model):
    rng = random.Random(0)
    size = model.chat.vocab_size
    for _ in range(50):
        tokens = [rng.choice([rng.randrange(size), rng.randrange(256), size - 1]) for _ in range(20)]
        expected = model.tokenizer.decode(tokens, skip_special_tokens=True)
        assert model.read(tokens, token_ids=[1]).content == expected


def test_a_character_waits_for_its_last_byte(model):
    reader = model.chat.reader(make_request(text="a"), [1])
    *early, last = [reader.feed(token).content for token in model.ids("𓀀")]
    assert early and not any(early)
    assert last == "𓀀"


@pytest.mark.parametrize(
    ("stop", "content", "reason"),
    [
        ("two three fo", "one ", "stop"),
        ("two three five", "one two three four", "length"),
        ("four!", "one two three four", "length"),
        (["one two three", "two"], "one ", "stop"),
        ("four", "one two three ", "stop"),
    ],
)
def test_stop_strings_across_tokens(model, stop, content, reason):
    reply = model.read("one two three four", "length", stop=stop)
    assert (reply.content, reply.finish_reason) == (content, reason)


@pytest.mark.parametrize("opening", ["<think>\n", "\n\n<think>"])
def test_stop_strings_spare_the_reasoning(thinker, opening):
    reply = thinker.read(f"{opening}One.\n\nTwo.\n</think>\n\nHi.\n\nBye.", "length", stop="\n\n")
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("One.\n\nTwo.", "Hi.", "stop")


def test_a_stop_string_that_was_held_back_still_matches_at_the_end(toy):
    reply = toy.read("Hi.\n", "length", stop="\n", tools=TOOLS)
    assert (reply.content, reply.finish_reason) == ("Hi.", "stop")


def test_a_turn_ends_where_a_template_spells_its_end_out():
    tokenizer = llama_tokenizer(CHATML)
    model = Model(tokenizer, Chat(tokenizer))
    script = "Hi.<|im_end|>\n<|im_start|>user"
    reply = model.read(script, "length")
    assert (reply.content, reply.finish_reason) == ("Hi.", "stop")
    assert model.read(script, text="a").content == script


def test_a_special_token_can_be_a_stop_string(toy):
    reply = toy.read("a<<|start_header_id|>b", "length", stop="<|start_header_id|>")
    assert (reply.content, reply.finish_reason) == ("a<", "stop")


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_the_scanner_finds_the_target_that_ends_first(chunks, targets):
    text = "".join(chunks)
    matches = [(text.find(target) + len(target), text.find(target)) for target in targets if target in text]
    scanner, released = Scanner(targets), ""
    for chunk in chunks:
        before, found, _ = scanner.feed(chunk)
        released += before
        if found:
            break
    assert released + scanner.flush() == (text[: min(matches)[1]] if matches else text)


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}, {"text": "a"}])
def test_calls_are_content_when_no_tool_is_offered(model, fields):
    reply = model.read(f"Sure.\n{CALL}\n", **fields)
    assert (reply.content, reply.tool_calls, reply.finish_reason) == (f"Sure.\n{CALL}\n", (), "stop")


@pytest.mark.parametrize(
    "arguments",
    ["{}", '{"a":1.50}', '{"a": {"b": [1, {}]}}', '{"a": "東京 \\" </tool_call> \\\\", "b": "<tool_call>"}'],
)
def test_a_call_keeps_its_arguments_as_written(model, arguments):
    reply = model.read(f"Sure.\n{call_text(arguments)}\n", tools=TOOLS)
    assert (reply.content, reply.finish_reason) == ("Sure.", "tool_calls")
    assert calls_of(reply) == [("weather", arguments)]


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "time", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"arguments": {"a": 1}, "name": "time"}', {"a": 1}),
        ('{"name": "time", "arguments": {"a": 1}, "id": {}}', {"a": 1}),
        ('{"name": "time"}', {}),
    ],
)
def test_arguments_are_an_object_after_one_decode(toy, body, arguments):
    (call,) = toy.read(f"<tool_call>{body}</tool_call>", tools=TOOLS).tool_calls
    assert json.loads(call.arguments) == arguments


@pytest.mark.parametrize(
    "block",
    [
        *map(call_text, ["{", "[]", '"a"', '{"a": NaN}', '{"a": "b}', "[" * 5000]),
        call_text(name=""),
        call_text(name="\\ud800"),
        '<tool_call>{"name": "time", "args": {"a": 1}}</tool_call>',
    ],
    ids=lambda block: block[20:60],
)
def test_a_malformed_call_is_content_and_spares_the_next(toy, block):
    reply = toy.read(f"Sure.\n{block}\n{CALL}", tools=TOOLS)
    assert (reply.content, len(reply.tool_calls)) == (f"Sure.\n{block}", 1)


@pytest.mark.parametrize("value", ["a\nb", "a\n</tool_call>\n\tb\r"])
def test_a_raw_line_break_in_a_string_gets_its_escape(toy, value):
    (call,) = toy.read(call_text(f'{{"a":\n"{value}"}}'), tools=TOOLS).tool_calls
    assert json.loads(call.arguments) == {"a": value}


def test_a_cut_off_call_is_content(model):
    tokens = model.ids(CALL)
    for end in range(len(tokens)):
        reply = model.read(tokens[:end], "length", tools=TOOLS)
        assert (reply.tool_calls, reply.finish_reason) == ((), "length")
        assert reply.content == model.tokenizer.decode(tokens[:end])


def test_a_whole_call_does_not_hide_a_cut_off_one(model):
    reply = model.read(f"{CALL}\n<tool_call>\n{{", "length", tools=TOOLS)
    assert (len(reply.tool_calls), reply.finish_reason) == (1, "length")


def test_parallel_calls(model):
    script = f"{CALL}\n{CALL}"
    reply = model.read(script, tools=TOOLS)
    assert (len({call.id for call in reply.tool_calls}), reply.content) == (2, "")
    reply = model.read(script, "length", tools=TOOLS, parallel_tool_calls=False)
    assert (len(reply.tool_calls), reply.content, reply.finish_reason) == (1, "", "tool_calls")
    assert len(reply.token_ids) == len(model.ids(CALL))


@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        ("<think>\nOne.\n\nTwo.\n</think>\n\n Hi.\n", "One.\n\nTwo.", " Hi.\n"),
        ("\n<think>\n\n</think>\n\nHi.", "", "Hi."),
        ("<think>\nUnfinished </th", "Unfinished </th", ""),
        (" Say <think>a</think>", "", " Say <think>a</think>"),
        ("\n<thi", "", "\n<thi"),
    ],
)
def test_reasoning_opened_by_the_model(thinker, script, reasoning, content):
    reply = thinker.read(script, "length")
    assert (reply.reasoning, reply.content, reply.finish_reason) == (reasoning, content, "length")


def test_reasoning_opened_by_the_prompt(toy):
    reply = toy.read("Hm.\n</think>\n\nHi.", chat_template_kwargs={"open_think": True})
    assert (reply.reasoning, reply.content) == ("Hm.", "Hi.")


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("qwen3", {"text": "<think>"}),
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("smollm", {}),
    ],
)
def test_think_tags_are_content_where_there_is_no_reasoning(models, name, fields):
    assert models(name).read("<think>a</think>b", **fields).content == "<think>a</think>b"


def test_a_call_drafted_while_thinking_is_not_made(thinker):
    reply = thinker.read(f"<think>\n{CALL}\n</think>\n\n{CALL}", tools=TOOLS)
    assert (reply.reasoning, reply.content, len(reply.tool_calls)) == (CALL, "", 1)


@pytest.mark.parametrize("script", ["Hi.", CALL, f"Sure.\n{CALL}\n{call_text()}", f"Sure.\n\n{CALL}"])
def test_a_reply_renders_back_to_its_tokens(model, script):
    if "</think>" in model.prompt(messages=[*HELLO, {"role": "assistant", "reasoning": "a"}]):
        script = f"<think>\nHm.\n</think>\n\n{script}"
    reply = model.read(script, tools=TOOLS)
    written = [*model.encode(tools=TOOLS), *reply.token_ids, model.chat.eos_id]
    history = [*HELLO, reply.message, {"role": "tool", "content": "12"}]
    assert model.encode(messages=history, tools=TOOLS)[: len(written)] == written


@given(markup)
def test_reading_all_at_once_equals_reading_token_by_token(toy, text):
    tokens = [*toy.ids(f"é{text}"), toy.chat.eos_id, *toy.ids("日本")[:-1]]
    request = make_request(tools=TOOLS)
    reader = toy.chat.reader(request, toy.chat.encode(request))
    assert not reader.can_stop
    whole, want = Delta.join([reader.feed_all(tokens), reader.finish("stop")[0]]), toy.read(tokens, tools=TOOLS)
    assert (whole.content, whole.reasoning) == (want.content, want.reasoning)
    assert [call.arguments for call in whole.tool_calls] == [call.arguments for call in want.tool_calls]
