import json

import pytest

from train.traces.generated import generate_session


def test_a_seed_decides_the_session():
    assert generate_session(1) == generate_session(1)
    assert generate_session(1).messages != generate_session(2).messages


@pytest.mark.parametrize(("seed", "records"), [(seed, records) for seed in range(3) for records in (5, 30)])
def test_later_calls_need_the_first_tool_result(seed, records):
    session = generate_session(seed, questions=5, records=records)
    offered = {tool["function"]["name"] for tool in session.tools}
    calls = [(prompt, session.messages[len(prompt)].get("tool_calls")) for prompt in session.prompts()]
    later = [(prompt, made[0]["function"]) for prompt, made in calls if made][1:]
    assert len(later) == 5
    for prompt, function in later:
        assert function["name"] in offered
        needed = json.loads(function["arguments"])["id"]
        assert [at for at, message in enumerate(prompt) if needed in json.dumps(message)] == [3]


def test_impossible_sizes_are_refused():
    with pytest.raises(ValueError, match="records"):
        generate_session(0, records=0)
