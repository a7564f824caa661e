"""Turns per second on long research sessions that fill the pool.

A shared 1,000-token system prompt, then 20 turns of 2,600 tokens in and 500 out. Sessions start spread evenly over
their turns, and one that ends is replaced by a new one.
"""

import argparse
import asyncio
import itertools
import json
import time
from collections.abc import Iterator

from benchmarks.random_qwen import SHAPES, Transcript, Uneven, random_engine
from intentkv_jax import Engine

SYSTEM, TURNS, INPUT, OUTPUT = 1000, 20, 2600, 500
CONTEXT = 65536
FILL = 0.95
"""The share of the pool that the sessions hold on average. The rest absorbs their peaks."""


def sessions_that_fit(engine: Engine, budget: int) -> int:
    history = sum(min(budget, turn * (INPUT + OUTPUT)) for turn in range(TURNS)) / TURNS
    limits = engine.limits
    rows = limits.pool_pages // limits.heads * limits.page_size - SYSTEM
    return min(max(int(FILL * rows / (history + INPUT + OUTPUT / 2)), 1), limits.max_sequences)


async def _agent(engine: Engine, budget: int, turn: int, lived: int, seeds: Iterator[int], ends: list[float]) -> None:
    """Run sessions for ever. The first starts at `turn`, with `lived` turns of history."""
    while True:
        transcript = Transcript(engine, SYSTEM, next(seeds))
        for _ in range(lived):
            transcript.ask(INPUT)
            transcript.extend(transcript.words(OUTPUT))
        for _ in range(turn, TURNS):
            reply = await engine.agenerate(transcript.ask(INPUT), max_tokens=OUTPUT, ignore_eos=True, kv_budget=budget)
            transcript.extend(reply.token_ids)
            ends.append(time.perf_counter())
        turn = lived = 0


async def measure(engine: Engine, budget: int, seconds: float, short: bool, sessions: int | None = None) -> dict:
    sessions = sessions or sessions_that_fit(engine, budget)
    # Past the budget, more history changes a session's positions but not its live rows.
    most = budget // (INPUT + OUTPUT) + 1 if short else TURNS
    seeds = itertools.count(budget * 10**6)
    ends: list[list[float]] = [[] for _ in range(sessions)]
    agents = []
    try:
        for index in range(sessions):
            turn = index * TURNS // sessions
            agents.append(asyncio.create_task(_agent(engine, budget, turn, min(turn, most), seeds, ends[index])))
        while not all(ends):
            for failed in (await asyncio.wait(agents, timeout=0.1))[0]:
                failed.result()
        before, start = engine.stats(), time.perf_counter()
        await asyncio.sleep(seconds)
        after, elapsed = engine.stats(), time.perf_counter() - start
    finally:
        for agent in agents:
            agent.cancel()
        await asyncio.wait(agents)
    gained = {name: value - getattr(before, name) for name, value in vars(after).items()}
    return {
        "policy": engine.policy.name,
        "budget": budget,
        "sessions": sessions,
        "seconds": elapsed,
        "turns_per_second": gained["requests"] / elapsed,
        "tokens_per_second": gained["computed_tokens"] / elapsed,
        "step_ms": 1e3 * elapsed / gained["steps"],
        "prefill_tokens_per_turn": (gained["prompt_tokens"] - gained["cached_tokens"]) / max(gained["requests"], 1),
        "kv_read_tb_per_second": gained["kv_bytes_read"] / elapsed / 1e12,
        "preemptions": gained["preemptions"],
        "compilations": gained["compilations"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--budget", nargs="+", default=["8192", "2048", "full"], help="rows, or `full`")
    parser.add_argument("--kv-memory", type=float, default=55e9, help="bytes")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--short", action="store_true", help="start sessions with only the history that fills their budget")
    args = parser.parse_args()
    for name in args.budget:
        budget = CONTEXT if name == "full" else int(name)
        policy = "full" if name == "full" else Uneven(quarter=budget // 64)
        settings = {"kv_memory": int(args.kv_memory), "max_model_len": CONTEXT}
        with random_engine(args.shape, policy, **settings) as engine:
            engine.warm_up()
            result = asyncio.run(measure(engine, budget, args.seconds, args.short))
            print(json.dumps(result | {"compile_seconds": engine.stats().compile_seconds}), flush=True)


if __name__ == "__main__":
    main()
