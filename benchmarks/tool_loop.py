"""Check that a real model finishes a tool loop through `intentkv serve`, with nothing dictated.

OpenAI's client asks for a parcel's locker, which only two calls in a row can find. Each turn prints as a line of
JSON, and the verdict comes last. The exit status is 0 for a pass. Flags that are not listed here go to the server.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import openai

from benchmarks.processes import running_server
from intentkv_jax.api.errors import IntentKVError
from intentkv_jax.utils.command import Parser, positive, run_command

MODEL = "HuggingFaceTB/SmolLM3-3B"
MAX_TURNS = 6
CUSTOMER = "Ada"
SYSTEM = "You work for a parcel service. Use the tools to look things up, one at a time."
QUESTION = f"I am {CUSTOMER}. Find my parcel, and then tell me which locker it is in."
_TOOLS = {
    "find_parcel": ("Give the id of a customer's parcel.", "customer"),
    "find_locker": ("Give the locker that holds a parcel.", "parcel_id"),
}
TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
        },
    }
    for name, (description, key) in _TOOLS.items()
]


class Depot:
    """Its parcel and its locker are in no prompt, so a model can only have them from the tools."""

    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        self.parcel, self.locker = f"P{rng.randrange(10_000, 100_000)}", str(rng.randrange(1000, 10_000))

    def call(self, name: str, arguments: str) -> str:
        match name, json.loads(arguments):
            case "find_parcel", {"customer": customer} if customer == CUSTOMER:
                return json.dumps({"parcel_id": self.parcel})
            case "find_locker", {"parcel_id": parcel} if parcel == self.parcel:
                return json.dumps({"locker": self.locker})
            case _:
                return json.dumps({"error": "Nothing was found."})


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    seconds: float
    finish_reason: str
    message: dict[str, Any]
    results: list[str]


def converse(client: openai.OpenAI, depot: Depot, **fields: Any) -> Iterator[Turn]:
    """`fields` go into every request."""
    messages: list[Any] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    for _ in range(MAX_TURNS):
        start = time.perf_counter()
        reply = client.chat.completions.create(messages=messages, tools=TOOLS, tool_choice="auto", **fields).to_dict()
        seconds = round(time.perf_counter() - start, 1)
        (choice,), usage = reply["choices"], reply["usage"]
        calls = choice["message"].get("tool_calls") or []
        results = [depot.call(**call["function"]) for call in calls]
        counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
        yield Turn(*counts, seconds, choice["finish_reason"], choice["message"], results)
        if not calls:
            return
        messages.append(choice["message"])
        for call, result in zip(calls, results, strict=True):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def failures(turns: Sequence[Turn], depot: Depot) -> Iterator[str]:
    if (reason := turns[-1].finish_reason) != "stop":
        yield f"The last turn ended with {reason}, and not with an answer."
    elif depot.locker not in turns[-1].message["content"]:
        yield f"The answer does not name locker {depot.locker}."
    for number, (before, turn) in enumerate(pairwise(turns), 2):
        if turn.cached_tokens < before.prompt_tokens // 2:
            yield f"Turn {number} missed the prefix cache."


def run(args: argparse.Namespace) -> int:
    depot, turns = Depot(args.seed), []
    fields = {"model": args.model, "max_tokens": args.max_tokens, "seed": args.seed}
    fields["extra_body"] = {"chat_template_kwargs": {"enable_thinking": args.thinking}}
    log = args.log or Path(tempfile.mkdtemp(prefix="tool-loop-")) / "server.log"
    print(f"The server logs to {log}.", file=sys.stderr)
    with (
        running_server(["--model", args.model, "--no-warm-up", *args.server_flags], log) as url,
        openai.DefaultHttpxClient(trust_env=False) as direct,  # A proxy cannot reach this machine's loopback.
    ):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="EMPTY", timeout=None, max_retries=0, http_client=direct)
        try:
            for turn in converse(client, depot, **fields):
                turns.append(turn)
                print(json.dumps(asdict(turn), ensure_ascii=False), flush=True)
        except openai.APIError as error:
            raise IntentKVError(f"Turn {len(turns) + 1} failed: {error}") from error
    found = list(failures(turns, depot))
    print(json.dumps({"passed": not found, "turns": len(turns), "failures": found}))
    return 1 if found else 0


def main(words: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m benchmarks.tool_loop", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL, help="(default: %(default)s)")
    parser.add_argument("--thinking", action="store_true", help="let the model reason before each reply")
    parser.add_argument("--max-tokens", type=positive, default=1024, help="in one turn (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the sampling, the parcel and the locker")
    parser.add_argument("--log", type=Path, help="for the server's output (default: a temporary file)")
    args, server_flags = parser.parse_known_args(words)
    args.server_flags = server_flags
    return run_command("tool_loop", run, args)


if __name__ == "__main__":
    sys.exit(main())
