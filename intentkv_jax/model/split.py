"""Tensor parallelism: which device has which heads and weights, and how a function runs on all of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from intentkv_jax.api.errors import SettingsError
from intentkv_jax.model.config import ModelConfig
from intentkv_jax.model.mesh import DEVICES, SHARDS, WHOLE


@dataclass(frozen=True)
class TensorSplit:
    """Each *shard* has an equal share of every layer's KV heads, with their query heads and their pages.

    A shard is one device, or, with more devices than KV heads, several that repeat its attention. All devices share
    the other parts. With no mesh there is one device, and every method does the plain thing.
    """

    config: ModelConfig
    mesh: Mesh | None = None
    order: tuple[tuple[int, ...], ...] = ()
    """Each attention layer's KV heads, as the shards hold them one after another. By default, the model's order."""

    @staticmethod
    def check(config: ModelConfig, devices: int) -> None:
        heads = config.num_kv_heads
        parts = (part for block in config.blocks for part in (block.mixer, block.feed_forward))
        counts = {name: count for part in parts for name, count in part.divided.items()}
        common = math.gcd(*counts.values())

        def works(size: int) -> bool:
            return common % size == 0 and (heads % size == 0 or size % heads == 0)

        if not works(devices):
            possible = ", ".join(map(str, filter(works, range(1, 65))))
            raise SettingsError(
                f"tensor_parallel_size must divide or be a multiple of the model's {heads} KV heads, and divide its "
                f"{' and its '.join(f'{name} ({count})' for name, count in counts.items())}: "
                f"it can be {possible}, not {devices}."
            )

    @classmethod
    def over(cls, config: ModelConfig, devices: int, present: Sequence[Any] | None = None) -> Self:
        """On the first `devices` of those `present`, by default this machine's."""
        cls.check(config, devices)
        if devices > len(present := present or jax.local_devices()):
            raise SettingsError(
                f"tensor_parallel_size is {devices}, and JAX finds {len(present)} here: {present[0].device_kind}."
            )
        grid = np.reshape(present[:devices], (min(devices, config.num_kv_heads), -1))
        return cls(config, Mesh(grid, DEVICES) if devices > 1 else None)

    @property
    def devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def shards(self) -> int:
        return self.mesh.shape[SHARDS] if self.mesh else 1

    @cached_property
    def placement(self) -> Int[np.ndarray, "shards own_heads"]:
        """Each shard's heads, layer by layer. Heads are numbered through all attention layers, in the model's order."""
        layers, heads = self.config.attention_layers, self.config.num_kv_heads
        order = np.array(self.order or [range(heads)] * layers) + heads * np.arange(layers)[:, None]
        return np.int32(order.reshape(layers, self.shards, -1).swapaxes(0, 1).reshape(self.shards, -1))

    @cached_property
    def _places(self) -> Int[np.ndarray, " heads"]:
        return np.argsort(self.placement, axis=None)

    def by_head(self, parts: np.ndarray, axis: int = 0) -> np.ndarray:
        """The shards' own heads, end to end along `axis`, in the model's order."""
        return parts.take(self._places, axis) if self.mesh else parts

    def sharding(self, specs: Any = WHOLE) -> Any:
        return jax.tree.map(partial(NamedSharding, self.mesh), specs) if self.mesh else None

    def put[T](self, tree: T) -> T:
        """A copy on every device."""
        return jax.device_put(tree, self.sharding())

    def jit(self, function: Callable[..., Any], inputs: Any = WHOLE, outputs: Any = WHOLE, **options: Any) -> Any:
        """A function of whole arrays, whose work XLA divides."""
        if self.mesh:
            options |= {"in_shardings": self.sharding(inputs), "out_shardings": self.sharding(outputs)}
        return jax.jit(function, **options)

    def on_each(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """A function of one device's parts, run on every device."""
        if not self.mesh:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def jit_each(self, function: Callable[..., Any], inputs: Any, outputs: Any, **options: Any) -> Any:
        return self.jit(self.on_each(function, inputs, outputs), inputs, outputs, **options)

    def own_heads(self, by_head: Array, axis: int = 1) -> Array:
        """Within `on_each`: this device's heads."""
        return (
            jnp.take(by_head, jnp.asarray(self.placement)[jax.lax.axis_index(SHARDS)], axis) if self.mesh else by_head
        )
