import pytest

from tests.chat.helpers import TOOLS, admits, made, make_request, strict

CALL = '{"name": "time", "parameters": {}}'


@pytest.fixture
def llama(models):
    return models("bare-calls")


@pytest.mark.parametrize(
    ("script", "count"),
    [
        (f"<|python_tag|>{CALL}", 1),
        (f"\n{CALL}; {CALL}\n", 2),
        ('{\n  "type": "function", "name": "time", "arguments": "{}"}', 1),
    ],
)
def test_the_ways_in_which_the_model_writes_a_call(llama, script, count):
    reply = llama.read(script, tools=TOOLS)
    assert (reply.content, made(reply)) == ("", [("time", {})] * count)


@pytest.mark.parametrize("script", [f"Send {CALL}", f"{CALL} is the form.", ' {"name": "Ada"}', '{"a": 1}', " \n"])
def test_other_json_is_an_answer(llama, script):
    reply = llama.read(script, tools=TOOLS)
    assert (reply.content, reply.tool_calls) == (script, ())


def test_the_models_own_tokens_may_surround_a_call(llama):
    assert admits(llama, f"<|python_tag|>{CALL}", tools=[strict(TOOLS[1])])
    assert set(llama.ids("<|eom_id|><|eot_id|>")) == llama.chat.end_ids(make_request())
