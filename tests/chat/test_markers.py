import numpy as np
import pytest

from intentkv_jax.chat import Chat
from intentkv_jax.chat.turns import find_layout
from tests.chat.helpers import HELLO, calling, llama_tokenizer, traces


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
def test_no_markers_without_one_opening_control_token(template):
    assert Chat(llama_tokenizer(template)).markers is None
