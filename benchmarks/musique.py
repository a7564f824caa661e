"""F1 of greedy answers on MuSiQue, with the passages as tool results of earlier turns and the question last."""

import argparse
import json
import re
import string
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from intentkv_jax import Engine
from intentkv_jax.api.settings import Settings
from intentkv_jax.utils.command import positive, run_command
from intentkv_jax.utils.files import check_outputs
from intentkv_jax.utils.progress import progress
from serve.cli.evaluate import Comparisons, add_comparison_flags, comparisons_from
from serve.figures import format_size
from serve.loading import load_engine
from train.evaluation.errors import EvaluationError
from train.evaluation.intervals import estimate
from train.evaluation.report import Row, heading, label, table, write_json

FILE = "musique_train.json"
PASSAGES_A_TURN = 4
ANSWER_TOKENS = 16
SYSTEM = "You answer questions with a short phrase, and nothing else."
COLUMNS: dict[str, Any] = {
    "f1": "{:.3f}".format,
    "f1_gain": "{:+.3f}".format,
    "agreement": "{:.2f}".format,
    "peak_kv_bytes": format_size,
}


@dataclass(frozen=True)
class Question:
    text: str
    answers: Sequence[str]
    passages: Sequence[str]

    def messages(self, with_passages: bool) -> list[dict[str, Any]]:
        """A turn of its own ends the reading, or the last result would be current input, which is never evicted."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": SYSTEM}]
        if with_passages:
            messages.append({"role": "user", "content": "Read all the passages. Then I will ask a question."})
            for page, passages in enumerate(batched(self.passages, PASSAGES_A_TURN), 1):
                function = {"name": "read_passages", "arguments": json.dumps({"page": page})}
                messages += [
                    {"role": "assistant", "tool_calls": [{"id": f"{page}", "type": "function", "function": function}]},
                    {"role": "tool", "tool_call_id": f"{page}", "content": "\n\n".join(passages)},
                ]
            messages.append({"role": "assistant", "content": "I have read the passages."})
        return [*messages, {"role": "user", "content": f"{self.text}\nGive only the answer, in a few words."}]


def read_questions(path: Path) -> list[Question]:
    try:
        questions = [
            Question(
                item["question"],
                [item["answer"], *item.get("answer_aliases", ())],
                [f"{passage['title']}\n{passage['paragraph_text']}" for passage in item["paragraphs"]],
            )
            for item in json.loads(path.read_bytes())
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise EvaluationError(f"{path} is not a JSON list of MuSiQue questions: {error!r}.") from error
    if not questions:
        raise EvaluationError(f"{path} holds no question.")
    return questions


def f1(answer: str, truths: Sequence[str]) -> float:
    """SQuAD's word overlap, with the closest of the right answers."""

    def words(text: str) -> Counter[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    given = words(answer)
    return max(2 * (given & truth).total() / max(given.total() + truth.total(), 1) for truth in map(words, truths))


def answer_all(
    engine: Engine, questions: Sequence[Question], row: Row, *, with_passages: bool = True
) -> tuple[Row, list[float]]:
    """The row with its figures, and each question's F1."""
    futures = [
        engine.submit(
            question.messages(with_passages),
            max_tokens=ANSWER_TOKENS,
            temperature=0,
            repetition_penalty=1,  # A model's default would penalise copying the answer from the passages.
            stop="\n",
            chat_template_kwargs={"enable_thinking": False},
            kv_budget=row["budget"],
        )
        for question in questions
    ]
    name = f"{label(row)} {row['budget'] or ''}".strip()
    replies = [future.result() for future in progress(futures, desc=name, unit="question")]
    scores = [f1(reply.content, question.answers) for reply, question in zip(replies, questions, strict=True)]
    row = row | {"questions": len(questions), "answers": [reply.content for reply in replies]}
    row["f1"], row["f1_interval"] = estimate(scores)
    row["peak_kv_bytes"], row["peak_kv_bytes_interval"] = estimate([reply.usage.peak_kv_bytes for reply in replies])
    return row, scores


def compare(
    args: argparse.Namespace, questions: Sequence[Question], full: Settings, others: Comparisons
) -> Iterator[tuple[Row, list[float]]]:
    """No passages first, then the full cache, then each policy at each budget."""
    with load_engine(args.model, full) as engine:
        yield answer_all(engine, questions, heading(full, None) | {"policy": "no passages"}, with_passages=False)
        yield answer_all(engine, questions, heading(full, None))
    for settings, budgets in others.items():
        with load_engine(args.model, settings) as engine:
            for budget in budgets:
                yield answer_all(engine, questions, heading(settings, budget))


def run(args: argparse.Namespace) -> int:
    full, others = comparisons_from(args)
    check_outputs([args.data / FILE], {"--json": args.json})
    questions = read_questions(args.data / FILE)[: args.questions]
    rows: list[Row] = []
    unaided: list[float] = []
    for row, scores in compare(args, questions, full, others):
        unaided = unaided or scores
        # Questions differ far more than policies do, so only a paired difference has a useful interval.
        row["f1_gain"], row["f1_gain_interval"] = estimate([a - b for a, b in zip(scores, unaided, strict=True)])
        rows.append(row := {"agreement": None, **row, "model": args.model})
        if len(rows) > 1:  # The second row is the full cache's.
            answers = zip(row["answers"], rows[1]["answers"], strict=True)
            row["agreement"], row["agreement_interval"] = estimate([ours == theirs for ours, theirs in answers])
        if args.json:
            write_json(args.json, rows)
    print(table(rows, COLUMNS, intervals=("f1", "f1_gain")))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"the folder that holds {FILE}")
    parser.add_argument("--questions", type=positive, metavar="N", help="use the first N questions (default: all)")
    add_comparison_flags(parser)
    return run_command("benchmarks.musique", run, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
