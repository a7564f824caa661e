"""The decoder's arrays, apart from its structure."""

import jax
from flax import nnx

from intentkv_jax.model import Decoder


class Weights:
    """Split once. A flat list of arrays is the cheapest pytree to pass on every step."""

    def __init__(self, decoder: Decoder) -> None:
        self.config = decoder.config
        self._graph, state = nnx.split(decoder)
        self.arrays, self._tree = jax.tree.flatten(state)
        self.dtype = self.arrays[0].dtype

    def decoder(self, arrays: list[jax.Array]) -> Decoder:
        """The decoder over these arrays, for use inside a program."""
        return nnx.merge(self._graph, self._tree.unflatten(arrays))
