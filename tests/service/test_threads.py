"""Many callers and many models share one pool, which takes only the cores and the time that it may."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.service.harness import DEADLINE, image, lines_of, linux, network


def test_callers_of_cold_models_get_the_bits_of_serial_calls():
    sources, sizes = [network(seed).SerializeToString() for seed in range(2)], [7, 24, 25, 40]
    models, together = [tw.load(source, threads=3) for source in sources], threading.Barrier(8)

    def serve(caller):
        together.wait(DEADLINE)
        results = []
        for turn in range(40):
            model, size = (caller + turn // 4) % 2, sizes[(caller // 2 + turn) % 4]
            results.append((model, size, models[model](image(size))))
            if turn % 10 == caller:
                models[model].release()
        return results

    with ThreadPoolExecutor(8) as callers:
        results = [result for each in callers.map(serve, range(8)) for result in each]
    serial = [tw.load(source, threads=1) for source in sources]
    for model, size, result in results:
        np.testing.assert_array_equal(result, serial[model](image(size)))


@linux
def test_models_share_workers_that_are_not_pinned_and_sleep_when_idle(model_path):
    script = """
        import time

        def switches(thread):
            return [line for line in open(f"/proc/self/task/{thread}/status") if "ctxt" in line or "State" in line]

        others, allowed = set(os.listdir("/proc/self/task")), os.sched_getaffinity(0)
        models = [tw.load(sys.argv[1], threads=4) for _ in range(10)]
        for model in models:
            model(image(64))
        workers = set(os.listdir("/proc/self/task")) - others
        print(len(workers), all(os.sched_getaffinity(int(thread)) == allowed for thread in [0, *workers]))
        # A worker that spun or polled would never be seen asleep twice with no switch between.
        before, now = None, []
        while before != now or not all("sleeping" in lines[0] for lines in now):
            time.sleep(0.2)
            before, now = now, [switches(thread) for thread in workers]
    """
    assert lines_of(script, model_path) == ["3 True"]


@linux
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod", {"pod/cpu.max": "250000 100000"}),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
    ids=["v2", "v1"],
)
def test_the_default_count_follows_affinity_quota_and_environment(model_path, tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    script = """
        from pathlib import Path
        from tilewright.jit.host import linux
        from tilewright.runtime import cgroups

        linux.CPUS = Path(sys.argv[2], "undescribed")
        cgroups.ROOT, cgroups.MEMBERSHIP = Path(sys.argv[2]), Path(sys.argv[2], "membership")
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(tw.load(sys.argv[1]).threads)
        os.sched_getaffinity = lambda _: range(64)
        for setting in ({}, {"OMP_NUM_THREADS": "5"}, {"TILEWRIGHT_THREADS": "7"}):
            os.environ.update(setting)
            print(tw.load(sys.argv[1]).threads)
    """
    assert lines_of(script, model_path, tmp_path, OMP_NUM_THREADS=None, TILEWRIGHT_THREADS=None) == list("1357")


def test_far_more_threads_than_cores_give_the_same_bits(model_path):
    script = """
        one, many = (tw.load(sys.argv[1], threads=threads) for threads in (1, 64))
        print(all(np.array_equal(one(image(64)), many(image(64))) for _ in range(10)))
    """
    assert lines_of(script, model_path) == ["True"]
