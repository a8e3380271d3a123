"""The word by which a register tells the type of its elements."""

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.runtime.walker.words import ITEM_BYTES_SHIFT

# In the order of ONNX's numbers, from 1. "object" is a boxed sequence, under the number of a string.
_NAMES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16", "float64"),
    *("uint32", "uint64", "complex64", "complex128", "bfloat16"),
)


class _TypeWords(dict[np.dtype, int]):
    def __missing__(self, dtype: np.dtype) -> int:
        # Only a plan's port can have another type. Its word is never read back, and tells only the size.
        number = _NAMES.index(dtype.name) + 1 if dtype.name in _NAMES else 0
        self[dtype] = number + (dtype.itemsize << ITEM_BYTES_SHIFT)
        return self[dtype]


class _Types(dict[int, np.dtype]):
    def __missing__(self, word: int) -> np.dtype:
        number = word % (1 << ITEM_BYTES_SHIFT)
        assert number, "a register holds a type that has no number"
        self[word] = named_dtype(_NAMES[number - 1])
        return self[word]


TYPE_WORDS = _TypeWords()
TYPES = _Types()
