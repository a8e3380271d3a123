"""Tilewright errors with the names and the status codes of ONNX Runtime's exceptions."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Status(Error):
    code: ClassVar[str]

    @classmethod
    def saying(cls, message: object) -> Self:
        """An error whose message starts as ONNX Runtime's do, because programs look for the status code there."""
        return cls(f"[ONNXRuntimeError] : {cls.code} : {message}")


class Fail(Status):
    code = "1 : FAIL"


class InvalidArgument(Status, InvalidArgumentError):
    code = "2 : INVALID_ARGUMENT"


class NoSuchFile(Status, InvalidArgumentError):
    code = "3 : NO_SUCHFILE"


class InvalidProtobuf(Status, InvalidArgumentError):
    code = "7 : INVALID_PROTOBUF"


class NotImplemented(Status, UnsupportedError):
    code = "9 : NOT_IMPLEMENTED"


class InvalidGraph(Status, InvalidArgumentError):
    code = "10 : INVALID_GRAPH"


# Only a session that has fallen back to the real ONNX Runtime raises the following.
class NoModel(Status):
    code = "4 : NO_MODEL"


class EngineError(Status):
    code = "5 : ENGINE_ERROR"


class RuntimeException(Status):
    code = "6 : RUNTIME_EXCEPTION"


class ModelLoaded(Status):
    code = "8 : MODEL_LOADED"


class EPFail(Status):
    code = "11 : EP_FAIL"


class NotFound(Status):
    code = "14 : NOT_FOUND"


class WrongType(InvalidArgumentError, TypeError):
    """Raised where ONNX Runtime raises a plain TypeError."""


class WrongValue(InvalidArgumentError, RuntimeError):
    """Raised where ONNX Runtime raises a plain RuntimeError."""


class NotOffered(UnsupportedError, AttributeError):
    """A part of ONNX Runtime that is missing here. As an AttributeError, it lets a program test with `hasattr`."""


def not_offered(owner: str, name: str) -> NotOffered:
    return NotOffered(f"{owner}.{name} is not offered by Tilewright, which stands in for ONNX Runtime here.")


def refuser(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module` that raises `NotOffered` for every name."""

    def refuse(name: str) -> Any:
        raise not_offered(module, name)

    return refuse


def translated(error: Error, otherwise: type[Status]) -> Status:
    return (NotImplemented if isinstance(error, UnsupportedError) else otherwise).saying(error)
