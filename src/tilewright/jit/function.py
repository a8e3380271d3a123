"""The text of one LLVM function. Each is compiled as a module of its own: a kernel, or one of its subroutines."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.jit.signature import Status
from tilewright.support.hashing import sha256

KERNEL_PARAMETERS = {"%arguments": "ptr", "%context": "ptr", "%task": "i64", "%scratch": "ptr"}
# These instructions read memory or have effects. Any other gives the same value whenever its operands are the same.
_IMPURE = ("load", "call", "atomicrmw", "cmpxchg")


@dataclass
class Function:
    """What a `Builder` has recorded of one function."""

    prefix: str = "%v"
    """What the names of its values start with. No two functions of a kernel share one."""
    outer_prefixes: tuple[str, ...] = ()
    """The prefixes of the functions that it was traced inside."""
    count: int = 0
    lines: list[str] = field(default_factory=list)
    slots: list[str] = field(default_factory=list)
    """The instructions that allocate its stack."""
    declarations: dict[str, str] = field(default_factory=dict)
    metadata: list[str] = field(default_factory=list)
    known: dict[str, str] = field(default_factory=dict)
    """The names of the pure instructions that have run on every path to the next line, in their order."""

    def add(self, instruction: str) -> str:
        """The name of an instruction's value. A pure one is not repeated, which leaves LLVM less to read and fold."""
        if name := self.known.get(instruction):
            return name
        name = self.new_name()
        self.lines.append(f"{name} = {instruction}")
        if not instruction.startswith(_IMPURE):
            self.known[instruction] = name
        return name

    @contextmanager
    def block(self) -> Iterator[None]:
        """The instructions inside may be jumped over, so later code cannot reuse them."""
        count = len(self.known)
        yield
        while len(self.known) > count:
            self.known.popitem()

    def new_name(self) -> str:
        self.count += 1
        return f"{self.prefix}{self.count}"

    def new_label(self) -> str:
        self.count += 1
        return f"block{self.count}"

    def as_kernel(self, attributes: str) -> str:
        head = f"define void @kernel({listed(KERNEL_PARAMETERS)}) {attributes}"
        return self._module(head, [*self.lines, "ret void"], "ret void")

    def outer_names(self) -> list[str]:
        """The callers' values and slots that this subroutine uses, in the order of their first use."""
        return list(dict.fromkeys(self._outer_name().findall("\n".join(self.lines))))

    def as_subroutine(
        self, parameters: Mapping[str, str], variables: Mapping[str, str], attributes: str
    ) -> tuple[str, str]:
        """The subroutine's name and its module, which are the same wherever the same code was traced.

        The native function returns whether it has failed.

        Both maps give types by name. `variables` are those of the parameters that point to a variable of the caller.
        The subroutine works on copies of them, which LLVM can keep in registers.
        """
        entry = []
        leaving = []
        for slot, kind in variables.items():
            entry += [f"{slot} = alloca {kind}", *_copy(kind, f"{slot}.outer", slot)]
            leaving += _copy(kind, slot, f"{slot}.outer")
        renamed = {f"{name}.outer" if name in variables else name: kind for name, kind in parameters.items()}
        head = f"define hidden i1 @subroutine({listed(renamed)}) {attributes}"
        text = self._module(head, [*entry, *self.lines, *leaving, "ret i1 0"], "ret i1 1")
        # Names must not tell where in which kernel it was traced.
        places = {name: f"%parameter{place}" for place, name in enumerate(parameters)}
        text = self._outer_name().sub(lambda found: places[found[0]], text).replace(self.prefix, "%own")
        name = f"subroutine_{sha256(text.encode()).hexdigest()[:32]}"
        return name, text.replace("@subroutine(", f"@{name}(", 1)

    def _outer_name(self) -> re.Pattern[str]:
        prefixes = "|".join(map(re.escape, self.outer_prefixes))
        return re.compile(rf"(?:(?:{prefixes})\d+|%arguments|%task|%scratch)\b")

    def _module(self, head: str, body: Sequence[str], on_failure: str) -> str:
        failures = [
            f"{status.name}:\natomicrmw max ptr %context, i64 {status.value} seq_cst\n{on_failure}" for status in Status
        ]
        parts = [f"{head} {{", *self.slots, *body, *failures, "}", *self.declarations.values(), *self.metadata]
        return "\n".join(parts)


def listed(parameters: Mapping[str, str]) -> str:
    return ", ".join(f"{kind} {name}" for name, kind in parameters.items())


def _copy(kind: str, source: str, destination: str) -> list[str]:
    return [f"{source}.copy = load {kind}, ptr {source}", f"store {kind} {source}.copy, ptr {destination}"]
