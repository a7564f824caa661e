"""Concurrent agent loops that answer questions by querying SQLite.

    python examples/rollout.py --model Qwen/Qwen3-8B > rollouts.jsonl

Each loop is a plain coroutine. The engine batches the turns that are waiting, and finds each session's cache
from its messages, so there is no session id to pass.
"""

import argparse
import asyncio
import json
import re
import sqlite3
from contextlib import closing
from typing import Any

from intentkv_jax import Engine

SCHEMA = "CREATE TABLE orders (id INTEGER, customer TEXT, item TEXT, price INTEGER)"
ORDERS = [
    (1, "Ada", "lamp", 40),
    (2, "Bilal", "kettle", 25),
    (3, "Ada", "bicycle", 310),
    (4, "Chen", "camera", 520),
    (5, "Bilal", "blanket", 35),
    (6, "Ada", "keyboard", 70),
]
TASKS = {
    "How much has Ada spent in all?": "420",
    "Who bought the dearest item?": "Chen",
    "What did Bilal's cheapest order cost?": "25",
}
SYSTEM = f"Answer by querying the database with run_sql. Its schema: {SCHEMA}"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "run_sql",
            "description": "Run one SQLite SELECT and return its rows.",
            "parameters": {
                "type": "object",
                "properties": {"query": {"type": "string"}},
                "required": ["query"],
            },
        },
    }
]
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


def run_sql(query: str) -> str:
    """The model wrote `query`, so it may only read, and its work and its result are bounded."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(SCHEMA)
        database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", ORDERS)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
        database.set_progress_handler(lambda: 1, 100_000)  # Its first call stops the query.
        return json.dumps(database.execute(query).fetchmany(20), default=repr)[:2000]


def call_tool(name: str, arguments: str) -> str:
    """A mistake goes back to the model as the result, so that it can try again."""
    match name, json.loads(arguments):
        case "run_sql", {"query": str(query)}:
            try:
                return run_sql(query)
            except (sqlite3.Error, ValueError) as error:
                return f"Error: {error}"
        case _:
            return "Error: the only tool is run_sql, and it takes a string named query."


async def rollout(engine: Engine, question: str, seed: int, max_turns: int, max_tokens: int) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": question},
    ]
    answer = ""
    for turn in range(max_turns):
        reply = await engine.agenerate(messages, tools=TOOLS, max_tokens=max_tokens, seed=seed * max_turns + turn)
        messages.append(reply.message)
        if not reply.tool_calls:
            answer = reply.content
            break
        for call in reply.tool_calls:
            result = await asyncio.to_thread(call_tool, call.name, call.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    reward = float(TASKS[question] in re.findall(r"\w+", answer))
    return {"task": question, "reward": reward, "tools": TOOLS, "messages": messages}


async def rollouts(engine: Engine, samples: int, max_turns: int, max_tokens: int) -> list[dict[str, Any]]:
    loops = [rollout(engine, question, seed, max_turns, max_tokens) for question in TASKS for seed in range(samples)]
    return await asyncio.gather(*loops)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print agent rollouts with their rewards, as JSON lines.")
    parser.add_argument("--model", required=True, help="a Hugging Face name or a model folder")
    parser.add_argument("--samples", type=int, default=4, help="rollouts for each task")
    parser.add_argument("--max-turns", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=1024, help="in one turn")
    args = parser.parse_args()
    with Engine.from_pretrained(args.model) as engine:
        for trace in asyncio.run(rollouts(engine, args.samples, args.max_turns, args.max_tokens)):
            print(json.dumps(trace))


if __name__ == "__main__":
    main()
