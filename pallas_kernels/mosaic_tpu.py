"""What the Mosaic TPU kernels share."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pallas_kernels.pages import SENTINEL

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
"""An operand that stays where it is, for the kernel to copy parts of."""


def launch(body: Callable[..., None], out: Any, interpret: bool, **grid: Any) -> Any:
    """Run `body` over a one-dimensional grid in order, so that a step can start the copies of the next."""
    return pl.pallas_call(
        body,
        out_shape=out,
        grid_spec=pltpu.PrefetchScalarGridSpec(**grid),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=pltpu.InterpretParams() if interpret else False,
    )


def in_chunks(ids: Int[Array, " n"], width: int) -> Int[Array, "chunks 1 width"]:
    """`ids`, padded with sentinels. The unit axis makes a chunk a legal block whatever its width."""
    return jnp.pad(ids, (0, -len(ids) % width), constant_values=SENTINEL).reshape(-1, 1, width)


def repeat(start: Array | int, stop: Array | int, action: Callable[[Array], None], unroll: bool = False) -> None:
    lax.fori_loop(start, stop, lambda index, _: action(index), None, unroll=unroll)


def wait_until_filled(buffer: Any, arrived: Any) -> None:
    """A DMA semaphore counts data and not copies, so one wait covers all the copies that fill `buffer`."""
    pltpu.make_async_copy(buffer, buffer, arrived).wait()


def product(subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    # By default the MXU rounds float32 operands to bfloat16, and Mosaic refuses "highest" for 16-bit ones.
    precision = "highest" if a.dtype == jnp.float32 else "default"
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)
