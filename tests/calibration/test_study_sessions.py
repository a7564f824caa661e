import json
from itertools import pairwise

import pytest

from intentkv_jax.calibration.study_sessions import study_messages


@pytest.mark.parametrize("seed", range(12))
def test_sessions_are_seeded_alternate_and_edit_only_what_they_have_read(seed):
    system, *messages = study_messages(seed)
    assert [system, *messages] == study_messages(seed) != study_messages(seed + 1)
    assert messages[0]["role"] == "user"
    assert all((one["role"] == "assistant") != (other["role"] == "assistant") for one, other in pairwise(messages))
    for at, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            assert messages[at + 1]["tool_call_id"] == call["id"]
            if path := call["function"]["name"] == "edit" and json.loads(call["function"]["arguments"])["path"]:
                assert path in json.dumps(messages[:at])
