"""Trained models with real inputs, for measuring errors."""

import io
import statistics
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnxruntime

from examples.demo import read_photo
from examples.timm_resnet import download, fetch_resnet
from tilewright.cli.files.inputs import Feeds
from zoo import quantising
from zoo.programs import page_pixels
from zoo.shipped import SHIPPED, model_path

RESNETS = ("resnet18", "resnet50")
# The photos that come with scikit-image.
_CALIBRATION = ("astronaut.png", "motorcycle_left.png", "camera.png", "ihc.png", "grass.png", "moon.png")
_UNSEEN = (
    "coffee.png",
    "chelsea.png",
    "rocket.jpg",
    "coins.png",
    "horse.png",
    "brick.png",
    "hubble_deep_field.jpg",
    "page.png",
)
_MINILM = "Xenova/all-MiniLM-L6-v2"
_TOKENS = 128
_WHISPER = "openai/whisper-tiny"
_PASSAGE = """
    The harbour froze early that year, and the last boats came in with ice on their ropes. People who had planned to
    leave by sea began to ask about the road over the mountains, which nobody had repaired since the flood. The baker
    raised his prices twice in one week. At the school, the older children were sent to collect wood in the afternoons,
    while the younger ones learned the names of the rivers from a map that had lost its northern half. In January a
    letter arrived from the capital, promising grain and a doctor. The doctor came in March, on foot, and said that he
    had seen no grain anywhere along the way.
"""


def resnet(name: str) -> bytes:
    """timm's model, with each batch norm folded into its convolution, as ONNX Runtime advises before quantising."""
    return quantising.prepared(fetch_resnet(f"timm/{name}.a1_in1k"))


def photos() -> tuple[np.ndarray, np.ndarray]:
    """A batch to calibrate with, and another to measure with."""
    folder = Path(str(files("skimage") / "data"))
    first, second = (np.concatenate([read_photo(folder / name) for name in names]) for names in (_CALIBRATION, _UNSEEN))
    return first, second


def minilm() -> tuple[bytes, Feeds]:
    """all-MiniLM-L6-v2, and 128 tokens of English."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download(_MINILM, "tokenizer.json")))
    tokenizer.enable_truncation(_TOKENS)
    ids = np.array([tokenizer.encode(_PASSAGE).ids], np.int64)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return download(_MINILM, "onnx/model.onnx").read_bytes(), feeds


def ocr(name: str) -> tuple[bytes, Feeds]:
    """One of rapidocr's models, and rendered text."""
    return model_path(name).read_bytes(), {"x": page_pixels(SHIPPED[name])}


def speech(sample_rate: int) -> np.ndarray:
    """A passage that piper's voice speaks."""
    from piper import PiperVoice, SynthesisConfig
    from scipy.signal import resample_poly

    voice = PiperVoice.load(model_path("piper"))
    chunks = voice.synthesize(" ".join(_PASSAGE.split()[:60]), SynthesisConfig(noise_scale=0, noise_w_scale=0))
    samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
    return resample_poly(samples, sample_rate, voice.config.sample_rate)


def whisper_encoder() -> tuple[bytes, Feeds]:
    """The encoder of whisper-tiny, and the spectrogram of a passage that piper's voice speaks."""
    import torch
    from transformers import WhisperFeatureExtractor, WhisperModel

    for file in ("config.json", "preprocessor_config.json", "model.safetensors"):
        folder = download(_WHISPER, file).parent
    extractor = WhisperFeatureExtractor.from_pretrained(folder)
    rate = extractor.sampling_rate
    features = extractor(speech(rate), sampling_rate=rate, return_tensors="pt").input_features
    encoder = WhisperModel.from_pretrained(folder, attn_implementation="eager").encoder
    file = io.BytesIO()
    with torch.no_grad():
        torch.onnx.export(encoder.eval(), (features,), file, input_names=["features"], opset_version=17, dynamo=False)
    return file.getvalue(), {"features": features.numpy()}


def run_as_written(source: bytes, feeds: Feeds) -> list[np.ndarray]:
    """ONNX Runtime's outputs with no graph optimisation."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feeds)


def mean_error(logits: np.ndarray, wanted: np.ndarray) -> float:
    """The length of a photo's error over that of its logits, on average."""
    return statistics.fmean(np.linalg.norm(logits - wanted, axis=1) / np.linalg.norm(wanted, axis=1))
