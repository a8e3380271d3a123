"""Reads and transposes mutations of sparse files. The first byte of an input picks the suffix."""

import bz2
import gzip
import io
import re
import zipfile

import numpy as np

from fuzz.values import FLOATS, INTEGERS
from tilewright import sparse

SUFFIXES = [".mtx", ".tns", ".npz"]
WORDS = [*INTEGERS, *FLOATS, "1d0", "1e999999999", "array", "pattern", "complex", "hermitian", "skew-symmetric"]
WORDS += ["bool", "uint8", "bfloat16", "float128", "integer", "\n", "", "1 " * 40]
TYPES = ["i1", "u8", "i8", ">i4", "f2", "c8", "?", "S3", "U1", "m8[s]", "V4", "i4,i4"]
TEXTS = [
    b"\0%%MatrixMarket matrix coordinate real general\n% tilewright: dtype=float32\n3 4 2\n1 2 0.5\n3 4 -1\n",
    b"\0%%MatrixMarket matrix coordinate integer symmetric\n3 3 2\n2 1 5\n3 3 7\n",
    b"\0%%MatrixMarket matrix array real symmetric\n2 2\n1\n0\n3\n",
    b"\1# tilewright: dtype=int32 shape=2x3x4 entries=2\n1 2 3 4\n2 3 4 5\n",
    b"\x011 2 0.5\n2 1 1.5\n",
]
COMPRESSED = {"indptr": [0, 1, 2], "indices": [1, 0]}
ARCHIVES = [
    {"format": b"coo", "shape": [2, 2], "row": [0, 1], "col": [1, 0], "data": [1.0, 2.0]},
    {"format": b"coo", "shape": [2, 2, 3], "coords": [[0, 1], [1, 0], [2, 2]], "data": [1.0, 2.0]},
    {"format": b"csr", "shape": [2, 2], **COMPRESSED, "data": [1.0, 2.0]},
    {"format": b"csc", "shape": [2, 2], **COMPRESSED, "data": [1.0, 2.0]},
    {"format": b"bsr", "shape": [4, 4], **COMPRESSED, "data": np.ones((2, 2, 2))},
    {"format": b"dia", "shape": [2, 2], "offsets": [0, 1], "data": np.ones((2, 2))},
]


def seeds(folder):
    compressed = [b"\0" + gzip.compress(TEXTS[0][1:], mtime=0), b"\0" + bz2.compress(TEXTS[0][1:])]
    return [*TEXTS, *compressed, *map(_archive, ARCHIVES)]


def consume(data, folder):
    (path := folder / f"input{SUFFIXES[sum(data[:1]) % 3]}").write_bytes(data[1:])
    sparse.transpose(sparse.read(path))


def mutate(data, rng):
    if data[1:3] == b"PK":
        return _changed_archive(rng)
    words = re.split(rb"(\s+|=|x(?=\d))", data[1:])
    for _ in range(rng.choice([1, 1, 2, 4])):
        words[rng.randrange(0, len(words), 2)] = str(rng.choice(WORDS)).encode()
    return data[:1] + b"".join(words)


def _changed_archive(rng):
    arrays = {name: np.array(value) for name, value in rng.choice(ARCHIVES).items()}
    for name in rng.sample(sorted(arrays.keys() - {"format"}), rng.choice([1, 1, 2])):
        x, move = arrays[name], rng.random()
        if move < 0.5:
            x.flat[rng.randrange(x.size)] = rng.choice(INTEGERS)
        elif move < 0.75:
            arrays[name] = np.ones(x.shape, rng.choice(TYPES))
        else:
            arrays[name] = np.resize(x, [rng.randrange(4) for _ in range(rng.randrange(4))])
    return _archive(arrays, rng if rng.random() < 0.3 else None)


def _archive(arrays, rng=None):
    """With `rng`, one array's header lies. The checksums hold, which a change of the archive's bytes would break."""
    packed, victim = io.BytesIO(), rng and rng.choice(sorted(arrays))
    with zipfile.ZipFile(packed, "w") as archive:
        for name, value in arrays.items():
            np.save(member := io.BytesIO(), value)
            content = bytearray(member.getvalue())
            if name == victim:
                content[rng.randrange(6, 70)] = rng.choice(b"\0\1\2-09(),'OVL[")
            archive.writestr(f"{name}.npy", content)
    return b"\2" + packed.getvalue()
