"""Run `tilewright quantize` on trained models, and judge its files on photos and pages that it never saw."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from PIL import Image

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from examples.timm_resnet import fetch_resnet
from tilewright.cli.files.images import MEAN_AND_STD, ImageOptions, Normalization
from tilewright.cli.files.samples import Samples
from tilewright.cli.measuring.comparison import time_in_turns
from tilewright.cli.measuring.engines import start_peers
from zoo.programs import render_page
from zoo.shipped import model_path
from zoo.tables import Table

_SAMPLES = 24
# The photos that come with scikit-image.
_GIVEN_PHOTOS = ("astronaut.png", "motorcycle_left.png", "camera.png", "ihc.png", "grass.png", "hubble_deep_field.jpg")
_OTHER_PHOTOS = ("coffee.png", "chelsea.png", "rocket.jpg", "coins.png", "clock_motion.png", "brick.png")
# rapidocr's threshold for a pixel of text.
_TEXT_SCORE = 0.3


def photo(number: int, is_given: bool) -> Image.Image:
    """A seeded crop of one of the photos."""
    names = _GIVEN_PHOTOS if is_given else _OTHER_PHOTOS
    image = Image.open(str(files("skimage") / "data" / names[number * len(names) // _SAMPLES]))
    generator = random.Random(number)
    side = round(min(image.size) * generator.uniform(0.6, 1))
    left, top = (generator.randint(0, length - side) for length in image.size)
    return image.crop((left, top, left + side, top + side))


def text(width: int, height: int, lines: int, number: int, is_given: bool) -> Image.Image:
    return render_page(width, height, 2 * number + is_given, lines)


def same_class(ours: np.ndarray, theirs: np.ndarray) -> str:
    return f"{np.mean(ours.argmax(-1) == theirs.argmax(-1)):.0%} of top classes"


def same_regions(ours: np.ndarray, theirs: np.ndarray) -> str:
    found = ours > _TEXT_SCORE
    wanted = theirs > _TEXT_SCORE
    return f"{(found & wanted).sum() / (found | wanted).sum():.1%} of text pixels"


def same_text(ours: np.ndarray, theirs: np.ndarray) -> str:
    def decoded(scores: np.ndarray) -> list[int]:
        """CTC: repeats count once, and class 0 is a blank."""
        classes = scores.argmax(-1)
        return [int(each) for each, before in zip(classes, [0, *classes]) if each not in (0, before)]

    return f"{sum(decoded(a) == decoded(b) for a, b in zip(ours, theirs))} of {len(ours)} lines"


class Subject(NamedTuple):
    source: Callable[[], bytes]
    image: Callable[[int, bool], Image.Image]
    size: tuple[int, int]
    normalization: Normalization
    agreement: Callable[[np.ndarray, np.ndarray], str]


def shipped(name: str) -> Callable[[], bytes]:
    return lambda: model_path(name).read_bytes()


SUBJECTS = {
    "resnet50": Subject(
        partial(fetch_resnet, "timm/resnet50.a1_in1k"), photo, (224, 224), Normalization.IMAGENET, same_class
    ),
    "ocr_detector": Subject(
        shipped("ocr_detector"), partial(text, 640, 480, 8), (480, 640), Normalization.SIGNED, same_regions
    ),
    "ocr_recogniser": Subject(
        shipped("ocr_recogniser"), partial(text, 480, 48, 1), (48, 480), Normalization.SIGNED, same_text
    ),
}


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(SUBJECTS)}.  [default: all]")] = None,
    max_error: float = 0.05,
    threads: Annotated[list[int] | None, typer.Option(help="Repeat it for several.  [default: 1 and 2]")] = None,
) -> Report:
    """Print each file's error and agreement on other samples, and its speed over ONNX Runtime's float32."""
    refuse_unknown(names, list(SUBJECTS))
    counts = threads or [1, 2]
    rows = [[name, *measure(SUBJECTS[name], max_error, counts)] for name in names or SUBJECTS]
    yield f"--max-error {max_error}"
    titles = ["Model", "Layers in int8", "Command (s)", "RMS error", "Agreement"]
    yield Table([*titles, *(f"Speed, threads: {count}" for count in counts)], rows, "quantize")


def measure(subject: Subject, max_error: float, counts: Sequence[int]) -> list[str]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        original = folder / "model.onnx"
        original.write_bytes(subject.source())
        for name in ("given", "other"):
            (folder / name).mkdir()
            for number in range(_SAMPLES):
                subject.image(number, name == "given").save(folder / name / f"{number:02}.png")
        options = "--size", "{}x{}".format(*subject.size), "--normalize", subject.normalization
        command = [sys.executable, "-m", "tilewright", "quantize", original, folder / "given", *options]
        started = time.perf_counter()
        printed = subprocess.check_output([*command, "--max-error", str(max_error)], text=True)
        seconds = time.perf_counter() - started

        paths = folder / "model.int8.onnx", original
        models = [tw.load(path.read_bytes()) for path in paths]
        mean, std = MEAN_AND_STD[subject.normalization]
        others = list(Samples(models[0].inputs, [folder / "other"], ImageOptions(subject.size, mean=mean, std=std)))
        ours, theirs = (np.concatenate([model(*feeds.values()) for _, feeds in others]) for model in models)
        speeds = [speed(*paths, others[0].feeds, count) for count in counts]
    layers = printed.partition(" with ")[2].partition(" layers")[0]
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    return [layers, f"{seconds:.0f}", f"{error:.3f}", subject.agreement(ours, theirs), *speeds]


def speed(quantised: Path, original: Path, feeds: dict[str, np.ndarray], threads: int) -> str:
    (peer,), _ = start_peers(original, feeds, threads, ["ONNX Runtime"])
    ours, theirs = time_in_turns([partial(tw.load(quantised.read_bytes(), threads=threads).run, feeds), peer.run], 1)
    return f"{theirs / ours:.2f}"


if __name__ == "__main__":
    run(main)
