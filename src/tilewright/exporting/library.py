"""Lays out a model's library: the host, the walker and the pool, and then each target's kernels and records."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.ranges import Range, RangedInput
from tilewright.exporting.code import SECTION_ADDRESS, Section
from tilewright.exporting.host import opening, running, workers
from tilewright.exporting.host.features import X86_FUNCTIONS, feature_bits
from tilewright.exporting.records import Records
from tilewright.exporting.weights import Weights
from tilewright.exporting.words import TENSOR_RANK, ArgumentWord, LibraryWord
from tilewright.jit import Builder, Target, codegen, compile_kernel
from tilewright.jit.host import x86
from tilewright.jit.linker import link
from tilewright.jit.target import baseline_beside
from tilewright.loading.compiled_part import TargetTemplates
from tilewright.loading.shapes import Trial
from tilewright.runtime.pool import PoolImages
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.walker.pool_words import MAX_THREADS
from tilewright.runtime.walker.types import TYPE_WORDS

_BODY = "tw_body"


class _CFunction(NamedTuple):
    """The kernel that does the work, and LLVM's types of the result and the parameters."""

    kernel: Callable[[Builder], None]
    result: str
    parameters: tuple[str, ...]

    def module(self) -> str:
        """A function that has this C signature, and hands its `ArgumentWord`s to the kernel."""
        parameters = ", ".join(f"{kind} %argument{number}" for number, kind in enumerate(self.parameters))
        lines = [
            f"declare hidden i64 @{SECTION_ADDRESS}()",
            f"declare hidden void @{_BODY}(ptr)",
            f"define {self.result} @kernel({parameters}) nounwind {{",
            f"%words = alloca [{ArgumentWord.WORDS} x i64]",
            f"%library = call i64 @{SECTION_ADDRESS}()",
            "store i64 %library, ptr %words",
        ]
        for number, kind in enumerate(self.parameters):
            lines += [
                f"%word{number} = {'ptrtoint' if kind == 'ptr' else 'sext'} {kind} %argument{number} to i64",
                f"%place{number} = getelementptr i64, ptr %words, i64 {ArgumentWord.FIRST_ARGUMENT + number}",
                f"store i64 %word{number}, ptr %place{number}",
            ]
        lines.append(f"call void @{_BODY}(ptr %words)")
        if self.result == "void":
            return "\n".join([*lines, "ret void", "}"])
        return "\n".join([*lines, f"%result = load {self.result}, ptr %words", f"ret {self.result} %result", "}"])


_C_FUNCTIONS = {
    "open": _CFunction(opening.open_model, "i32", ("ptr", "i32", "ptr")),
    "run": _CFunction(running.run_model, "i32", ("ptr", "ptr", "ptr")),
    "free": _CFunction(running.free_outputs, "void", ("ptr",)),
    "close": _CFunction(opening.close_model, "void", ("ptr",)),
    "error": _CFunction(opening.describe_status, "ptr", ("i32",)),
}
_POOL_SERVICES = {
    LibraryWord.YIELD: workers.yield_core,
    LibraryWord.CLOCK: workers.stopped_clock,
    LibraryWord.ACQUIRE: workers.acquire_lock,
    LibraryWord.RELEASE: workers.release_lock,
}


class Library:
    """`compiled` has the best target first. `messages` has a text for each status, and last one for any other."""

    def __init__(
        self, schedule: Schedule, compiled: Sequence[TargetTemplates], trials: Sequence[Trial], messages: Sequence[str]
    ) -> None:
        self.section = Section(compiled[0].target.instructions.is_x86)
        self.weights = Weights()
        self.functions: dict[str, int] = {}
        """The offset of each C function, by its name without the prefix."""
        self._head = np.zeros(LibraryWord.WORDS, np.int64)
        self.section.add_data(self._head.tobytes())
        # The host must run on any CPU, to be able to refuse an old one.
        self._add_host(baseline_beside(compiled[0].target))
        variants = [row for templates in compiled for row in self._add_variants(schedule, templates)]
        texts = [self.section.add_data(f"{message}\0".encode()) for message in messages]
        for word, value in {
            LibraryWord.INPUTS: schedule.inputs,
            LibraryWord.OUTPUTS: len(schedule.results),
            LibraryWord.SIGNATURE_COUNT: len(trials),
            LibraryWord.VARIANT_COUNT: len(variants),
            LibraryWord.WEIGHTS_BYTES: len(self.weights.content),
            LibraryWord.CHECKSUM: self.weights.checksum(),
            LibraryWord.SIGNATURES: self._add_words([_input_words(x) for trial in trials for x in trial]),
            LibraryWord.VARIANTS: self._add_words(variants),
            LibraryWord.MESSAGES: self._add_words(texts),
        }.items():
            self._head[word] = value
        self.section.content[: self._head.nbytes] = self._head.tobytes()

    def _add_words(self, rows: Sequence[object]) -> int:
        return self.section.add_data(np.array(rows, np.int64).tobytes())

    def _add_host(self, baseline: Target) -> None:
        add_image = self.section.add_image
        instructions = baseline.instructions
        own_functions = {}
        if instructions.is_x86:
            is_windows = "windows" in instructions.triple
            own_functions = {name: add_image(x86.image_of(code, is_windows)) for name, code in X86_FUNCTIONS.items()}
        for name, function in _C_FUNCTIONS.items():
            body = add_image(compile_kernel(baseline, function.kernel).image, own_functions)
            entry = link([codegen.object_code(function.module(), instructions)])
            self.functions[name] = add_image(entry, {_BODY: body})
        for word, kernel in _POOL_SERVICES.items():
            self._head[word] = add_image(compile_kernel(baseline, kernel).image)
        for name, image in PoolImages.of(baseline)._asdict().items():
            self._head[LibraryWord[name.upper()]] = add_image(image)

    def _add_variants(self, schedule: Schedule, templates: TargetTemplates) -> list[tuple[int, ...]]:
        """A target's `VariantWord` rows. They share one stream, of which each needs more than the one before."""
        records = Records(schedule, templates, self.section, self.weights)
        counts = sorted({form.threads for entry in templates.entries for form in entry.forms}) or [1]
        ends = []
        for threads in counts:
            records.add_root(threads)
            ends.append((records.word_count, records.packed_bytes))
        stream = self.section.add_data(records.stream())
        features = feature_bits(templates.target.instructions.features)
        return [(features, most, stream, *end) for most, end in zip([*counts[:-1], MAX_THREADS], ends)]


def _input_words(x: RangedInput) -> list[int]:
    sizes = [size if isinstance(size, Range) else Range(size, size) for size in x.shape]
    sizes += [Range(0, 0)] * (TENSOR_RANK - len(sizes))
    return [TYPE_WORDS[x.dtype], len(x.shape), *(size.low for size in sizes), *(size.high for size in sizes)]
