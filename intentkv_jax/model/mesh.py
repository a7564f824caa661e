"""The axes of the devices that share a model, and the ways in which an array lies on them."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

SHARDS = "shards"
"""Devices along this axis hold different KV heads."""
REPLICAS = "replicas"
"""With more devices than KV heads, those along this axis hold the same ones."""
DEVICES = (SHARDS, REPLICAS)

WHOLE = PartitionSpec()
"""Every device has all of the array."""
PARTS = PartitionSpec(SHARDS)
"""The array is the shards' own parts, end to end."""
COLUMNS = PartitionSpec(None, SHARDS)
NOWHERE = 2**31 - 1
"""Pads a list of indices: writes to it are dropped."""

type Axes = str | tuple[str, ...]


def _on_several_devices() -> bool:
    return SHARDS in jax.sharding.get_abstract_mesh().manual_axes


def all_reduce(partial_sum: Array, axes: Axes = DEVICES) -> Array:
    return jax.lax.psum(partial_sum, axes) if _on_several_devices() else partial_sum


def own_index(index: Int[Array, "*shape"], part: Array, axes: Axes = SHARDS) -> Int[Array, "*shape"]:
    """An index into an array of parts, as one into this device's `part`. Another device's becomes `NOWHERE`."""
    if not _on_several_devices():
        return index
    index -= jax.lax.axis_index(axes) * len(part)
    return jnp.where((index >= 0) & (index < len(part)), index, NOWHERE)
