import json

import pytest

from benchmarks import experts


def test_only_the_chosen_experts_count_as_read(monkeypatch, capsys):
    def one_second_a_round(function, *args, repeats):
        assert abs(function(*args) - args[0]).max() > 0
        return experts.ROUNDS

    monkeypatch.setattr(experts, "seconds", one_second_a_round)
    monkeypatch.setattr(experts, "copy_bandwidth", lambda: 1e12)
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "hidden_size": 256, "moe_intermediate_size": 128}
    monkeypatch.setitem(experts.SHAPES, "qwen3-30b-a3b", sizes)
    experts.main(["--shape", "qwen3-30b-a3b", "--tokens", "1"])
    row = json.loads(capsys.readouterr().out)
    assert row["experts_used"] == 2
    assert row["tb_per_second"] * 1e12 == pytest.approx(2 * (3 * 256 * 128 * 2))
