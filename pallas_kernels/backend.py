"""Which implementation of each operation runs."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from pallas_kernels.pages import Pool

type Path = Literal["xla", "mosaic-gpu", "mosaic-tpu"]


@dataclass(frozen=True)
class Backend:
    """The kernels to use where the pool's shape allows them, and the platform that runs the program."""

    kernels: Path = "xla"
    platform: str = "cpu"
    failed: frozenset[str] = frozenset()
    """The operations whose kernel did not match its reference on this device. They take the XLA path."""

    @classmethod
    def choose(cls, kernels: str = "auto") -> "Backend":
        """Resolve `auto`, `xla`, `gpu` or `tpu` for the default device."""
        device = jax.devices()[0]
        if kernels == "auto":
            # The GPU kernels use wgmma, which only Hopper has.
            hopper = device.platform == "gpu" and getattr(device, "compute_capability", "").startswith("9.")
            kernels = device.platform if hopper or device.platform == "tpu" else "xla"
        paths: dict[str, Path] = {"xla": "xla", "gpu": "mosaic-gpu", "tpu": "mosaic-tpu"}
        return cls(paths[kernels], device.platform)

    @property
    def interpret(self) -> bool:
        return self.kernels not in ("xla", f"mosaic-{self.platform}")

    def gather_path(self, pool: Pool) -> Path:
        dim = pool.shape[-1]
        if self.kernels == "mosaic-tpu":
            # A DMA moves whole rows of 128 lanes, and the TPU has no float16.
            fits = dim % 128 == 0 and pool.dtype != jnp.float16
        else:
            fits = dim % 64 == 0 and dim <= 256
        return self.kernels if fits else "xla"

    def matmul_path(self, pool: Pool) -> Path:
        """The path of attention and scoring, whose kernels copy pages straight into matrix tiles."""
        page_size = pool.shape[2]
        if self.kernels == "mosaic-tpu":
            # Pages stack into a matrix for free only if they fill registers: 8 rows of 32 bits, or 16 of 16.
            fits = page_size * pool.dtype.itemsize % 32 == 0
        else:
            fits = pool.dtype.itemsize == 2 and page_size >= 8
        return self.gather_path(pool) if fits else "xla"

    def describe(self, pool: Pool) -> dict[str, str]:
        """The path of each operation, in words."""
        paths = {
            "attention": self.matmul_path(pool),
            "scoring": self.matmul_path(pool),
            "gather": self.gather_path(pool),
        }
        return {name: path + " (interpreted)" * (self.interpret and path != "xla") for name, path in paths.items()}
