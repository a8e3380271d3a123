"""The benchmark prints its tables, and refuses a peer's result that differs from ours."""

import pytest

from benchmarks import transpose as benchmark


def test_it_prints_a_row_for_each_case(capsys):
    benchmark.main(None, [0.002], None, "scipy,torch", 2, 0)
    names = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "| 0.002 |" in line]
    assert names == ["uniform", "power-law", "banded", "0,2,1", "1,0,2", "1,2,0", "2,0,1", "2,1,0"]


def test_an_unsorted_result_does_not_count(monkeypatch):
    monkeypatch.setattr(benchmark, "peer", lambda _, x, perm: benchmark.Peer(lambda: x.to_scipy().transpose(perm)))
    with pytest.raises(SystemExit, match="scipy differs"):
        benchmark.measure("case", benchmark.cube(100), (2, 1, 0), ["scipy"], 1, 0)
