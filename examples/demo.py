"""Classify a photo with a real ResNet-18, and show the speed beside ONNX Runtime's."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tilewright as tw
from examples.timm_resnet import DownloadError, fetch_labels, fetch_resnet
from tilewright.cli.commands.bench import show_comparison
from tilewright.cli.files.images import MEAN_AND_STD, ImageOptions, Normalization, load_image
from tilewright.cli.files.labels import read_labels, show_classes, top_classes
from tilewright.cli.files.outputs import open_atomically
from tilewright.cli.measuring.comparison import compare
from tilewright.cli.terminal import report_errors, show
from tilewright.errors import blame
from zoo.suite import build

REPOSITORY = "timm/resnet18.a1_in1k"
COFFEE = Path(str(files("skimage") / "data" / "coffee.png"))


def read_photo(path: Path) -> np.ndarray:
    """The photo as the network saw its training images: 224 x 224, with ImageNet's normalisation."""
    mean, std = MEAN_AND_STD[Normalization.IMAGENET]
    with blame(path):
        return load_image(path, (1, 3, 224, 224), np.dtype(np.float32), ImageOptions(mean=mean, std=std))


def main(
    photo: Annotated[Path, typer.Argument(help="A photo.", show_default="scikit-image's coffee.png")] = COFFEE,
    folder: Annotated[Path, typer.Option(help="Where to keep the model and its labels.")] = Path("build"),
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine.")] = 1.5,
) -> None:
    """Classify a photo with ResNet-18, and time it."""
    x = read_photo(photo)
    try:
        source = fetch_resnet(REPOSITORY)
        labels = read_labels(fetch_labels())
    except DownloadError as error:
        show(f"{error}\nRunning the same network with seeded weights: it names nothing, but its speed is the same.")
        source = build("resnet18")[0]
        labels = None

    model = tw.load(source)
    if labels:
        show(f"{REPOSITORY} on {photo.name}:")
        show_classes(top_classes(model(x), labels, count=3)[0])

    show(f"\nOne 224 x 224 image, threads: {model.threads}\n")
    show_comparison(compare(model, source, {model.inputs[0].name: x}, seconds))

    if labels:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (("resnet18.onnx", source), ("labels.txt", "\n".join([*labels, ""]).encode())):
            with open_atomically(folder / name) as file:
                file.write(content)
        show(f"\nThe model is in {folder / 'resnet18.onnx'}, and its labels are in {folder / 'labels.txt'}.")


if __name__ == "__main__":
    with report_errors():
        typer.run(main)
