import hashlib
import re

import ml_dtypes
import numpy as np
import pytest

from intentkv_jax.api.errors import ModelError
from intentkv_jax.utils.checkpoints import Format, read_arrays
from tests.utils.damage import flip_bit

FORMAT = Format("about.json", version=2, remedy="write it again")
ARRAYS = {
    "gate": np.arange(3, dtype=np.float32),
    "experts": np.arange(24).reshape(2, 3, 4).astype(ml_dtypes.bfloat16),
}


def read(folder):
    return FORMAT.read_manifest(folder), dict(read_arrays(folder, {name: one.shape for name, one in ARRAYS.items()}))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "notes.txt").write_text("beside")
    FORMAT.write(tmp_path, ARRAYS, beside=["notes.txt"], model="tiny")
    return tmp_path


def test_arrays_keep_their_own_ranks_and_dtypes(folder):
    fields, arrays = read(folder)
    assert fields == {"format_version": 2, "model": "tiny"}
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)


def test_every_file_has_a_line_as_sha256sum_writes_it_and_none_holds_its_own_path(folder):
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    lines = files.pop(folder / "SHA256SUMS").decode().splitlines()
    assert set(lines) == {
        f"{hashlib.sha256(data).hexdigest()}  {path.relative_to(folder)}" for path, data in files.items()
    }
    assert not any(bytes(folder) in data for data in files.values())


def test_a_flipped_bit_in_any_file_is_refused_by_its_path(folder):
    rng = np.random.default_rng(0)
    for path in sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size):
        size = path.stat().st_size
        for byte in (0, size - 1, *rng.integers(size, size=20)):
            flip_bit(path, byte, bit := int(rng.integers(8)))
            with pytest.raises(ModelError, match=re.escape(str(path))):
                read(folder)
            flip_bit(path, byte, bit)


def test_checksums_that_are_cut_or_gone_are_refused(folder):
    checksums = folder / "SHA256SUMS"
    checksums.write_text("".join(checksums.read_text().splitlines(keepends=True)[:-2]))
    for damage in (lambda: None, checksums.unlink):
        damage()
        with pytest.raises(ModelError, match="SHA256SUMS is missing, cut short"):
            read(folder)
