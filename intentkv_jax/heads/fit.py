"""The training loop of a head, and the default head's recipe."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from intentkv_jax.errors import ModelError
from intentkv_jax.heads import per_head
from intentkv_jax.heads.examples import Examples


class Progress(NamedTuple):
    """All that the next epoch depends on."""

    epoch: int
    params: Any
    optimizer: Any


class Recipe[Session](ABC):
    """How to fit a head to the examples of some sessions. They may load on access, and are never all held."""

    epochs: ClassVar[int]
    seed: ClassVar[int]
    optimizer: optax.GradientTransformation

    def __init__(self) -> None:
        def update(params: Any, state: Any, batch: Any, rate: Array) -> tuple[Any, Any, Array]:
            loss, gradients = jax.value_and_grad(self.loss)(params, batch)
            updates, state = self.optimizer.update(gradients, state, params)
            return optax.apply_updates(params, optax.tree.scale(rate, updates)), state, loss

        # Without autotuning, a GPU adds in the same order in every run.
        options = {"xla_gpu_autotune_level": 0} if jax.default_backend() == "gpu" else None
        self._update, self._loss = (jax.jit(function, compiler_options=options) for function in (update, self.loss))

    @abstractmethod
    def loss(self, params: Any, batch: Any) -> Float[Array, ""]: ...

    @abstractmethod
    def batches(self, sessions: Sequence[Session], rng: np.random.Generator) -> Iterator[Any]: ...

    def rate(self, epoch: int) -> float:
        """A factor on the optimizer's learning rate."""
        return 1.0

    def begin(self, params: Any) -> Progress:
        return Progress(0, params, self.optimizer.init(params))

    def run_epoch(self, progress: Progress, sessions: Sequence[Session]) -> tuple[Progress, float]:
        """Returns the mean training loss too."""
        epoch, params, state = progress
        losses = []
        for batch in self.batches(sessions, np.random.default_rng([self.seed, epoch])):
            params, state, loss = self._update(params, state, batch, self.rate(epoch))
            losses.append(loss)
            jax.block_until_ready(losses[-2:-1])  # The host prepares one batch ahead, and no more.
        if not np.isfinite(mean := float(np.mean(jax.device_get(losses)))):
            raise ModelError("The head's loss is not finite, because the model's states are not. Try a wider dtype.")
        return Progress(epoch + 1, params, state), mean

    def validate(self, params: Any, sessions: Sequence[Session]) -> float:
        batches = self.batches(sessions, np.random.default_rng(self.seed))
        return float(np.mean([float(self._loss(params, batch)) for batch in batches]))


class PerHeadRecipe(Recipe[Examples]):
    epochs = 4
    seed = 0
    optimizer = optax.adamw(3e-2, weight_decay=0.1)
    BATCH = 256
    BUFFER_BYTES = 2**31
    """Rows are shuffled among as many sessions as fit in this."""
    FUTURE_UNIT = 256

    def rate(self, epoch: int) -> float:
        return (1 - epoch / self.epochs) ** 2

    def loss(self, params: Any, batch: Any) -> Float[Array, ""]:
        """Poisson deviance, so that exp(score) is the expected attention.

        A squared error of logarithms would give its geometric mean, and so miss rows that are seldom needed, but badly.
        """
        inputs = jnp.asarray(batch.inputs, jnp.float32)
        terms = per_head.terms(params, jnp.arange(batch.rule.shape[2])[None, None], batch.rule, batch.age[..., None])
        # More replies to come mean more attention for every row alike. That ranks nothing, so it is taken out.
        remaining = params["future"] * jnp.log(batch.future[..., None] / self.FUTURE_UNIT)
        score = per_head.residual(params, inputs)[:, None] + sum(terms.values()) + remaining
        actual = batch.attention
        return jnp.mean(jnp.exp(score) - actual * score + jax.scipy.special.xlogy(actual, actual) - actual)

    def batches(self, sessions: Sequence[Examples], rng: np.random.Generator) -> Iterator[Examples]:
        order = rng.permutation(len(sessions)).tolist()
        while order:
            held = [sessions[order.pop()]]
            while order and sum(examples.inputs.nbytes for examples in held) < self.BUFFER_BYTES:
                held.append(sessions[order.pop()])
            rows = [row for examples in held for row in zip(*examples, strict=True)]
            for batch in np.resize(rng.permutation(len(rows)), (-(-len(rows) // self.BATCH), self.BATCH)):
                yield Examples(*map(np.stack, zip(*(rows[index] for index in batch), strict=True)))
