"""Cuts each weight into the parts that a `TensorSplit` gives the devices."""

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from intentkv_jax.model.mesh import DEVICES, SHARDS, WHOLE
from intentkv_jax.model.parts import Attention
from intentkv_jax.model.split import TensorSplit


def weight_spec(split: TensorSplit, name: str) -> PartitionSpec:
    """A vocabulary that the devices cannot share evenly stays whole."""
    cut = split.config.weights[name].cut
    if cut is None or (not cut.by_kv_head and sum(cut.sections) % split.devices):
        return WHOLE
    return PartitionSpec(*[None] * cut.axis, SHARDS if cut.by_kv_head else DEVICES)


def arrangement(split: TensorSplit, name: str) -> tuple[int, Int[np.ndarray, " n"]] | None:
    """An axis of the weight, and its entries in the order that the devices hold them. None is the stored order."""
    config, cut = split.config, split.config.weights[name].cut
    if not (split.mesh and cut and (cut.by_kv_head or len(cut.sections) > 1)):
        return None
    shares = np.arange(split.devices)[:, None]
    if cut.by_kv_head:
        layer = config.layers_with(Attention).index(int(name.split(".")[1]))
        shares = split.placement.reshape(split.shards, config.attention_layers, -1)[:, layer] % config.num_kv_heads
    sections = np.split(np.arange(sum(cut.sections)), np.cumsum(cut.sections[:-1]).astype(int))
    parts = [section.reshape(shares.size, -1)[shares].reshape(len(shares), -1) for section in sections]
    return cut.axis, np.hstack(parts).reshape(-1)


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
