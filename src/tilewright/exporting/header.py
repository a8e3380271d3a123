"""The words of an exported library: its header, and the message of each status."""

import re
from collections.abc import Sequence
from string import Template
from typing import NamedTuple

import numpy as np

from tilewright.compiler.ranges import Range
from tilewright.exporting.words import TENSOR_RANK, Result
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.loading.shapes import Trial
from tilewright.runtime.walker.types import TYPE_WORDS
from tilewright.runtime.walker.words import ITEM_BYTES_SHIFT

ELEMENT_TYPES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "bool", "float64", "uint32", "uint64"),
)
"""The types that an input or an output may have."""

_MESSAGES = {
    Result.OK: "There is no error.",
    Result.BAD_ARGUMENT: "A pointer is null or misaligned, or the number of threads is negative.",
    Result.OUT_OF_MEMORY: "The system refused memory.",
    Result.NO_THREAD: "The system refused to start a thread. Ask for fewer.",
    Result.UNSUPPORTED_CPU: "This CPU has none of the instruction sets that the model was exported for.",
    Result.MISSING_WEIGHTS: "The weights file cannot be opened.",
    Result.FOREIGN_WEIGHTS: "The file is not the weights file that was exported with this library.",
    Result.DAMAGED_WEIGHTS: "The weights file is damaged or cannot be read. Copy it again.",
    Result.WRONG_TYPE: "An input has the wrong type.",
    Result.WRONG_RANK: "An input has the wrong rank.",
    Result.WRONG_SIZE: "An input has a size outside the exported ranges.",
    Result.NO_PLAN: "The model refuses these sizes, or the data led to sizes that it was not exported for.",
    Result.BAD_INDEX: "An index is out of range.",
    Result.BAD_VALUE: "A branch, a loop or an output has a tensor of a type or a shape that it does not allow.",
}

HEADER_START = "/* A model that Tilewright exported"
_HEADER = Template("""\
$start for $system, with code for $targets.
 *
$ports
 *
 * A size such as 32:640 is a range, with both ends included. Equal ranges with the same name must take the same size.
 * An output's other sizes follow from the run.
 */
#ifndef ${name}_TILEWRIGHT_H
#define ${name}_TILEWRIGHT_H

#include <stdint.h>

#ifndef TW_TYPES_DEFINED
#define TW_TYPES_DEFINED

/* The types of elements, by ONNX's numbers. A bool is one byte. */
enum {
$types
};

/* The statuses. */
enum {
$statuses
};

/* The elements are in row-major order, with no gaps. */
typedef struct {
    void *data;
    int32_t type;
    int32_t rank;
    int64_t shape[$rank];
} tw_tensor;

#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { ${name}_INPUT_COUNT = $input_count, ${name}_OUTPUT_COUNT = $output_count };

typedef struct ${name}_model ${name}_model;

/* Reads $name.weights from this path, which is UTF-8, and starts the threads. 0 threads means one for each core.
 * After a failure, *model is null. */
int ${name}_open(const char *weights_path, int threads, ${name}_model **model);

/* Runs the model, and allocates the outputs. Any number of threads may call it at once.
 * The two arrays must not overlap. After a failure, every output's data is null. */
int ${name}_run(${name}_model *model, const tw_tensor *inputs, tw_tensor *outputs);

/* Frees the data of all the outputs of one run, before or after their model is closed. */
void ${name}_free(tw_tensor *outputs);

/* Ends the threads and frees the model, which may be null. No run may be in progress. */
void ${name}_close(${name}_model *model);

/* A sentence on a status. It is never null, and is never freed. */
const char *${name}_error(int status);

#ifdef __cplusplus
}
#endif

#endif
""")


class Interface(NamedTuple):
    """What a user must know of a library. Each of the `trials` is one set of inputs that it accepts."""

    name: str
    system: str
    targets: Sequence[str]
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    trials: Sequence[Trial]
    caveats: Sequence[str]

    def header(self) -> str:
        ports = []
        for number, signature in enumerate(self._signatures()):
            ports += ["Or these inputs:" if number else "Inputs:", *_numbered(signature)]
        outputs = [_described(info.name, info.dtype, info.shape) for info in self.outputs]
        ports += ["Outputs:", *_numbered(outputs)]
        ports += [f"Caution: {_escaped(caveat)}" for caveat in self.caveats]
        numbers = {name: TYPE_WORDS[np.dtype(name)] % (1 << ITEM_BYTES_SHIFT) for name in ELEMENT_TYPES}
        return _HEADER.substitute(
            start=HEADER_START,
            name=self.name,
            system=self.system,
            targets=", ".join(self.targets),
            ports="\n".join(f" * {line}" for line in ports),
            types=",\n".join(f"    TW_TYPE_{name.upper()} = {number}" for name, number in numbers.items()),
            statuses=",\n".join(f"    /* {_MESSAGES[each]} */\n    TW_{each.name} = {each.value}" for each in Result),
            rank=TENSOR_RANK,
            input_count=len(self.inputs),
            output_count=len(self.outputs),
        )

    def messages(self) -> list[str]:
        """The text of each status, and last one for any other number."""
        takes = f" The model takes {'; or '.join(map(', '.join, self._signatures()))}."
        details = dict.fromkeys((Result.WRONG_TYPE, Result.WRONG_RANK, Result.WRONG_SIZE), takes)
        details[Result.UNSUPPORTED_CPU] = f" They are {', '.join(self.targets)}."
        return [*(_MESSAGES[each] + details.get(each, "") for each in Result), "The status is unknown."]

    def _signatures(self) -> list[tuple[str, ...]]:
        """The inputs of each trial. Trials that differ only in their values are listed once."""
        described = (
            tuple(_described(info.name, x.dtype, x.shape) for info, x in zip(self.inputs, trial))
            for trial in self.trials
        )
        return list(dict.fromkeys(described))


def _numbered(lines: Sequence[str]) -> list[str]:
    return [f"  {number}: {line}" for number, line in enumerate(lines)]


def _described(name: str, dtype: np.dtype | None, shape: Sequence[object] | None) -> str:
    listed = "..." if shape is None else ", ".join(map(_described_size, shape))
    return f"{_quoted(name)} {'' if dtype is None else dtype}[{listed}]"


def _described_size(size: object) -> str:
    if isinstance(size, Range) and size.name:
        return f"{_quoted(size.name)}={size}"
    return _quoted(size) if isinstance(size, str) else "?" if size is None else str(size)


def _quoted(name: str) -> str:
    return f'"{_escaped(name)}"'


def _escaped(text: str) -> str:
    """Text from the model, with an escape for whatever could end a comment or a line, or start a trigraph."""
    return re.sub(r'[^ -~]|[*?\\"]', lambda found: "".join(f"\\x{byte:02x}" for byte in found[0].encode()), text)
