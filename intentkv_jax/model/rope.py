"""Rotary position embeddings, and the scalings that stretch them over a longer context."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

type Frequencies = Float32[np.ndarray, " half"]
type Rotation = tuple[Float32[Array, "tokens 1 half"], Float32[Array, "tokens 1 half"]]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Plain RoPE. A scaling divides some share of each frequency by `factor`."""

    theta: float
    factor: float = 1.0
    amplitude: float = 1.0
    """Multiplies cos and sin, and so both queries and keys: YaRN's attention temperature."""

    def frequencies(self, rotary_dim: int) -> Frequencies:
        # Rounded to float32 at the same steps as in training: position 100,000 magnifies the last bit.
        exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / rotary_dim
        plain = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        share = self.stretched_share(plain)
        return plain * (1 - share) + plain / self.factor * share

    def stretched_share(self, plain: Frequencies) -> Frequencies:
        """Linear scaling stretches every frequency in full."""
        return np.ones_like(plain)

    def rotation(self, positions: Int[Array, " tokens"], rotary_dim: int) -> Rotation:
        """Cos and sin at each position, in float32 whatever the model's dtype."""
        angles = positions.astype(jnp.float32)[:, None, None] * self.frequencies(rotary_dim)[None, None, :]
        # Without the barrier XLA may fuse the trigonometry into every head of every layer.
        return jax.lax.optimization_barrier((jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude))


@dataclass(frozen=True, kw_only=True)
class YarnRope(Rope):
    """YaRN (Peng et al., arXiv:2309.00071).

    A frequency that turns more than `beta_fast` times in the original context is kept, and one that turns
    fewer than `beta_slow` times is stretched in full.
    """

    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool

    def stretched_share(self, plain: Frequencies) -> Frequencies:
        half = len(plain)
        first, last = (
            half * math.log(self.original_length / (2 * math.pi * turns), self.theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * half - 1)
        return np.clip((np.arange(half, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)


@dataclass(frozen=True, kw_only=True)
class Llama3Rope(Rope):
    """Llama 3.1's scaling: like YaRN's, but the blend is linear in the number of turns."""

    original_length: int
    low_freq_factor: float
    high_freq_factor: float

    def stretched_share(self, plain: Frequencies) -> Frequencies:
        turns = plain * (self.original_length / (2 * math.pi))
        return np.clip((self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor), 0, 1)


def rotate(x: Float[Array, "tokens heads dim"], rotation: Rotation) -> Float[Array, "tokens heads dim"]:
    """Turn each pair (i, i + half) by its angle. The entries past those stay as they are."""
    cos, sin = (part[:, :, None] for part in rotation)
    pairs, rest = jnp.split(x, [2 * cos.shape[3]], axis=-1)
    pairs = pairs.astype(jnp.float32).reshape(*x.shape[:2], 2, -1)
    sign = 2 * jnp.arange(2)[None, None, :, None] - 1
    turned = pairs * cos + pairs[:, :, ::-1] * (sign * sin)
    return jnp.concatenate([turned.reshape(*x.shape[:2], -1).astype(x.dtype), rest], axis=-1)
