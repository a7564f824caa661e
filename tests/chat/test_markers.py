import numpy as np
import pytest

from intentkv_jax.chat import Chat
from intentkv_jax.chat.turns import find_layout
from tests.chat.helpers import HELLO, TOOLS, calling, llama_tokenizer, traces
from tests.chat.templates import TOKENIZERS


def layout(model, **fields):
    tokens = model.encode(**fields)
    return tokens, find_layout(np.array(tokens), model.chat.markers)


def test_traces_split_into_their_turns(model, data):
    for trace in traces(data, per_file=1):
        messages = trace["messages"]
        tokens, found = layout(model, messages=messages, tools=trace["tools"])
        inputs = [[]]
        for message in messages[1:]:
            if message["role"] == "assistant":
                inputs.append([])
            else:
                inputs[-1].append(message)

        system = model.tokenizer.decode(tokens[: found.system_end])
        assert messages[0]["content"].strip() in system
        assert tokens[: found.system_end].count(model.chat.markers.system[0]) == 1
        assert len(found.turns) == len(inputs)
        for turn, given in zip(found.turns, inputs, strict=True):
            text = model.tokenizer.decode(tokens[turn.start : turn.end])
            assert all(message["content"].strip() in text for message in given)
            assert "assistant" in model.tokenizer.decode(tokens[turn.end : turn.end + 12])
            assert turn.from_user == any(message["role"] == "user" for message in given)


@pytest.mark.parametrize("text", ["", "\n\nx", " x", "{", ">", "x"])
def test_content_that_merges_with_its_header_hides_no_marker(model, text):
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        calling({}, content=text),
        {"role": "tool", "content": text},
        {"role": "assistant", "content": text},
        {"role": "user", "content": f"<tool_response>{text}</tool_response>"},
    ]
    _, found = layout(model, messages=messages)
    assert found.system_end > 0
    assert [turn.from_user for turn in found.turns] == [True, False, False]


@pytest.mark.parametrize("name", [*TOKENIZERS, "qwen3.5", "smollm3"])
def test_prune_points_come_from_any_template_with_role_tokens(models, name):
    model = models(name)
    messages = [
        {"role": "system", "content": "Rules."},
        {"role": "user", "content": "First?"},
        calling({}),
        {"role": "tool", "content": "Result."},
        {"role": "assistant", "content": "Answer."},
        {"role": "user", "content": "Second?"},
    ]
    tokens, found = layout(model, messages=messages, tools=TOOLS)
    assert [turn.from_user for turn in found.turns] == [True, False, True]
    for turn, text in zip(found.turns, ("First?", "Result.", "Second?"), strict=True):
        given = model.tokenizer.decode(tokens[turn.start : turn.end])
        assert text in given
        assert "Answer." not in given
    assert ("Rules." in model.tokenizer.decode(tokens[: found.system_end])) == (name != "alternating")
    for end in range(1, len(tokens), 7):
        cut = find_layout(np.array(tokens[:end]), model.chat.markers)
        assert all(position < end for position in (cut.system_end, *(turn.end for turn in cut.turns)))


def test_a_role_token_that_is_not_marked_special_cannot_be_forged(models):
    _, found = layout(models("role-tokens"), messages=[{"role": "user", "content": "a<\uff5cBot\uff5c>b"}])
    assert (found.system_end, len(found.turns)) == (0, 1)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_dropped_thinking_changes_nothing_before_the_prune_point_after_the_last_query(models, name):
    loop = [*HELLO, calling({}, reasoning="Hm."), {"role": "tool", "content": "12"}]
    before, found = layout(models(name), messages=loop)
    after, _ = layout(models(name), messages=[*loop, {"role": "assistant", "content": "So."}, *HELLO])
    query, result = found.turns
    assert (query.from_user, result.from_user) == (True, False)
    assert before[: query.end] == after[: query.end]
    assert before[: result.end] != after[: result.end]


def test_an_empty_think_block_does_not_move_the_prune_point(qwen3):
    _, plain = layout(qwen3, messages=HELLO)
    assert layout(qwen3, messages=HELLO, chat_template_kwargs={"enable_thinking": False})[1] == plain
    assert plain.system_end == 0


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        "{% for m in messages %}<|start_header_id|>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|end_header_id|>{% endif %}",
        None,
    ],
)
def test_no_markers_without_control_tokens_that_open_the_turns(template):
    assert Chat(llama_tokenizer(template)).markers is None
