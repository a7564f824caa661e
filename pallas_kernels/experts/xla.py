"""The experts' product in XLA: a loop over the tiles in use. `lax.ragged_dot` would multiply by every expert."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backend import Backend
from pallas_kernels.experts.groups import combine, group, tile


def _height(tokens: int, pairs: int, experts: int, backend: Backend) -> int:
    """Each tile reads its expert's weights, so most groups should fit one. Padding is dear only on a CPU."""
    least = 8 if backend.platform == "cpu" else 128
    return min(tokens, max(least, 1 << (pairs // experts).bit_length()))


def experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Float[Array, "experts twice_inner hidden"],
    down: Float[Array, "experts hidden inner"],
    chosen: Int[Array, "tokens k"],
    weights: Float32[Array, "tokens k"],
    backend: Backend,
) -> Float[Array, "tokens hidden"]:
    height = _height(len(x), chosen.size, len(down), backend)
    groups = group(chosen, len(down), align=1, spare=height)
    tiles = tile(groups, height)

    def product(rows: Array, matrix: Array) -> Array:
        return jnp.einsum("ri,oi->ro", rows, matrix, precision="highest", preferred_element_type=jnp.float32)

    def run_tile(index: Array, results: Array) -> Array:
        expert, start = tiles.expert[index], tiles.start[index]
        rows = x[lax.dynamic_slice_in_dim(groups.token, start, height)]
        gate, up = jnp.split(product(rows, gate_up[expert]), 2, axis=1)
        result = product((jax.nn.silu(gate) * up).astype(x.dtype), down[expert])
        # What this writes past its group, the next tile overwrites.
        return lax.dynamic_update_slice_in_dim(results, result.astype(x.dtype), start, 0)

    results = jnp.zeros((len(groups.token), x.shape[1]), x.dtype)
    return combine(lax.fori_loop(0, (tiles.size > 0).sum(), run_tile, results), groups, weights)
