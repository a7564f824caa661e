"""How unevenly the default policy fills the devices' pools on recorded sessions, before and after balancing.

It counts history alone. The system span and the current input are even, so the loss of a whole pool is smaller.
"""

import argparse
import json
from itertools import islice

import jax
import numpy as np

from intentkv_jax import Engine
from intentkv_jax.engine.balance import TOKENS, balanced, measure_load, waste
from intentkv_jax.model import TensorSplit
from train.traces import read_traces, render


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("traces", nargs="+")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--devices", type=int, default=3)
    add("--budget", type=int, default=512)
    add("--sessions", type=int, default=3, help="of each file")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)
    with Engine.from_pretrained(args.model, max_model_len=TOKENS) as trial:
        plain = TensorSplit.over(trial.config, args.devices)
        better = balanced(plain, measure_load(trial))
    with Engine.from_pretrained(args.model, budget=args.budget) as engine:
        for traces in args.traces:
            sessions = islice(read_traces(traces), args.sessions)
            prompts = [render(engine.chat, session, engine.limits.max_model_len - 1).tokens for session in sessions]
            pages = np.mean([engine.probe(prompt).result().pages_per_head for prompt in prompts], axis=0)
            history = pages - pages.mean() + args.budget // engine.limits.page_size
            figures = {"model's order": waste(plain, history), "balanced": waste(better, history)}
            print(json.dumps({"traces": traces, **figures, "history": history.round(1).tolist()}), flush=True)


if __name__ == "__main__":
    main()
