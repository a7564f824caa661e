"""Cuts each weight into the parts that a `TensorSplit` gives the devices."""

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from intentkv_jax.model.split import COLUMNS, PARTS, WHOLE, TensorSplit


def weight_spec(split: TensorSplit, name: str) -> PartitionSpec:
    match name.split(".")[-2:]:
        case ["embedding" | "head"] if split.config.vocab_size % split.devices == 0:
            return PARTS
        case ["qkv" | "gate_up", _]:
            return PARTS
        case ["output" | "down", "weight"]:
            return COLUMNS
    return WHOLE


def arrangement(split: TensorSplit, name: str) -> tuple[int, Int[np.ndarray, " n"]] | None:
    """An axis of the weight, and its entries in the order that the devices hold them. None is the stored order."""
    if not (split.mesh and name.startswith("layers.")):
        return None
    config, (_, layer, module, leaf) = split.config, name.split(".")
    heads = split.placement.reshape(split.devices, config.num_layers, -1)[:, int(layer)] % config.num_kv_heads

    def entries(first: int, width: int) -> Int[np.ndarray, "devices n"]:
        return (first + heads[..., None] * width + np.arange(width)).reshape(split.devices, -1)

    dim, q_rows = config.head_dim, config.num_heads * config.head_dim
    queries = entries(0, config.group * dim)
    match module, leaf:
        case "qkv", _:
            keys = entries(q_rows, dim)
            return 0, np.hstack([queries, keys, keys + config.num_kv_heads * dim]).reshape(-1)
        case "gate_up", _:
            return 0, np.arange(2 * config.intermediate_size).reshape(2, split.devices, -1).swapaxes(0, 1).reshape(-1)
        case "output", "weight":
            return 1, queries.reshape(-1)
    return None


def place(split: TensorSplit, name: str, stored: np.ndarray) -> Array:
    """Each device is sent its own part alone."""
    if arranged := arrangement(split, name):
        stored = stored.take(arranged[1], axis=arranged[0])
    return jax.device_put(stored, split.sharding(weight_spec(split, name)))


def fetch(split: TensorSplit, name: str, weight: Array, rows: int | None = None) -> np.ndarray:
    """A placed weight, or its first `rows`, as it is stored."""
    match arrangement(split, name):
        case 0, order if rows:
            return np.asarray(weight[np.argsort(order)[:rows]])
        case axis, order:
            return np.asarray(weight[:rows]).take(np.argsort(order), axis)
    return np.asarray(weight[:rows])
