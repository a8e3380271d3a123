"""From a kernel function to loaded code: trace it, then find it in the disk cache or compile it."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache

from tilewright.jit import cache, engine
from tilewright.jit.builder import Builder, Parameter
from tilewright.jit.target import Target
from tilewright.support import dump


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    code: engine.Code


def trace(target: Target, function: Callable[..., None], *options: Hashable) -> Builder:
    k = Builder(target)
    function(k, *options)
    return k


# Plans hold the kernels that they use, so eviction never frees code that can still run.
@lru_cache(maxsize=2048)
def compile_kernel(target: Target, function: Callable[..., None], *options: Hashable) -> Kernel:
    """The native form of `function(k, *options)`. Options shape the code; sizes belong in run-time arguments."""
    k = trace(target, function, *options)
    text = k.module()
    digest = hashlib.sha256(f"{engine.VERSION} {target.triple} {target.cpu}\n{text}".encode()).hexdigest()[:40]
    with engine.lock:
        try:
            object_code = cache.read(f"{digest}.kernel")
            if object_code is None:
                object_code = engine.object_code(text, target)
                cache.write(f"{digest}.kernel", object_code)
            dump.write(f"{function.__name__}-{digest[:8]}.s", lambda: f"# {options}\n{engine.assembly(text, target)}")
            return Kernel(function.__name__, tuple(k.parameters), engine.Code(object_code, target))
        finally:
            engine.unlock_llvm()
