"""Describes what programs can call: public names, their arguments, and the commands' flags."""

import enum
import importlib
import inspect

import typer

PACKAGES = (
    "tilewright",
    "tilewright.graph",
    "tilewright.sparse",
    "tilewright.onnxruntime",
    "tilewright.dask",
    "tilewright.torch",
)


def describe_package(name):
    """Each public name and member, with its parameters if it can be called."""
    package, found = importlib.import_module(name), {}
    for attribute in package.__all__:
        value = getattr(package, attribute)
        found[attribute] = _parameters(value)
        if inspect.isclass(value):
            for member in _members(value):
                found[f"{attribute}.{member}"] = _parameters(getattr(value, member, None))
    return found


def describe_commands():
    """For each command, its arguments in order and all the spellings of its flags."""
    from tilewright.cli import application

    found = {}
    for name, command in typer.main.get_command(application()).commands.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        found[name] = {
            "arguments": [each.name for each in command.params if each not in options],
            "flags": sorted(flag for each in options for flag in (*each.opts, *each.secondary_opts)),
            "required": sorted(each.name for each in command.params if each.required),
        }
    return found


def _members(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    own = [base for base in cls.__mro__ if base.__module__.startswith("tilewright")]
    names = {name for base in own for name in (*vars(base), *getattr(base, "__dataclass_fields__", ()))}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def _parameters(value):
    """Each parameter as its name, its kind and the text of its default; or None for a value that has none."""
    is_plain_class = inspect.isclass(value) and not issubclass(value, enum.Enum | Exception)
    if not (inspect.isroutine(value) or is_plain_class):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(value).parameters.values()
    ]
