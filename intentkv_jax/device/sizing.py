"""Chooses the engine's fixed sizes for the device at hand."""

import os

import jax
import jax.numpy as jnp
import psutil
from jax.typing import DTypeLike

from intentkv_jax.api.errors import SettingsError
from intentkv_jax.api.settings import Settings
from intentkv_jax.cache.limits import Limits
from intentkv_jax.model import ModelConfig, TensorSplit

CPU_STEPS = (8, 32, 128, 256)
"""One token alone is slower there than eight, since XLA does not spread its products over the cores."""
ACCELERATOR_STEPS = (1, 16, 64, 128, 256, 384, 512, 1024, 2048)
MAX_TABLE_ENTRIES = 2**28
MAX_INDEX = 2**31 - 2**20
"""Pages and table entries are numbered through all devices in an int32, with room for sentinels and padding."""
WORKSPACE = 3 * 2**30
"""Accelerator memory left for a step's activations, its logits and scoring."""


def claim_gpu_memory() -> None:
    """JAX takes three quarters of a GPU unless it is told otherwise before its first use."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")


def choose_dtype(name: str) -> jnp.dtype:
    automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(automatic if name == "auto" else name)


def check_context(settings: Settings, config: ModelConfig) -> int:
    length = settings.max_model_len or config.context_length
    if length > config.context_length:
        raise SettingsError(
            f"max_model_len {length} is past the model's context of {config.context_length}. "
            "Extend that with a YaRN factor."
        )
    return length


def choose_limits(settings: Settings, split: TensorSplit, dtype: DTypeLike) -> Limits:
    """Call this with the weights already in place. Sizes in here are those of one device."""
    on_cpu = jax.default_backend() == "cpu"
    config, (devices, heads), page_size = split.config, split.placement.shape, settings.page_size
    page_bytes = 2 * page_size * config.head_dim * jnp.dtype(dtype).itemsize
    length = check_context(settings, config)
    seat_entries = heads * -(-length // page_size)

    most_seats = max(min(MAX_TABLE_ENTRIES, MAX_INDEX // devices) // seat_entries, 1)
    sizes = CPU_STEPS if on_cpu else ACCELERATOR_STEPS
    largest = settings.max_step_tokens or sizes[-1]
    seats = settings.max_sequences or min(16 if on_cpu else 128, most_seats, max(largest // 2, 1))
    if seats > most_seats:
        raise SettingsError(f"At this context and page size, max_sequences can be at most {most_seats}.")
    if seats > largest:
        raise SettingsError(f"max_step_tokens must be at least max_sequences, {seats}, not {largest}.")

    if on_cpu:
        free = psutil.virtual_memory().available // devices
        # A power of two, because the pool's size is part of every program in the compile cache.
        automatic = 1 << (free // 4).bit_length() - 1
    else:
        memories = [device.memory_stats() for device in jax.local_devices()[:devices]]
        free = min(memory["bytes_limit"] - memory["bytes_in_use"] for memory in memories) - 4 * seats * seat_entries
        # A policy may note a float32 beside each row.
        free = max(free - min(WORKSPACE, free // 4), 0) * page_bytes // (page_bytes + 4 * page_size)
        automatic = free // 2**28 * 2**28
    pool_bytes = settings.kv_memory or min(automatic, 2 * (seats * seat_entries + heads) * page_bytes)
    if pool_bytes > free:
        raise SettingsError(f"kv_memory is {pool_bytes:,} bytes, and only {free:,} are free.")
    if pool_bytes < (least := 2 * heads * page_bytes):
        raise SettingsError(f"The KV pool needs at least {least:,} bytes for this model, and has {pool_bytes:,}.")
    return Limits(
        placement=split.placement,
        page_size=page_size,
        page_bytes=page_bytes,
        pool_pages=devices * min(pool_bytes // page_bytes, MAX_INDEX // devices),
        max_model_len=length,
        max_sequences=seats,
        step_sizes=(*(size for size in sizes if size < largest), largest),
        mixed_step=min(256, largest),
    )
