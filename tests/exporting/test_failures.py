"""The command refuses what it cannot export, and a library gives a status for whatever goes wrong."""

import ctypes
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.exporting.harness import export, needs, shell
from tests.models import build, node
from tilewright.cli import main
from tilewright.exporting.words import Result
from zoo.c_library import CLibrary, StatusError, Tensor

X = np.ones((3, 16), np.float32)
ROWS = np.array([2, 0])
HERE = Path(__file__).parent


def gathering(weight=1):
    nodes = [node("MatMul", "x w", "m"), node("Gather", "m rows")]
    return build(nodes, {"x": X, "rows": ROWS}, {"w": np.full((16, 16), weight, np.float32)})


SHAPES = ("--shape=x=3:5,16", "--shape=rows=2")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    export(gathering(), folder, *SHAPES)
    return CLibrary(folder, 1)


@needs("cc")
@pytest.mark.parametrize(
    ("inputs", "status", "message"),
    [
        ([X.astype(np.float64), ROWS], Result.WRONG_TYPE, '"x" float32[3:5, 16], "rows" int64[2]'),
        ([X, ROWS[None]], Result.WRONG_RANK, "wrong rank"),
        ([Tensor(X.ctypes.data, 1, -1), ROWS], Result.WRONG_RANK, "wrong rank"),
        ([Tensor(X.ctypes.data, 1, 1000), ROWS], Result.WRONG_RANK, "wrong rank"),
        ([X[:2], ROWS], Result.WRONG_SIZE, "outside the exported ranges"),
        ([Tensor(X.ctypes.data, 1, 2, (6, 16)), ROWS], Result.WRONG_SIZE, "3:5"),
        ([Tensor(X.ctypes.data, 1, 2, (-3, 16)), ROWS], Result.WRONG_SIZE, "3:5"),
        ([Tensor(None, 1, 2, (3, 16)), ROWS], Result.BAD_ARGUMENT, "null"),
        ([Tensor(X.ctypes.data + 1, 1, 2, (3, 16)), ROWS], Result.BAD_ARGUMENT, "misaligned"),
        ([X, ROWS + 1], Result.BAD_INDEX, "index"),
    ],
)
def test_a_bad_input_gives_a_status_and_the_model_still_works(library, inputs, status, message):
    model = library.open(2)
    with pytest.raises(StatusError) as caught:
        library.run(model, inputs)
    assert caught.value.status == status and message in str(caught.value)
    assert np.array_equal(library.run(model, [X, ROWS])[0], np.full((2, 16), 16))
    library.close(model)


@needs("cc")
def test_null_pointers_and_unknown_statuses(library):
    functions = library.functions
    path = bytes(library.folder / "net.weights")
    model = library.open(1)
    place = ctypes.byref(ctypes.c_void_p())
    tensors = (Tensor * 2)()
    statuses = [functions.net_open(*given) for given in ((None, 1, place), (path, -1, place), (path, 1, None))]
    statuses += [functions.net_run(*given) for given in ((None, tensors, tensors), (model, None, tensors))]
    assert {*statuses, functions.net_run(model, tensors, None)} == {Result.BAD_ARGUMENT}
    functions.net_free(None)
    functions.net_close(None)
    assert {functions.net_error(status) for status in (-1, len(Result), 1 << 30)} == {b"The status is unknown."}
    library.close(model)


@needs("cc")
def test_sizes_that_the_model_refuses_have_no_plan(tmp_path):
    export(build([node("Reshape", "x pairs")], {"x": X[0]}, {"pairs": [-1, 2]}), tmp_path, "--shape=2:6")
    library = CLibrary(tmp_path, 1)
    model = library.open(1)
    assert library.run(model, [X[0, :4]])[0].shape == (2, 2)
    with pytest.raises(StatusError, match="refuses these sizes"):
        library.run(model, [X[0, :5]])
    library.close(model)


@needs("cc")
def test_a_missing_damaged_or_foreign_weights_file(library, tmp_path):
    def status_of(content):
        path = tmp_path / "given"
        if content is not None:
            path.write_bytes(content)
        with pytest.raises(StatusError) as caught:
            library.open(2, path)
        return caught.value.status

    whole = (library.folder / "net.weights").read_bytes()
    assert status_of(None) == Result.MISSING_WEIGHTS
    flipped = [whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :] for at in range(16, len(whole), 7)]
    assert set(map(status_of, [b"", whole[:9], whole[:-1], whole + b"\0", *flipped])) == {Result.DAMAGED_WEIGHTS}
    export(gathering(2), tmp_path, *SHAPES)
    foreign = [(tmp_path / name).read_bytes() for name in ("net.weights", "model.onnx")]
    assert set(map(status_of, foreign)) == {Result.FOREIGN_WEIGHTS}


@needs("cc")
def test_each_refused_allocation_or_thread_gives_a_status_and_leaks_nothing(library):
    wraps = ",".join(f"--wrap={name}" for name in ("malloc", "free", "pthread_create", "pthread_join"))
    shell(f"cc {HERE / 'refusing.c'} net.o -I. -Wl,{wraps} -pthread -lm -o refusing", library.folder)
    *failures, success = map(int, shell("./refusing", library.folder).stdout.split())
    assert set(failures) == {Result.OUT_OF_MEMORY, Result.NO_THREAD} and len(failures) > 12 and success == Result.OK


@needs("cc", "c++")
def test_two_models_link_into_one_program_and_their_names_stay_text(library, tmp_path):
    name = '*/ #error "\n??/\\\u6a21$name/*'
    source = build([node("Neg", "x")], {"x": X}, fixed=True)
    source.graph.input[0].name = source.graph.node[0].input[0] = name
    source.graph.output[0].type.tensor_type.elem_type = 1
    source.graph.output[0].type.tensor_type.shape.dim.add().dim_param = name
    export(source, tmp_path, "--name=other")
    for compiler in ("cc -std=c99", "c++ -std=c++11 -x c++"):
        strict = "-pedantic -Wall -Wextra -Werror"
        objects = f"-x none other.o {library.folder}/net.o -pthread -lm -Wl,--fatal-warnings"
        shell(f"{compiler} {strict} -I. -I{library.folder} {HERE / 'two_models.c'} {objects}", tmp_path)
        assert shell(f"./a.out {library.folder}/net.weights other.weights", tmp_path).stdout == "-32\n"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (build([node("Unique", "x")], {"x": X}, fixed=True), [], "Unique"),
        (build([node("RandomUniformLike", "x", seed=1.0)], {"x": X}, fixed=True), ["--target=baseline"], "Random"),
        (build([node("Neg", "x")], {"x": X.astype(np.float16)}, fixed=True), [], "'x' is float16"),
        (build([node("Neg", "x")], {"x": np.ones((1,) * 9)}, fixed=True), [], "over 8 axes"),
        (build([node("Reshape", "x s")], {"x": X}, {"s": [48] + [1] * 8}, fixed=True), ["--target=baseline"], "8 axes"),
        (gathering(), [*SHAPES, "--name=sem"], "functions of the C library"),
        (gathering(), [*SHAPES, "--name=my-net"], "The name is 'my-net'"),
        (gathering(), [*SHAPES, "--system=linux-mips"], "The system is 'linux-mips'"),
        (gathering(), [*SHAPES, "--system=macos-arm64", "--target=avx2"], "avx2 is not for macos-arm64"),
    ],
    ids=["host step", "host part", "type", "rank", "unstated rank", "taken name", "name", "system", "target"],
)
def test_a_refusal_names_its_cause_and_writes_nothing(source, options, message, tmp_path, capsys):
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    with pytest.raises(SystemExit) as stop:
        main(["export", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out"), *options])
    assert stop.value.code and message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["net.weights", "net.h"])
def test_a_file_that_no_export_wrote_is_kept(name, tmp_path, capsys):
    (tmp_path / name).write_bytes(b"the user's own")
    (tmp_path / "model.onnx").write_bytes(gathering().SerializeToString())
    with pytest.raises(SystemExit):
        main(["export", str(tmp_path / "model.onnx"), "-o", str(tmp_path), *SHAPES])
    assert "no export wrote it" in capsys.readouterr().err and (tmp_path / name).read_bytes() == b"the user's own"


def test_an_earlier_export_is_replaced_whole_or_not_at_all(tmp_path):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.glob("net.*")}

    export(gathering(), tmp_path, *SHAPES)
    before = contents()
    with mock.patch.object(os, "fsync", side_effect=[None, OSError("No space left on device")]):
        with pytest.raises((SystemExit, AssertionError)):
            export(gathering(2), tmp_path, *SHAPES)
    assert contents() == before
    export(gathering(2), tmp_path, *SHAPES)
    assert contents()["net.weights"] != before["net.weights"]


def test_the_header_names_the_sizes_that_inputs_share(tmp_path):
    source = build([node("Add", "a b")], {"a": X[0], "b": X[0]})
    for port in source.graph.input:
        port.type.tensor_type.shape.dim[0].dim_param = "n"
    export(source, tmp_path, "--shape=a=2:6", "--shape=b=2:6")
    assert (tmp_path / "net.h").read_text().count('float32["n"=2:6]') == 2


@needs("cc")
def test_workers_count_the_allowed_cores_and_take_no_signals(library):
    wraps = ",".join(f"--wrap={name}" for name in ("fopen", "sched_getaffinity", "pthread_create"))
    shell(f"cc {HERE / 'workers.c'} net.o -I. -Wl,{wraps} -pthread -lm -o workers", library.folder)
    assert shell("./workers", library.folder).stdout.split() == ["4", "3", "1", "2"]
