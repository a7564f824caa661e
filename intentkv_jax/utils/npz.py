"""Reading NumPy's `.npz` files, with every byte checked."""

import io
import lzma
import zipfile
import zlib
from pathlib import Path

import numpy as np


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Raises ValueError for a damaged file. NumPy's own reader skips the CRC of a member that it reads in part."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return {Path(name).stem: np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
        # A flipped bit in the directory can claim any offset, compression or encryption.
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged.") from error
