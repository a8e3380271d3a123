"""Which targets a CPU runs, and how TILEWRIGHT_ISA caps them."""

from dataclasses import replace

import pytest

from tilewright import InvalidArgumentError
from tilewright.jit import current_target, host, instruction_sets, products
from tilewright.jit.target import AVX512, BASELINE, TARGETS, host_targets


def test_the_isa_variable_is_a_cap(monkeypatch):
    for cap, expected in [("", host_targets()[0]), ("AVX512-VNNI", host_targets()[0]), ("baseline", BASELINE)]:
        monkeypatch.setenv("TILEWRIGHT_ISA", cap)
        assert current_target().name == expected.name


def test_a_cpu_runs_the_targets_whose_features_it_has(monkeypatch):
    cascade_lake = AVX512.instructions.features | {"avx512vnni", "sse4.2"}
    monkeypatch.setattr(host, "features", lambda: cascade_lake)
    runnable = [target.name for target in TARGETS if instruction_sets.on_host(target.instructions)]
    assert runnable == ["avx512-vnni", "avx512", "avx2", "baseline"]


@pytest.mark.parametrize("feature", ["amx-int8", "avxvnni"])
def test_another_feature_is_not_taken_for_vnni(feature):
    target = replace(AVX512, instructions=AVX512.instructions.extended("other", feature))
    assert products.may_saturate(target) and not products.has_dot_products(target)


def test_an_unknown_isa_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ISA", "mmx")
    with pytest.raises(InvalidArgumentError, match="'mmx'.*avx2"):
        current_target()
