"""Peak KV and the time of the last turns, for one session and for one ten times as long."""

import argparse
import json
import statistics
import time

from benchmarks.random_qwen import random_engine
from benchmarks.shapes import SHAPES
from benchmarks.workloads import Transcript
from intentkv_jax import Engine

SYSTEM, INPUT, OUTPUT = 200, 400, 50
TIMED_TURNS = 3


def run_session(engine: Engine, turns: int) -> dict:
    transcript, seconds, peak = Transcript(engine.chat, SYSTEM, turns), [], 0
    for _ in range(turns):
        prompt, start = transcript.ask(INPUT), time.perf_counter()
        reply = engine.generate(prompt, max_tokens=OUTPUT, ignore_eos=True)
        seconds.append(time.perf_counter() - start)
        peak = max(peak, reply.usage.peak_kv_bytes)
        transcript.extend(reply.token_ids)
    return {
        "policy": engine.policy.name,
        "turns": turns,
        "tokens": len(transcript.tokens),
        "peak_kv_bytes": peak,
        "last_turn_seconds": statistics.median(seconds[-TIMED_TURNS:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--policy", nargs="+", default=["intentkv", "full"])
    parser.add_argument("--budget", type=int, default=512)
    parser.add_argument("--turns", type=int, default=8)
    args = parser.parse_args()
    for policy in args.policy:
        with random_engine(args.shape, policy, budget=args.budget) as engine:
            engine.warm_up()
            for turns in (args.turns, 10 * args.turns):
                print(json.dumps(run_session(engine, turns)), flush=True)


if __name__ == "__main__":
    main()
