"""Uses rapidocr, magika, silero-vad and piper as their manuals do, on whichever engine `import onnxruntime` gives."""

import gc
import importlib.util
import io
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from zoo.shipped import MissingModelError, model_path

_WORDS = (
    "the river carried timber past seven small harbours before winter closed every northern road and each village "
    "counted its grain while merchants wrote long letters about prices weather ships and distant markets"
).split()
_SAMPLE_RATE = 16000

Result = dict[str, Any]
"""Arrays are to be close on the two engines, and all else equal."""
Started = tuple[Callable[[Any], Result], Callable[[int], Any]]
"""What the program does with an item, and how to make the item of a number. Items differ in size."""


class Outcome(NamedTuple):
    results: list[Result]
    first_seconds: float
    """The time from importing the program to its result for item 0."""
    seconds: float
    """The time for the other items, each of which the program sees once."""
    engines: set[str]
    """The packages that the program's sessions come from."""
    loaded_onnx_runtime: bool


def sentence(generator: random.Random, words: int) -> str:
    return " ".join(generator.choices(_WORDS, k=words)).capitalize() + "."


def render_page(width: int, height: int, seed: int = 0, lines: int = 12) -> Image.Image:
    page = Image.new("RGB", (width, height), "white")
    generator = random.Random(seed)
    for line in range(lines):
        font = ImageFont.load_default(generator.randint(20, 30))
        text = sentence(generator, generator.randint(2, 10))
        while font.getlength(text) > width - 60:
            text = text.rpartition(" ")[0]
        ImageDraw.Draw(page).text((30, (line + 0.5) * height / lines), text, "black", font, "lm")
    return page


def page_pixels(shape: Sequence[int]) -> np.ndarray:
    """Text as the OCR models take it. On noise the detector answers nearly 0 everywhere, which checks nothing."""
    count, _, height, width = shape
    pages = [render_page(width, height, seed, max(height // 60, 1)) for seed in range(count)]
    return np.ascontiguousarray(np.array(pages, np.float32).transpose(0, 3, 1, 2)) / 127.5 - 1


def babble(seconds: float, seed: int) -> np.ndarray:
    """Runs of synthetic vowels between pauses, which a detector takes for speech."""
    generator = np.random.default_rng(seed)
    t = np.arange(int(seconds * _SAMPLE_RATE)) / _SAMPLE_RATE
    knots = np.arange(0, seconds + 0.2, 0.13)
    vowels = np.array([(730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (570, 840, 2410), (300, 870, 2240)])
    formants = [np.interp(t, knots, track) for track in generator.choice(vowels, len(knots)).T]
    pitch = np.interp(t, knots, generator.uniform(105, 150, len(knots)))
    phase = 2 * np.pi * np.cumsum(pitch) / _SAMPLE_RATE
    voice = np.zeros_like(t)
    for harmonic in range(1, 30):
        gain = np.prod([1 / abs(1 - (harmonic * pitch / f) ** 2 + 90j * harmonic * pitch / f**2) for f in formants], 0)
        voice += gain / harmonic * np.sin(harmonic * phase)
    voice *= (t % 2.5 > 1) * (0.55 + 0.45 * np.sin(2 * np.pi * 4 * t)) * 0.5 / np.abs(voice).max()
    return (voice + generator.normal(0, 0.002, len(t))).astype(np.float32)


def _document(number: int) -> bytes:
    generator = random.Random(number)
    rows = [(generator.choice(_WORDS), generator.randint(0, 9999), sentence(generator, 6)) for _ in range(30 + number)]
    picture = io.BytesIO()
    archive = io.BytesIO()
    render_page(300, 100 + number, number, 2).save(picture, "PNG")
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(zipfile.ZipInfo("rows.txt"), repr(rows))
    texts = [
        json.dumps([{"name": name, "count": count, "note": note} for name, count, note in rows], indent=2),
        "name,count,note\n" + "".join(f"{name},{count},{note}\n" for name, count, note in rows),
        "".join(f'def {name}(x):\n    """{note}"""\n    return x + {count}\n\n\n' for name, count, note in rows),
        "<!DOCTYPE html>\n<html><body>\n" + "".join(f"<p>{row[2]}</p>\n" for row in rows) + "</body></html>\n",
    ]
    return [*map(str.encode, texts), picture.getvalue(), archive.getvalue()][number % 6]


def _rapidocr(_: Path) -> Started:
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})

    def read(page: Image.Image) -> Result:
        found = engine(page)
        return {"texts": found.txts, "boxes": found.boxes.tolist(), "scores": np.array(found.scores)}

    # rapidocr rounds each side to a multiple of 32, and these sizes still differ after that.
    return read, lambda number: render_page(740 + 32 * (number % 5), 900 + 32 * (number // 5), number)


def _magika(_: Path) -> Started:
    from magika import Magika

    magika = Magika()

    def identify(content: bytes) -> Result:
        found = magika.identify_bytes(content)
        return {"label": str(found.output.label), "score": np.array(found.score)}

    return identify, _document


def _silero(_: Path) -> Started:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)

    def listen(audio: torch.Tensor) -> Result:
        speech = get_speech_timestamps(audio, model, sampling_rate=_SAMPLE_RATE)
        return {"speech": speech, "probabilities": model.audio_forward(audio, _SAMPLE_RATE).numpy()}

    return listen, lambda number: torch.from_numpy(babble(5 + number / 2, number))


def _piper(model: Path) -> Started:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(model)
    # The model draws its own noise, which no two runs share.
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak(text: str) -> Result:
        return {"audio": np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, config)])}

    return speak, lambda number: sentence(random.Random(number), 4 + number)


class Program(NamedTuple):
    start: Callable[[Path], Started]
    """Starts the program, given the model's file, which most programs find for themselves."""
    package: str
    model: str
    """A name for `model_path`."""


PROGRAMS = {
    "rapidocr": Program(_rapidocr, "rapidocr", "ocr_detector"),
    "magika": Program(_magika, "magika", "magika"),
    "silero": Program(_silero, "silero_vad", "silero"),
    "piper": Program(_piper, "piper", "piper"),
}


def run_program(name: str, items: int, *, on_tilewright: bool, in_float64: bool = False) -> Outcome:
    """Run a program in a new process, on item 0 and then on `items` more. An absent one raises MissingModelError."""
    program = PROGRAMS[name]
    if importlib.util.find_spec(program.package) is None:
        raise MissingModelError(f"{program.package} is not installed.")
    model = model_path(program.model)
    prefix = ["-m", "tilewright", "exec"] if on_tilewright else []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "outcome"
        command = [sys.executable, *prefix, "-m", "zoo.programs", name, str(model), str(items), str(file)]
        if in_float64:
            command.append("float64")
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "TILEWRIGHT_FALLBACK": "0"}
        subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)
        return Outcome(*pickle.loads(file.read_bytes()))


def _run_sessions_in_float64() -> None:
    """Give the program sessions whose results are those of its models in float64, rounded once at the end."""
    import onnxruntime

    from tilewright.cli.measuring.float64 import Float64Model

    class Float64Session(onnxruntime.InferenceSession):
        def __init__(self, path: str, *arguments: Any, **options: Any) -> None:
            super().__init__(path, *arguments, **options)
            self.reference = Float64Model(Path(path))

        def run(self, names: Sequence[str] | None, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
            results = self.reference.run(feeds)
            chosen = [results[name] for name in names or results]
            return [y.astype(np.float32) if y.dtype == np.float64 else y for y in chosen]

    onnxruntime.InferenceSession = Float64Session


def _main(name: str, model: str, items: str, file: str, precision: str = "float32") -> None:
    if precision == "float64":
        _run_sessions_in_float64()
    started = time.perf_counter()
    process, make_item = PROGRAMS[name].start(Path(model))
    results = [process(make_item(0))]
    first_seconds = time.perf_counter() - started
    inputs = [make_item(number + 1) for number in range(int(items))]
    started = time.perf_counter()
    results += map(process, inputs)
    seconds = time.perf_counter() - started
    sessions = [kind for kind in map(type, gc.get_objects()) if kind.__name__ == "InferenceSession"]
    engines = {kind.__module__.partition(".")[0] for kind in sessions}
    compiled = sys.modules["onnxruntime.capi.onnxruntime_pybind11_state"]
    loaded = not str(compiled.__file__).endswith(".py")
    Path(file).write_bytes(pickle.dumps((results, first_seconds, seconds, engines, loaded)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
