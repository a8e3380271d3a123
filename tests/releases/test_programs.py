"""A program written against any release still works: no public name, argument or flag has gone or moved."""

import json

import pytest

from tests.releases.surface import PACKAGES, describe_commands, describe_package

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# Programs get these from the library, and cannot make the private objects that their constructors take.
_MADE_BY_THE_LIBRARY = ("Model", "Partition", "CompiledPartition")


def released(release, group):
    entries = map(json.loads, (release / "surface.jsonl").read_text().splitlines())
    found = {name: description for owner, name, description in entries if owner == group}
    assert found
    return found


def assert_takes_the_same_calls(name, before, now):
    for position, (parameter, kind, default) in enumerate(before):
        assert [parameter, kind, default] in now, f"{name} has lost or changed {parameter}"
        if kind in _POSITIONAL:
            assert now[position][0] == parameter, f"{name} has moved {parameter}"
    for parameter, kind, default in now:
        is_optional = default is not None or kind.startswith("VAR_")
        assert is_optional or [parameter, kind, default] in before, f"{name} now needs {parameter}"


@pytest.mark.parametrize("package", PACKAGES)
def test_public_names_keep_their_arguments(release, package):
    if package in ("tilewright.torch", "tilewright.dask"):
        pytest.importorskip(package.removeprefix("tilewright."))
    now = describe_package(package)
    for name, parameters in released(release, package).items():
        assert name in now, f"{package}.{name} has gone"
        if parameters is not None and name not in _MADE_BY_THE_LIBRARY:
            assert_takes_the_same_calls(name, parameters, now[name])


def test_commands_keep_their_arguments_and_flags(release):
    now = describe_commands()
    for name, command in released(release, "commands").items():
        assert now[name]["arguments"][: len(command["arguments"])] == command["arguments"], name
        assert set(now[name]["flags"]) >= set(command["flags"]), name
        assert set(now[name]["required"]) <= set(command["required"]), name
