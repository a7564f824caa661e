import asyncio
import json
from types import SimpleNamespace

import pytest

from examples import rollout
from intentkv_jax.api.reply import ToolCall
from tests.serve.helpers import make_reply


@pytest.mark.parametrize(
    "query",
    [
        "DROP TABLE orders",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "SELECT zeroblob(1000000000)",
        "SELECT count(*) FROM " + ", ".join(f"orders o{index}" for index in range(20)),
        "SELECT 1; SELECT 2",
        "SELECT '\ud83d'",
        7,
    ],
)
def test_the_tool_only_reads_and_always_ends(query, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert rollout.call_tool("run_sql", json.dumps({"query": query})).startswith("Error")
    assert not list(tmp_path.iterdir())


def test_loops_run_together_and_are_rewarded_for_what_the_tool_returns():
    everyone = asyncio.Barrier(2 * len(rollout.TASKS))
    arguments = json.dumps({"query": "SELECT sum(price) FROM orders WHERE customer = 'Ada'"})

    async def agenerate(messages, **fields):
        await asyncio.wait_for(everyone.wait(), 60)
        if messages[-1]["role"] == "tool":
            return make_reply(f"It is {messages[-1]['content']}.")
        return make_reply("", tool_calls=(ToolCall("call_1", "run_sql", arguments),))

    engine = SimpleNamespace(agenerate=agenerate)
    traces = asyncio.run(rollout.rollouts(engine, samples=2, max_turns=3, max_tokens=9))
    assert [trace["reward"] for trace in traces] == [1, 1, 0, 0, 0, 0]
    assert traces[0]["messages"][3] == {"role": "tool", "tool_call_id": "call_1", "content": "[[420]]"}
