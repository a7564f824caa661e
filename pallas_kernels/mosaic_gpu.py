"""What the Mosaic GPU kernels share."""

from collections.abc import Callable
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike


def operand(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory for a 16-bit matrix, in the tiled and swizzled layout that wgmma reads."""
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def launch(body: Callable[..., None], programs: int, out: Any, scratch: list[Any], interpret: bool) -> Any:
    """Run `body` once for each index of the axis "program". Profiles show the kernel under the name of `body`."""
    return plgpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch,
        grid=(programs,),
        grid_names=("program",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )
