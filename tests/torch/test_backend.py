"""Finding the backend, its options, its threads, and the graphs that it leaves to PyTorch."""

import copy
import ctypes.util
import os
import subprocess
import sys

import pytest

from tests.torch.checks import assert_same, compiled, our_convolutions, small_network, steps, torch
from tilewright import InvalidArgumentError
from tilewright.compiler.executable import Executable
from tilewright.compiler.template_builder import TemplateBuilder

backend = pytest.importorskip("tilewright.torch")

NEWCOMER = """
import torch
torch.set_num_threads(2)
with torch.no_grad():
    torch.compile(torch.nn.Conv2d(8, 8, 1), backend="tilewright")(torch.ones(1, 8, 64, 64))
from tilewright.runtime.pool import thread_pool
print(thread_pool(1).workers)
"""

FORKING = """
import os, signal, torch
torch.set_num_threads(2)
torch.set_grad_enabled(False)
fast, x = torch.compile(torch.nn.Conv2d(8, 8, 1), backend="tilewright"), torch.randn(1, 8, 64, 64)
expected = fast(x).numpy()
if os.fork() == 0:
    signal.alarm(20)
    os._exit(0 if (fast(x).numpy() == expected).all() else 1)
print(os.wait()[1])
"""


def python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def test_tilewright_alone_does_not_import_torch():
    assert python("import sys, tilewright; print('torch' in sys.modules)") == "False"


def test_the_name_needs_no_import_and_no_second_pool_starts():
    shares_threads = sys.platform == "linux" and torch.backends.openmp.is_available()
    assert python(NEWCOMER) == "0" or not shares_threads


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    assert python(FORKING) == "0"


@pytest.mark.parametrize("lack", ["no OpenMP", "no symbols"])
def test_our_own_pool_serves_where_torchs_cannot(lack, monkeypatch):
    from tilewright.runtime.pool import thread_pool
    from tilewright.runtime.walker.words import StateWord
    from tilewright.torch import team

    monkeypatch.setattr(team, "_team", team._team.__wrapped__)
    if lack == "no OpenMP":
        monkeypatch.setattr(torch.backends.openmp, "is_available", lambda: False)
    else:
        monkeypatch.setattr(torch._C, "__file__", ctypes.util.find_library("m") or "no such library")
    pool = thread_pool(1)
    walk = pool.walk
    teams = []
    monkeypatch.setattr(pool, "walk", lambda state: teams.append(state[StateWord.START_TEAM]) or walk(state))
    torch.set_num_threads(2)
    model, x = small_network(), torch.randn(1, 8, 64, 64)
    assert_same(compiled(model)(x), model(x))
    assert teams and not any(teams) and pool.workers >= 1


@pytest.fixture
def runs(monkeypatch):
    """The settings, inputs and outputs of each run of a partition."""
    seen, run = [], Executable.run

    def spy(self, inputs, into=None, log=None):
        seen.append((self.settings, inputs, into.arrays))
        return run(self, inputs, into, log)

    monkeypatch.setattr(Executable, "run", spy)
    return seen


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tensors_cross_with_no_copy(runs, layout):
    x = torch.randn(1, 8, 12, 12).to(memory_format=layout)
    y = compiled(small_network())(x)
    ((_, inputs, outputs),) = runs
    assert [array.ctypes.data for array in (*inputs, *outputs)] == [x.data_ptr(), y.data_ptr()]


def test_threads_follow_torch_and_change_no_bit(runs):
    fast, x, results = compiled(small_network()), torch.randn(1, 8, 64, 64), []
    for threads in (1, 3, 2):
        torch.set_num_threads(threads)
        results.append(fast(x))
    assert [settings.threads for settings, *_ in runs] == [1, 3, 2]
    assert_same(results[1:], results[:-1], 0)


def test_nan_stays_in_its_windows():
    model, x = torch.nn.Conv2d(64, 64, 3), torch.randn(1, 64, 56, 56)
    x[0, 0, 20, 20] = torch.nan
    assert_same(compiled(model)(x), model(x))


def test_options_reach_the_selector(runs):
    model, x = torch.nn.Conv2d(64, 64, 3), torch.randn(1, 64, 56, 56)
    for exact in (False, True):
        algorithms = [step.algorithm for step in steps(compiled(model, options={"exact": exact}), x)]
        assert any(name.startswith(("winograd", "fft")) for name in algorithms) != exact
    model, x = torch.nn.Conv2d(8, 8, 1), torch.randn(1, 8, 12, 12)
    assert_same(compiled(model, options={"tune": True})(x), model(x))
    assert runs[-1][0].tune
    assert_same(compiled(model, options={"precision": "fast"})(x), model(x), 2e-3)
    assert runs[-1][0].precision == "fast"


def test_exact_reaches_the_rewrites_so_that_no_zero_weight_is_skipped():
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 32, 1), torch.nn.Conv2d(32, 8, 1))
    model[1].weight[:, :16] = 0
    model[0].bias[0] = torch.inf
    assert compiled(model, options={"exact": True})(torch.randn(1, 8, 5, 5)).isnan().all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"fast": True}}, "no option 'fast'"),
        ({"options": {"exact": "no"}}, "'exact' is 'no'"),
        ({"options": {"precision": "half"}}, "'precision' is 'half'"),
        ({"options": {"precision": "fast", "exact": True}}, "cannot go with exact"),
        ({"mode": "fastest"}, "must be one of default"),
    ],
)
def test_a_bad_option_is_named(keywords, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(small_network(), **keywords)(torch.randn(1, 8, 12, 12))


def test_gradients_cross_a_graph_break():
    def loss(model, x):
        y = model(x)
        torch._dynamo.graph_break()
        return model(y).square().mean()

    model, x = small_network(), torch.randn(1, 8, 12, 12)
    twin = copy.deepcopy(model)
    with torch.enable_grad():
        for _ in range(2):
            compiled(loss)(model, x).backward()
            loss(twin, x).backward()
    assert_same([x.grad for x in model.parameters()], [x.grad for x in twin.parameters()])


def test_forward_mode_keeps_its_tangents():
    layers, x, forward = small_network(), torch.randn(1, 8, 12, 12), torch.autograd.forward_ad

    def model(x):
        return torch.nn.functional.interpolate(layers(x), scale_factor=2)

    fast = compiled(model)
    assert_same(fast(x), model(x))
    with forward.dual_level(), pytest.warns(UserWarning, match="forward-mode"):
        dual = forward.make_dual(x, torch.randn_like(x))
        assert_same(forward.unpack_dual(fast(dual)), forward.unpack_dual(model(dual)), 0)


def test_a_graph_that_torch_cannot_trace_stays_in_pytorch():
    class MaxNorm(torch.nn.Conv2d):
        def forward(self, x):
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25) * 0.9
            return super().forward(x)

    model, x = MaxNorm(8, 8, 1), torch.randn(1, 8, 12, 12)
    fast = compiled(copy.deepcopy(model))
    with pytest.warns(UserWarning, match="cannot trace"):
        for _ in range(2):
            assert_same(fast(x), model(x))


def test_a_fault_of_our_own_is_not_hidden(monkeypatch):
    monkeypatch.setattr("tilewright.torch.compiler.StitchedGraph", lambda *_: 1 / 0)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="ZeroDivisionError"):
        compiled(small_network())(torch.randn(1, 8, 12, 12))


def test_frozen_weights_need_no_no_grad(runs):
    model, x = small_network().requires_grad_(False), torch.randn(1, 8, 12, 12)
    with torch.enable_grad():
        assert_same(compiled(model)(x), model(x))
    assert len(runs) == 1


def test_another_device_stays_in_pytorch():
    with pytest.warns(UserWarning, match="'meta', and not on the CPU"):
        y = compiled(small_network().to("meta"))(torch.empty(1, 8, 12, 12, device="meta"))
    assert (y.device.type, y.shape) == ("meta", (1, 8, 12, 12))


def test_explain_prints_what_ran_where(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    layers, x = small_network(), torch.randn(1, 8, 12, 12)
    text = str(backend.explain(lambda x: layers(x).sort().values, x))
    assert "Conv+BatchNormalization+Relu" in text and "aten.sort" in text and "lacks this op" in text
    assert our_convolutions(layers, x) == 2
    with pytest.raises(InvalidArgumentError, match="another backend"):
        backend.explain(torch.compile(layers, backend="eager"), x)


def test_explain_takes_more_models_than_dynamo_keeps_graphs():
    with torch._dynamo.config.patch(recompile_limit=2):
        for depth in range(1, 5):
            model = torch.nn.Sequential(*[torch.nn.Tanh()] * depth)
            assert sum(step.ops.count("Tanh") for step in steps(model, torch.randn(4))) == depth


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_with_dynamic_sizes_a_class_is_lowered_once(layout, monkeypatch):
    class Tokens(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(8, 16, 3, 2)

        def forward(self, x):
            y = self.conv(x).relu()
            return y, y.flatten(2).mean(2)

    model, sizes = Tokens().eval(), [(70, 75), (64, 100), (99, 128)]
    ours, lowered, build = torch.compile(model, backend="tilewright", dynamic=True), [], TemplateBuilder.build
    monkeypatch.setattr(TemplateBuilder, "build", lambda *given: lowered.append(given) or build(*given))
    with torch.no_grad():
        for size in sizes:
            x = torch.randn(1, 8, *size).contiguous(memory_format=layout)
            torch.testing.assert_close(ours(x), model(x), rtol=0, atol=1e-4)
    assert len(lowered) == 1
