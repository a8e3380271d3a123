"""How hard LLVM works on a function. A helper process imports this module, so it must not import NumPy."""

from enum import Enum


class Effort(Enum):
    """No effort changes a result's bits. Each value is the attribute that marks a function in its module's text."""

    FULL = ""
    LIGHT = '"tilewright-light-effort"'
    """No loop passes, which saves a third of the time. It suits code whose loops have little to hoist."""
    LEAST = '"tilewright-least-effort"'
    """Also the quick code generator, which saves two thirds. It is for code that only calls its subroutines."""

    @classmethod
    def of(cls, text: str) -> "Effort":
        """The effort that a module asks for."""
        return next((effort for effort in (cls.LIGHT, cls.LEAST) if effort.value in text), cls.FULL)
