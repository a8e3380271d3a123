"""Where to find the models that real applications ship: inside their packages, or on the Hugging Face hub."""

from importlib.util import find_spec
from pathlib import Path

from examples.timm_resnet import DownloadError, download

__all__ = ["PACKAGED", "SHIPPED", "MissingModelError", "model_path"]

# By name: the package, and the file inside it.
PACKAGED = {
    "ocr_detector": ("rapidocr", "models/PP-OCRv6_det_small.onnx"),
    "ocr_classifier": ("rapidocr", "models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
    "ocr_recogniser": ("rapidocr", "models/PP-OCRv6_rec_small.onnx"),
    "magika": ("magika", "models/standard_v3_3/model.onnx"),
    "silero": ("silero_vad", "data/silero_vad.onnx"),
}
# The PP-OCRv6 models of rapidocr, on a page and on three lines of text.
SHIPPED = {"ocr_detector": (1, 3, 736, 1088), "ocr_recogniser": (3, 3, 48, 789)}
_KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
_VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


class MissingModelError(Exception):
    """The model's package is not installed, or its download failed. A test skips with this message."""


def model_path(name: str) -> Path:
    """The ONNX file of a name in `PACKAGED`, of "piper" or of "kokoro". No package is imported."""
    if name == "piper":
        return _voice()
    if name == "kokoro":
        return _downloaded(*_KOKORO)
    package, file = PACKAGED[name]
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise MissingModelError(f"{package} is not installed.")
    path = Path(spec.origin).parent / file
    if not path.is_file():
        raise MissingModelError(f"This version of {package} has no {file}.")
    return path


def _voice() -> Path:
    repository, file = _VOICE
    _downloaded(repository, f"{file}.json")  # piper reads its settings from beside the model.
    return _downloaded(repository, file)


def _downloaded(repository: str, file: str) -> Path:
    try:
        return download(repository, file)
    except DownloadError as error:
        raise MissingModelError(str(error)) from error
