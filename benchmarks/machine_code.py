"""Compiles a program for a GPU, and reads from the compiler's dumps what it became."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
from jax._src.lib import cuda_path

KERNEL = re.compile(r"(?s)entry function '(\w+)'.*?for \1\n.*?(\d+) bytes spill stores.*?Used (\d+) registers")
PALLAS = "_mosaic_gpu_kernel"
CONTROL_FLOW = {"CommandBuffer", "Sequential", "While", "Conditional"}


class Kernel(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int


@dataclass(frozen=True)
class MachineCode:
    compiled: jax.stages.Compiled
    launches: int
    """Kernels, library calls, copies and collectives. The body of a loop counts once."""
    kernels: list[Kernel]
    """XLA's own. `pallas_kernels` gives the others."""
    written: dict[str, int]
    """The bytes of each value that has a buffer of its own, and is not computed in that of an argument."""

    def copies_of(self, sizes: Collection[int]) -> list[str]:
        """Values as large as an argument of one of these sizes, or as half of it (its keys) or twice (widened)."""
        return [name for name, size in self.written.items() if any(size in (n // 2, n, 2 * n) for n in sizes)]


def compile_for_gpu(compile_with: Callable[[dict[str, Any]], jax.stages.Compiled]) -> MachineCode:
    """`compile_with` compiles one program with some more compiler options."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compiled = compile_with({"xla_dump_to": name, "xla_gpu_dump_llvmir": True, "xla_dump_emitter_re": "ptx"})
        (thunks,), (buffers,) = folder.glob("*thunk_sequence.txt"), folder.glob("*buffer-assignment.txt")
        kinds = re.findall(r"^\s*(?:\d+: )?k(\w+)", thunks.read_text(), re.MULTILINE)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            xla = list(threads.map(_assemble, [path.read_text() for path in sorted(folder.glob("module_*.ptx"))]))
        return MachineCode(
            compiled,
            sum(kind not in CONTROL_FLOW for kind in kinds),
            [kernel for kernels in xla for kernel in kernels],
            _written(buffers.read_text()),
        )


@contextmanager
def pallas_kernels() -> Iterator[list[Kernel]]:
    """When the block ends, the list has the Pallas kernels that it compiled. A process compiles each of them once.

    Mosaic prints the assembler's report from C++, so a file takes the place of the process's standard output.
    """
    kernels: list[Kernel] = []
    sys.stdout.flush()
    with (
        tempfile.TemporaryFile("w+") as file,
        os.fdopen(os.dup(1)) as stdout,
        patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"),
    ):
        os.dup2(file.fileno(), 1)
        try:
            yield kernels
        finally:
            os.dup2(stdout.fileno(), 1)
        file.seek(0)
        kernels += _kernels(file.read())


@cache
def _assemble(ptx: str) -> list[Kernel]:
    """XLA keeps the assembler's report to itself, so its kernels are assembled once more."""
    architecture = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
    command = [f"{cuda_path}/bin/ptxas", "--verbose", f"-arch={architecture}", "-o", os.devnull, "-"]
    return _kernels(subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr)


def _kernels(report: str) -> list[Kernel]:
    found = KERNEL.findall(report)
    return [Kernel(name.removesuffix(PALLAS), int(registers), int(spilled)) for name, spilled, registers in found]


def _written(assignment: str) -> dict[str, int]:
    allocations = re.findall(r"^allocation \d+: (.*)\n((?: value: .*\n)*)", assignment, re.MULTILINE)
    values = "".join(values for about, values in allocations if ", parameter " not in about)
    return {name: int(size) for name, size in re.findall(r"<\d+ (\S+) .*?size=(\d+)", values)}
