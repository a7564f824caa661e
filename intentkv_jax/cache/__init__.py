"""The host's view of the KV cache: who holds which page. Nothing here touches a device.

`KVCacheManager` is the one way in. It gives each running `Sequence` an `Allocation`, keeps snapshots of those in the
prefix cache, prunes them, and lists the `CacheUpdates` that the device must make.
"""

from intentkv_jax.cache.allocation import Allocation
from intentkv_jax.cache.limits import Limits
from intentkv_jax.cache.manager import KVCacheManager, Prune
from intentkv_jax.cache.reuse import PrefixHit
from intentkv_jax.cache.sequence import Sequence
from intentkv_jax.cache.sorting import Sorting
from intentkv_jax.cache.updates import CacheUpdates

__all__ = ["Allocation", "CacheUpdates", "KVCacheManager", "Limits", "PrefixHit", "Prune", "Sequence", "Sorting"]
