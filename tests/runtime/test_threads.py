"""The thread count comes from the caller, or else the environment, or else the cores that may be used."""

import numpy as np
import pytest

from tests.service.harness import linux
from tilewright import InvalidArgumentError
from tilewright.runtime import threads
from tilewright.runtime.threads import cgroup_quotas, resolve_threads, usable_cores
from tilewright.runtime.walker.pool_words import MAX_THREADS


@pytest.mark.parametrize(
    ("argument", "ours", "openmp", "expected"),
    [
        (np.int64(3), "5", "7", 3),
        (None, " 5 ", "7", 5),
        (None, "", "7,2", 7),
        (None, "", "0", 11),
        (None, "", "many", 11),
        (None, "", "", 11),
        (10**6, "", "", MAX_THREADS),
        (None, "1000000", "", MAX_THREADS),
    ],
)
def test_the_first_source_that_gives_a_count_wins(monkeypatch, argument, ours, openmp, expected):
    monkeypatch.setattr(threads, "usable_cores", lambda: 11)
    monkeypatch.setenv("TILEWRIGHT_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert resolve_threads(argument) == expected


@pytest.mark.parametrize("count", [0, -1, 1.5, "two", True])
def test_a_bad_count_is_refused_by_name(monkeypatch, count):
    with pytest.raises(InvalidArgumentError, match=f"threads is {count!r}"):
        resolve_threads(count)
    monkeypatch.setenv("TILEWRIGHT_THREADS", str(count))
    with pytest.raises(InvalidArgumentError, match=f"TILEWRIGHT_THREADS is '{count}'"):
        resolve_threads(None)


@linux
@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "800000 100000"}, [2, 8]),
        ("3:cpu,cpuacct:/a\n2:memory:/a", {"cpu/a/cpu.cfs_quota_us": "50", "cpu/a/cpu.cfs_period_us": "100"}, [1]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("0::/gone", {}, []),
    ],
    ids=["v2", "v1", "v1 without a limit", "no files"],
)
def test_control_group_quotas_round_up_to_whole_cores(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quotas(tmp_path, tmp_path / "membership") == expected


def test_a_quota_limits_the_usable_cores(monkeypatch):
    monkeypatch.setattr(threads, "_own_quotas", lambda: [64, 1])
    assert usable_cores() == 1
