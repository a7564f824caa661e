"""Continuous batching: which tokens run in the next step. It knows the cache through `KVCacheManager` alone."""

from intentkv_jax.scheduling.output import Chunk, SchedulerOutput
from intentkv_jax.scheduling.scheduler import Scheduler

__all__ = ["Chunk", "Scheduler", "SchedulerOutput"]
