"""The examples in the README and the manual run as written, each page in a process and a folder of its own."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.models import build, node

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^( *)```(python|sh)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# What the manual's comments claim, checked after a page's last example.
CLAIMS = {
    "graph.md": """
assert result.numpy().shape == (1, 16, 32, 32) and np.array_equal(out, result.numpy())
np.testing.assert_allclose(values[pooled.id].numpy(), out.mean((2, 3)), atol=1e-4)
""",
    "sparse.md": "assert values.tolist() == [20, 10] and t.grad.coalesce().values().tolist() == [2, 4]",
}
# A command runs in the page's process, which spares an import and a compiler's start-up for each.
_PRELUDE = """
def _command(arguments):
    from tilewright.cli import main
    from tilewright.cli.measuring import comparison

    comparison.PAUSE_SECONDS = 0
    try:
        main(arguments)
    except SystemExit as stop:
        assert not stop.code, arguments
"""


class Example(NamedTuple):
    line: int
    code: str


def examples(text):
    """A page's Python blocks and its `tilewright` commands, in order, all as Python."""
    for block in _BLOCK.finditer(text):
        indent, language, body = block.groups()
        line = text.count("\n", 0, block.start()) + 2
        lines = [each.removeprefix(indent) for each in body.splitlines()]
        if language == "python":
            yield Example(line, "\n".join(lines))
            continue
        for command in "\n".join(lines).replace("\\\n", " ").splitlines():
            # A scheduler's address would be someone else's server. The tests of Dask start their own.
            if command.startswith("tilewright ") and "--scheduler" not in command:
                arguments = shlex.split(command, comments=True)[1:]
                yield Example(line, f"_command({arguments + ['--seconds', '0'] * (arguments[0] == 'bench')})")


PAGES = {
    path: list(examples(path.read_text("utf-8"))) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def write_files(folder, text):
    """Small stand-ins for the files that a page's text names."""

    def write_model(name, nodes, inputs, constants=None, outputs="y"):
        (folder / name).write_bytes(build(nodes, inputs, constants, outputs).SerializeToString())

    random = np.random.default_rng(0)
    image, pair = np.zeros((1, 3, 8, 8), np.float32), np.ones((2, 3), np.float32)
    weights = {"w": random.standard_normal((8, 3, 1, 1), np.float32), "v": random.standard_normal((8, 8), np.float32)}
    layers = [node("Conv", "image w", "a"), node("GlobalAveragePool", "a", "b"), node("Flatten", "b", "c")]
    layers.append(node("Gemm", "c v", "logits"))
    for name in ("build", "photos"):
        (folder / name).mkdir()
    write_model("build/resnet18.onnx", layers, {"image": image}, weights, "logits")
    (folder / "build/labels.txt").write_text("\n".join("abcdefgh"))
    write_model("model.onnx", layers, {"image": image}, weights, "logits")
    write_model("unet.onnx", [node("Conv", "image w")], {"image": image}, {"w": weights["w"]})
    write_model("stereo.onnx", [node("Add", "left right")], {"left": pair, "right": pair})
    for name in ("left.npy", "right.npy"):
        np.save(folder / name, pair)
    picture = Image.new("RGB", (160, 64), "white")
    ImageDraw.Draw(picture).text((10, 16), "Tilewright", "black", font_size=28)
    for name in ("my.jpg", "photo.jpg", "page.png", "photos/one.jpg", "photos/two.jpg"):
        picture.save(folder / name)
    if "slide.zarr" in text:
        pytest.importorskip("zarr").create_array(folder / "slide.zarr", data=np.ones((3, 64, 64), np.uint8))


def run(found, page, folder, claims=""):
    """Run examples in one namespace. A traceback gives the page's own line numbers."""
    calls = [f"exec(compile({chr(10) * (line - 1) + code!r}, {str(page)!r}, 'exec'))" for line, code in found]
    (folder / "page.py").write_text("\n".join([_PRELUDE, *calls, claims]), "utf-8")
    return subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("page", [page for page in PAGES if PAGES[page]], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    for _, code in PAGES[page]:
        for package in re.findall(r"^(?:import|from) (torch|dask|rapidocr)\b", code, re.MULTILINE):
            if importlib.util.find_spec(package) is None:
                pytest.skip(f"{package} is not installed")
    write_files(tmp_path, page.read_text("utf-8"))
    outcome = run(PAGES[page], page, tmp_path, CLAIMS.get(page.name, ""))
    assert outcome.returncode == 0, outcome.stderr


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", _BLOCK.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n```python\nx = 1\n```\n\n- An item\n  ```python\n  x.nothing\n  ```\n", 'page.md", line 9'),
        ("```sh\nmake demo\ntilewright explain \\\n  missing.onnx  # a comment\n```\n", "missing.onnx"),
    ],
    ids=["python", "command"],
)
def test_a_broken_example_is_found(text, message, tmp_path):
    outcome = run(examples(text), "page.md", tmp_path)
    assert outcome.returncode == 1 and message in outcome.stderr
