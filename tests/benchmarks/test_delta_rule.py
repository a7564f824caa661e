import json

import pytest

from benchmarks import delta_rule


def test_each_state_counts_as_read_once_and_written_once(monkeypatch, capsys):
    def one_second(function, repeats):
        first, second = function()[0], function()[0]
        assert (first != second).any()
        return 1

    monkeypatch.setattr(delta_rule, "seconds", one_second)
    monkeypatch.setattr(delta_rule, "copy_bandwidth", lambda: 1e12)
    monkeypatch.setitem(delta_rule.SHAPES, "qwen3.5-27b", {"linear_num_key_heads": 1, "linear_num_value_heads": 2})
    delta_rule.main(["--decode", "1", "--prefill"])
    row = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert row["tb_per_second"] * 1e12 == pytest.approx(2 * (2 * 128 * 128 * 4))
