import numpy as np

from intentkv_jax.utils.npz import read_npz
from tests.utils.damage import flip_bit


def test_a_flipped_bit_never_gives_other_values(tmp_path):
    np.savez(path := tmp_path / "arrays.npz", rows=(rows := np.arange(3000.0)))
    refused = 0
    for byte in (*range(200), 9000, *range(-100, 0)):
        for bit in (0, 3, 7):
            flip_bit(path, byte, bit)
            try:
                assert all(np.array_equal(found, rows) for found in read_npz(path).values())
            except ValueError:
                refused += 1
            flip_bit(path, byte, bit)
    assert refused
    assert read_npz(path).keys() == {"rows"}
