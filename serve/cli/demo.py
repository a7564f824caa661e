"""Replay generated tool sessions on a small model, with a full cache and with a pruned one."""

import argparse
import logging
import time
from dataclasses import asdict, dataclass
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING

from intentkv_jax.api.reply import Reply
from intentkv_jax.api.request import Request
from intentkv_jax.api.session import Session
from intentkv_jax.api.settings import Settings
from intentkv_jax.api.stats import Stats
from intentkv_jax.utils.command import MODEL_HELP
from intentkv_jax.utils.progress import progress
from serve.figures import figures, format_size, ratio
from serve.loading import load_engine

if TYPE_CHECKING:
    from intentkv_jax.engine import Engine

log = logging.getLogger("intentkv")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = 256
SESSIONS = 2
QUESTIONS = 6
REPLY_TOKENS = 12
KV_MEMORY = 2**30


@dataclass(frozen=True)
class Replay:
    replies: list[Reply]
    stats: Stats
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help=f"{MODEL_HELP} (default: %(default)s)")
    parser.add_argument("--budget", type=int, default=BUDGET, help="history rows kept (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    from train.traces.generated import generate_session  # Slow to import, for --help.

    settings = Settings(budget=args.budget, kv_memory=KV_MEMORY, max_sequences=SESSIONS)
    sessions = [generate_session(seed, questions=QUESTIONS) for seed in range(SESSIONS)]
    with load_engine(args.model, settings) as engine:
        log.info("Compiling. The next run reuses these programs.")
        engine.warm_up()
        # A budget as long as the context never evicts.
        full = replay(engine, sessions, "full cache", engine.settings.max_model_len)
        pruned = replay(engine, sessions, "pruned", args.budget)
    longest = max(reply.usage.prompt_tokens for reply in full.replies)
    print(
        f"\n{args.model} answered {len(full.replies)} turns of {SESSIONS} generated tool sessions, "
        f"up to {longest:,} tokens long.\nThe pruned cache ({settings.policy}) keeps the system prompt, "
        f"the current input and {args.budget} rows of history.\n"
        f"Replies are greedy, and cut at {REPLY_TOKENS} tokens. Turns that fit the budget lose nothing.\n\n"
        f"{compare(full, pruned)}"
    )
    return 0


def replay(engine: "Engine", sessions: list[Session], name: str, budget: int | None) -> Replay:
    """Ask for every assistant turn. Histories are the recorded ones, so all replays see the same prompts."""
    turns = list(zip(*(session.prompts() for session in sessions), strict=True))
    replies: list[Reply] = []
    before, started = asdict(engine.stats()), time.perf_counter()
    for prompts in progress(turns, desc=name, unit="turn"):
        # The salt keeps one replay from reusing what the other computed.
        replies += engine.generate_many(
            [
                Request(
                    messages=messages,
                    tools=session.tools,
                    max_tokens=REPLY_TOKENS,
                    temperature=0,
                    kv_budget=budget,
                    cache_salt=name,
                )
                for session, messages in zip(sessions, prompts, strict=True)
            ]
        )
    seconds = time.perf_counter() - started
    gained = Stats(**{field: total - before[field] for field, total in asdict(engine.stats()).items()})
    return Replay(replies, gained, seconds)


def compare(full: Replay, pruned: Replay) -> str:
    columns = [_column(run, full) for run in (full, pruned)]
    rows = [
        ("", "full cache", "pruned"),
        *((name, columns[0][name], columns[1][name]) for name in columns[0]),
    ]
    return "\n".join(f"{name:<38}{left:>12}{right:>12}" for name, left, right in rows)


def _column(run: Replay, full: Replay) -> dict[str, str]:
    rates = figures(run.stats, run.seconds)
    pairs = [(one.token_ids, two.token_ids) for one, two in zip(run.replies, full.replies, strict=True)]
    equal = sum(ours == theirs for ours, theirs in pairs)
    agreeing = sum(sum(takewhile(bool, map(eq, ours, theirs))) for ours, theirs in pairs)
    return {
        "peak KV of a session": format_size(max(reply.usage.peak_kv_bytes for reply in run.replies)),
        "KV read": format_size(run.stats.kv_bytes_read),
        "prefix hit": f"{rates['prefix_hit']:.1%}",
        "tokens generated": f"{run.stats.completion_tokens:,}",
        "time, without compiling": f"{rates['working_seconds']:.1f} s",
        "replies equal to the full cache's": f"{equal} of {len(pairs)}",
        "tokens before the first difference": f"{ratio(agreeing, full.stats.completion_tokens):.0%}",
    }
