"""`tilewright transpose` goes from any sparse file to any other."""

from pathlib import Path

import pytest

from tilewright import sparse


@pytest.fixture(autouse=True)
def cube(work_in_a_new_folder_without_pauses):
    Path("in.tns").write_text("1 2 4 1.5\n2 3 1 -2\n")


@pytest.mark.parametrize("perm", ["2,0,1", "-1, 0, 1"])
@pytest.mark.parametrize("name", ["out.tns", "out.tns.gz", "out.npz", "in.tns"])
def test_it_writes_the_sorted_transpose(command, name, perm):
    assert command("transpose", "in.tns", name, "--perm", perm) == (0, f"{name}: [4, 2, 3] float64, entries: 2\n", "")
    result = sparse.read(name)
    assert (result.indices.T.tolist(), result.values.tolist()) == ([[0, 1, 2], [3, 0, 1]], [-2, 1.5])


def test_the_default_reverses_the_axes(command):
    assert command("transpose", "in.tns", "out.tns").status == 0
    assert sparse.read("out.tns").shape == (4, 3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.mtx", "out.tns"], "missing.mtx: cannot read the file"),
        (["missing.mtx", "out.csv"], "out.csv: the name must end in"),
        (["in.tns", "out.tns", "--perm", "a,b"], "--perm is 'a,b'"),
        (["in.tns", "out.tns", "--perm", "1,0"], "in.tns: perm is (1, 0), but must name each of the tensor's 3 axes"),
        (["in.tns", "out.mtx"], "out.mtx: Matrix Market holds 2 sparse axes"),
        (["in.tns", "nowhere/out.tns"], "out.tns: cannot write the file"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(refusal, arguments, message):
    assert message in refusal("transpose", *arguments)
    assert [path.name for path in Path().iterdir()] == ["in.tns"]
