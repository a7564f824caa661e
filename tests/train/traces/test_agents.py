"""Files as Hermes, SWE-agent, Codex and TRL write them, each beside the same session in OpenAI's form."""

import json

import pytest

from benchmarks.byte_tokenizer import byte_tokenizer
from intentkv_jax.chat import Chat
from tests.train.traces.test_traces import ANSWER, ARGUMENTS, CALL, FUNCTION, MESSAGES, SYSTEM, TOOLS, USER, spell
from train.traces import Session, TraceError, read_traces, render

WRITTEN = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
INSTRUCTIONS = (
    "You are a function calling AI model. Signatures are within <tools> </tools> tags.\n<tools>\n{}\n</tools>\n"
    "Put calls within <tool_call> </tool_call> tags:\n<tool_call>\n{{'name': <function-name>}}\n</tool_call>"
)


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return list(read_traces(path))

    return read


def sharegpt(*turns, **keys):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns], **keys}


def hermes(system="Be brief.", call=WRITTEN, result="20", speaker="tool", **keys):
    turns = ("system", system), ("human", "Hi"), ("gpt", call), (speaker, wrapped(result)), ("gpt", "Sunny")
    return sharegpt(*turns, **keys)


def wrapped(*results):
    texts = (result if isinstance(result, str) else json.dumps(result) for result in results)
    return "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts)


def calling(*calls):
    made = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for call_id, name, arguments in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def answering(call_id, text):
    return {"role": "tool", "content": text, "tool_call_id": call_id}


SAME = {
    "hermes": hermes(tools=json.dumps(TOOLS)),
    "hermes, named result": hermes(result={"name": "weather", "content": 20}, tools=TOOLS),
    "hermes, result from the user": hermes(speaker="human", tools=TOOLS),
    "hermes, listed tools": hermes("Be brief.\n" + INSTRUCTIONS.format(json.dumps([FUNCTION | {"required": None}]))),
    "hermes, tools twice": hermes(INSTRUCTIONS.format(TOOLS) + "\nBe brief.", tools=TOOLS),
    "hermes, a bare list": hermes(f"Be brief.\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>", tools="[]"),
    "hermes, as Python prints": hermes(
        call=r"<tool_call>\n{'arguments': {'city': 'Łódź'}, 'name': 'weather'}\n</tool_call>",
        result="{'name': 'weather', 'content': '20'}",
        tools=TOOLS,
    ),
    "hermes, empty thought": hermes(call=f"<think>\n</think>\n{WRITTEN}\n", tools=TOOLS),
    "wrapped in OpenAI's form": {
        "messages": [*MESSAGES[:3], answering("call_2_0", wrapped("20")), ANSWER],
        "tools": TOOLS,
    },
    "mini-swe-agent": {
        "trajectory_format": "mini-swe-agent-1.1",
        "messages": [*MESSAGES, {"role": "exit", "content": "", "extra": {"exit_status": "Submitted"}}],
        "tools": TOOLS,
    },
    "trl": {"prompt": MESSAGES[:2], "completion": MESSAGES[2:], "tools": json.dumps(TOOLS), "label": True},
    "trl, prompt only": {"prompt": MESSAGES, "completion": None, "tools": TOOLS},
    "trl, preference": {"prompt": MESSAGES[:4], "chosen": [ANSWER], "rejected": [], "tools": TOOLS},
    "trl, implicit prompt": {"prompt": "Hi", "chosen": MESSAGES, "tools": TOOLS},
}


@pytest.mark.parametrize("record", SAME.values(), ids=SAME)
def test_it_is_the_same_session_as_its_openai_form(read, record):
    assert read(record) == [Session("a-1", TOOLS, MESSAGES)]


def test_hermes_tags_render_once(read):
    chat, (session,) = Chat(byte_tokenizer()), read(SAME["hermes, tools twice"])
    text = spell(chat, render(chat, session, 10_000).tokens)
    assert (text.count("<tool_response>"), text.count(FUNCTION["description"])) == (1, 1)


def test_hermes_pairs_parallel_results_with_their_calls(read):
    quoted = {"text": "it's </tool_call>"}
    calls = [json.dumps({"name": name, "arguments": quoted}) for name in "abc"]
    reply = "<think>\nHmm\n</think>\nWait.\n" + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    own = {"name": "notes.txt", "content": wrapped("x", "y")}
    results = wrapped({"name": "b", "content": {"k": 1}}, {"tool_call_id": "mine", "name": "a", "content": " A\n"}, own)
    (session,) = read(sharegpt(("system", INSTRUCTIONS.format([])), ("human", "Hi"), ("gpt", reply), ("tool", results)))
    assert session.messages == [
        USER,
        calling(("mine", "a", quoted), ("call_1_1", "b", quoted), ("call_1_2", "c", quoted))
        | {"content": "Wait.", "reasoning_content": "Hmm"},
        answering("call_1_1", '{"k": 1}'),
        answering("mine", " A\n"),
        answering("call_1_2", json.dumps(own)),
    ]


@pytest.mark.parametrize(
    ("speaker", "text"),
    [
        ("gpt", "Write <tool_call></tool_call> around it."),
        ("gpt", '<tool_call>\n{"name": weather}\n</tool_call>'),
        ("gpt", "<tool_call>\n{'name': 'f', 'arguments': {'a': {1}}}\n</tool_call>"),
        ("gpt", "<think>\nHmm\n</think>\nNo tools here."),
        ("human", wrapped("with no call before it")),
        ("system", "<tools>[a hammer]</tools>"),
        ("tool", f"The page says {wrapped('x')}"),
    ],
)
def test_text_that_only_looks_like_markup_is_kept(read, speaker, text):
    (session,) = read(sharegpt(("human", "Hi"), (speaker, text)))
    assert session.messages[1]["content"] == text


def test_an_agent_that_prompts_with_markup_keeps_its_text(read):
    messages = [USER, {"role": "assistant", "content": WRITTEN}, {"role": "user", "content": wrapped("20")}]
    assert read({"messages": messages})[0].messages == messages


def test_trl_strings_and_thoughts(read):
    plain, thinking = read(
        {"prompt": "Hi", "completion": "Sunny"}, {"prompt": [USER], "completion": [ANSWER | {"thinking": "Hmm"}]}
    )
    assert (plain.messages, thinking.messages) == ([USER, ANSWER], [USER, ANSWER | {"reasoning_content": "Hmm"}])


def test_a_swe_agent_run(tmp_path, caplog):
    history = [
        SYSTEM | {"message_type": "system_prompt"},
        USER | {"content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]},
        MESSAGES[2] | {"thought": "", "action": "weather Łódź", "thinking_blocks": None},
        {"role": "user", "content": "Summarise.", "agent": "summariser"},
        {"role": "tool", "content": "20", "tool_call_ids": ["call_2_0"]},
        ANSWER | {"tool_calls": None, "thinking_blocks": [{"type": "thinking", "thinking": "Hmm"}, {"data": "x"}]},
    ]
    run = {"environment": "main", "trajectory": [], "history": [{"agent": "main"} | each for each in history]}
    failed = run | {"history": []}
    files = {"a": run, "b": {"attempts": [failed, run]}, "c": {"attempts": [run, failed], **run}, "d": failed}
    for name, content in files.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.traj").write_text(json.dumps(content, indent=2))
    (tmp_path / "preds.json").write_text('{"a": {"model_patch": ""}}')
    messages = [*MESSAGES[:4], ANSWER | {"reasoning_content": "Hmm"}]
    assert list(read_traces(tmp_path)) == [Session(name, [], messages) for name in "abc"]
    assert "d.traj: skipped" in caplog.text


def line(kind, **payload):
    return {"timestamp": "2026-01-01T00:00:00.000Z", "type": kind, "payload": payload}


def item(kind, **fields):
    return line("response_item", type=kind, **fields)


def said(role, text):
    return item(
        "message", role=role, content=[{"type": "input_text" if role == "user" else "output_text", "text": text}]
    )


HEADER = line("session_meta", id="s", cwd="/repo", base_instructions={"text": "Be brief."})
ROLLOUT = [
    said("user", "Hi"),
    line("event_msg", type="user_message", message="Hi"),
    line("turn_context", model="m"),
    item("reasoning", summary=[{"type": "summary_text", "text": "Planning"}], content=None, encrypted_content="x"),
    item("function_call", call_id="call_2_0", **CALL),
    item("function_call_output", call_id="call_2_0", output="20"),
    line("compacted", message="So far", replacement_history=[said("user", "So far")["payload"]]),
    item("ghost_snapshot", ghost_commit={}),
    item("web_search_call", action={"type": "search", "query": "q"}),
    said("assistant", "Sunny"),
    line("event_msg", type="agent_message", message="Sunny"),
]


def test_codex_rollouts_of_each_release_in_one_file(read, caplog):
    bare = [each["payload"] for each in ROLLOUT if each["type"] == "response_item"]
    first_release = [{"id": "old", "timestamp": "", "instructions": "Be brief."}, {"record_type": "state"}, *bare]
    fork = [HEADER | {"payload": HEADER["payload"] | {"id": "fork"}}, HEADER, *ROLLOUT, HEADER]
    chat, unused = {"id": "chat", "messages": MESSAGES}, line("session_meta", id="unused")
    sessions = read(HEADER, *ROLLOUT, *first_release, *fork, chat, unused)
    assert sessions == [Session(name, [], MESSAGES) for name in ("s", "old", "fork", "chat")]
    (warning,) = caplog.messages
    assert "skipped" in warning
    assert read(HEADER, *ROLLOUT, item("hologram")) == sessions[:1]
    assert "unknown types are left out: ['hologram']" in caplog.messages[-1]


def test_codex_tools_of_other_kinds(read):
    (session,) = read(
        line("session_meta", id="s", instructions="Use tabs."),
        said("user", "<user_instructions>Use tabs.</user_instructions>"),
        item("custom_tool_call", call_id="a", name="apply_patch", input="*** Begin Patch"),
        item("local_shell_call", call_id="b", action={"command": ["ls"]}),
        item("tool_search_call", call_id="c", arguments={"query": "q"}),
        item("custom_tool_call_output", call_id="a", output=[{"type": "input_image", "image_url": "data:"}]),
        item("function_call_output", call_id="b", output={"content": "denied", "success": False}),
        item("tool_search_output", call_id="c", tools=[]),
    )
    assert session.messages[1:] == [
        calling(
            ("a", "apply_patch", {"input": "*** Begin Patch"}),
            ("b", "local_shell", {"command": ["ls"]}),
            ("c", "tool_search", {"query": "q"}),
        ),
        answering("a", "[An image was left out.]"),
        answering("b", "denied"),
        answering("c", "[]"),
    ]


@pytest.mark.parametrize(("turns", "kept"), [(0, 8), (1, 5), (2, 1), (9, 1)])
def test_codex_turns_that_were_rolled_back_are_gone(read, turns, kept):
    second = said("user", "Again"), said("assistant", "No"), said("user", "<turn_aborted>Stopped</turn_aborted>")
    back = line("event_msg", type="thread_rolled_back", num_turns=turns)
    whole, cut = (read(HEADER, *ROLLOUT, *second, *more, said("user", "Hi"))[0] for more in ([], [back]))
    assert cut.messages == [*whole.messages[:kept], USER]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([HEADER, item("function_call", name=3)], "line 2: payload.name must be a string"),
        ([HEADER, {"type": "response_item", "payload": []}], "line 2: payload must be an object"),
        ([HEADER, line("event_msg", type="thread_rolled_back")], "line 2: payload.num_turns"),
        (ROLLOUT, "line 1: .*session_meta line before it"),
        ([{"history": [3], "trajectory": []}], r"history\[0\] must be an object"),
        ([{"prompt": [USER], "completion": 3}], "completion must be a list"),
        ([{"prompt": "The sky is"}], "prompt and completion"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(read, lines, cause):
    with pytest.raises(TraceError, match=cause):
        read(*lines)
