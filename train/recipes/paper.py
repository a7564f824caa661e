"""How the paper trains its residual head: section 3.5, and appendices A and H."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from intentkv_jax.calibration.fit import Recipe
from intentkv_jax.calibration.observer import Observer
from intentkv_jax.chat import Chat
from intentkv_jax.policies.networks.paper import Features, Residual
from train.recipes.labels import IGNORED, future_action_labels
from train.traces import Rendered

TRIGGER = 512
"""A shorter prompt is not pruned, so it is no example."""
EXAMPLES_AN_EPOCH = 3000
BATCH = 8
RHO, GAMMA, ETA = 0.05, 0.01, 0.001
POSITIVE_RATE = (0.02, 0.5)
HARD_NEGATIVES = 64


class Turns(NamedTuple):
    """The prune points of one session that have future-action evidence, in order."""

    keys: Float[np.ndarray, "tokens dim"]
    memory: Float[np.ndarray, "turns heads group dim"]
    rule: Float[np.ndarray, "turns tokens"]
    inputs: Int[np.ndarray, "turns 2"]
    labels: Int[np.ndarray, "turns tokens"]


class Example(NamedTuple):
    features: Features
    labels: Int[np.ndarray, " candidates"]
    memory_norms: Float[np.ndarray, "heads group"]


def make_turns(observer: Observer, session: Rendered, chat: Chat) -> Turns | None:
    """The observer must have pages of one row, as the paper does."""
    labels, turns = future_action_labels(session, chat), session.layout.turns
    kept = [index for index, turn in enumerate(turns) if turn.end > TRIGGER and (labels[index] == 1).any()]
    if not kept:
        return None
    length = turns[kept[-1]].end
    memories = observer.observe(session.tokens[:length], session.layout, np.zeros(0, int)).memories
    return Turns(
        keys=observer.mean_keys(),
        memory=np.stack([memories[index] for index in kept]),
        rule=np.stack([observer.rule(memories[index], session.layout, index).sum(axis=0) for index in kept]),
        inputs=np.array([(turns[index].start, turns[index].end) for index in kept]),
        labels=labels[kept, :length],
    )


def paper_loss(scores: Float[Array, " n"], labels: Int[Array, " n"], memory_norms: Float[Array, "..."]) -> Array:
    """Equation 8."""
    counted, positive = labels != IGNORED, labels == 1
    rate = jnp.clip(positive.mean(where=counted), *POSITIVE_RATE)
    cross_entropy = jnp.where(positive, (1 - rate) / rate * jax.nn.softplus(-scores), jax.nn.softplus(scores))
    hardest, at = jax.lax.top_k(jnp.where(labels == 0, scores, -1e9), min(HARD_NEGATIVES, len(scores)))
    pairs = positive[:, None] & (labels[at] == 0)[None]
    rank = jax.nn.softplus(hardest[None] - scores[:, None]).sum(where=pairs) / jnp.maximum(pairs.sum(), 1)
    keep = jax.nn.sigmoid(scores).mean(where=counted)
    return cross_entropy.mean(where=counted) + RHO * rank + GAMMA * keep + ETA * jnp.mean((memory_norms - 1) ** 2)


class PaperRecipe(Recipe[Turns]):
    epochs = 2
    seed = 42
    optimizer = optax.adamw(1e-3, weight_decay=0.01)
    at_once = 1

    def losses(self, params: Any, examples: Example) -> Float[Array, " examples"]:
        def loss(example: Any) -> Array:
            scores: Any = Residual().apply({"params": params}, example.features)
            return paper_loss(scores, example.labels, example.memory_norms)

        return jax.vmap(loss)(examples)

    def stack(self, examples: Sequence[Example]) -> Example:
        features, labels, memory_norms = zip(*examples, strict=True)
        keys, memory, rule, input_keys, in_input = zip(*features, strict=True)
        stacked: Any = _padded(keys), np.stack(memory), _padded(rule), _padded(input_keys), _padded(in_input)
        return Example(Features(*stacked), _padded(labels, IGNORED), np.stack(memory_norms))

    def batches(self, sessions: Sequence[Turns], rng: np.random.Generator) -> Iterator[Sequence[Example]]:
        return batched(_sample(sessions, rng), BATCH)


def _sample(sessions: Sequence[Turns], rng: np.random.Generator) -> Iterator[Example]:
    """A uniform sample of the prune points. Sessions are shuffled, and each keeps its turns in order."""
    counts = [len(session.inputs) for session in sessions]
    chosen = np.split(rng.permutation(sum(counts)) < EXAMPLES_AN_EPOCH, np.cumsum(counts)[:-1])
    for index in rng.permutation(len(sessions)):
        session = sessions[int(index)]
        for turn in np.flatnonzero(chosen[index]):
            yield _example(session, int(turn))


def _example(session: Turns, turn: int) -> Example:
    rows, (start, end), memory = session.labels[turn] != IGNORED, session.inputs[turn], session.memory[turn]
    history: Any = session.keys[rows], memory.mean(axis=(0, 1)), session.rule[turn, rows]
    current: Any = session.keys[start:end], np.ones(end - start, bool)
    return Example(Features(*history, *current), session.labels[turn, rows], np.linalg.norm(memory, axis=-1))


def _padded(arrays: Sequence[np.ndarray], fill: int = 0) -> np.ndarray:
    """Stacked, at a length that is a power of four, so that few shapes compile."""
    size = 256 * 4 ** max(-(-((max(map(len, arrays)) - 1).bit_length() - 8) // 2), 0)
    stacked = np.full((len(arrays), size, *arrays[0].shape[1:]), fill, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked
