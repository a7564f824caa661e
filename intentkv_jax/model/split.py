"""Tensor parallelism: which device has which heads and weights, and how a function runs on all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from intentkv_jax.api.errors import SettingsError
from intentkv_jax.model.config import ModelConfig

AXIS = "devices"
WHOLE = PartitionSpec()
"""Every device has all of the array."""
PARTS = PartitionSpec(AXIS)
"""The array is the devices' own parts, end to end."""
COLUMNS = PartitionSpec(None, AXIS)
NOWHERE = 2**31 - 1
"""Pads a list of indices: writes to it are dropped."""


@dataclass(frozen=True)
class TensorSplit:
    """Each device has an equal share of every layer's KV heads, with their query heads, and of its MLP.

    With no mesh there is one device, and every method does the plain thing.
    """

    config: ModelConfig
    mesh: Mesh | None = None
    order: tuple[tuple[int, ...], ...] = ()
    """Each layer's KV heads, as the devices hold them one after another. By default that is the model's order."""

    @classmethod
    def over(cls, config: ModelConfig, devices: int) -> Self:
        """On the first `devices` of this machine."""
        heads, inner = config.num_kv_heads, config.intermediate_size
        possible = [size for size in range(1, heads + 1) if heads % size == 0 and inner % size == 0]
        if devices not in possible:
            raise SettingsError(
                f"tensor_parallel_size must divide the model's {heads} KV heads and its MLP's width of {inner}: "
                f"it can be {', '.join(map(str, possible))}, not {devices}."
            )
        if devices > len(present := jax.local_devices()):
            raise SettingsError(
                f"tensor_parallel_size is {devices}, and JAX finds {len(present)} here: {present[0].device_kind}."
            )
        return cls(config, Mesh(present[:devices], AXIS) if devices > 1 else None)

    @property
    def devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    @cached_property
    def placement(self) -> Int[np.ndarray, "devices own_heads"]:
        """Each device's heads, layer by layer. Heads are numbered through all layers, in the model's order."""
        layers, heads = self.config.num_layers, self.config.num_kv_heads
        order = np.array(self.order or [range(heads)] * layers) + heads * np.arange(layers)[:, None]
        return np.int32(order.reshape(layers, self.devices, -1).swapaxes(0, 1).reshape(self.devices, -1))

    @cached_property
    def _places(self) -> Int[np.ndarray, " heads"]:
        return np.argsort(self.placement, axis=None)

    def by_head(self, parts: np.ndarray, axis: int = 0) -> np.ndarray:
        """The devices' own heads, end to end along `axis`, in the model's order."""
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
        return jnp.take(by_head, jnp.asarray(self.placement)[jax.lax.axis_index(AXIS)], axis) if self.mesh else by_head

    def own_index(self, index: Int[Array, "..."], part: Array) -> Int[Array, "..."]:
        """Within `on_each`: an index into an array of parts, as one into this device's `part`."""
        if not self.mesh:
            return index
        index -= jax.lax.axis_index(AXIS) * len(part)
        return jnp.where((index >= 0) & (index < len(part)), index, NOWHERE)
