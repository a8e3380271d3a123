"""Transcribe a recording with whisper-tiny. The encoder takes 30 seconds at a time, and the decoder one token."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from scipy.io import wavfile
from scipy.signal import resample_poly
from tokenizers import Tokenizer

import tilewright as tw
from examples.timm_resnet import DownloadError, download
from tilewright.cli.terminal import report_errors, show

REPOSITORY = "Xenova/whisper-tiny"
SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 30 * SAMPLE_RATE
_LAYERS = 4
_HEADS = 6
_HEAD_DEPTH = 64

Run = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]
"""Runs a model on its inputs by name, and gives its outputs by name."""


def model_paths(int8: bool = False) -> list[Path]:
    """The files of the encoder and the decoder."""
    ending = "_quantized.onnx" if int8 else ".onnx"
    return [download(REPOSITORY, f"onnx/{name}{ending}") for name in ("encoder_model", "decoder_model_merged")]


def read_recording(path: Path) -> np.ndarray:
    """A WAV file as one channel of floats at whisper's rate."""
    try:
        rate, samples = wavfile.read(path)
    except (OSError, ValueError) as error:
        raise tw.InvalidArgumentError(f"{path} cannot be read as a WAV file: {error}") from None
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        samples = np.interp(samples, (limits.min, limits.max), (-1, 1))
    return resample_poly(samples.mean(axis=1) if samples.ndim > 1 else samples, SAMPLE_RATE, rate)


def spectrograms(speech: np.ndarray) -> Iterator[np.ndarray]:
    """The encoder's input for each 30 seconds."""
    from transformers import WhisperFeatureExtractor  # Importing transformers takes seconds.

    extractor = WhisperFeatureExtractor()
    for start in range(0, len(speech), WINDOW_SAMPLES):
        window = speech[start : start + WINDOW_SAMPLES]
        yield extractor(window, sampling_rate=SAMPLE_RATE, return_tensors="np").input_features


class Transcriber:
    """Decodes greedily: each step takes the likeliest token."""

    def __init__(self, encoder: Run, decoder: Run, language: str = "en") -> None:
        self._encoder = encoder
        self._decoder = decoder
        self._settings = settings = json.loads(download(REPOSITORY, "generation_config.json").read_bytes())
        language_token = settings["lang_to_id"].get(f"<|{language}|>")
        if language_token is None:
            raise tw.InvalidArgumentError(f"Whisper knows no language {language!r}. Give a code such as en or de.")
        task = settings["task_to_id"]["transcribe"]
        self._prompt = [settings["decoder_start_token_id"], language_token, task, settings["no_timestamps_token_id"]]

    def tokens(self, spectrogram: np.ndarray) -> list[int]:
        settings = self._settings
        feeds = {
            "input_ids": np.array([self._prompt], np.int64),
            "encoder_hidden_states": self._encoder({"input_features": spectrogram})["last_hidden_state"],
            "use_cache_branch": np.array([False]),
        }
        empty = np.empty((1, _HEADS, 0, _HEAD_DEPTH), np.float32)
        feeds |= {f"past_key_values.{name}": empty for name in cache_names("decoder", "encoder")}
        tokens: list[int] = []
        while len(self._prompt) + len(tokens) < settings["max_length"]:
            outputs = self._decoder(feeds)
            logits = outputs["logits"][0, -1]
            logits[settings["suppress_tokens"] + ([] if tokens else settings["begin_suppress_tokens"])] = -np.inf
            token = int(logits.argmax())
            if token == settings["eos_token_id"]:
                break
            # The first step also projects the encoder's result into keys and values, which then stay as they are.
            changed = cache_names("decoder") if tokens else cache_names("decoder", "encoder")
            feeds |= {f"past_key_values.{name}": outputs[f"present.{name}"] for name in changed}
            feeds |= {"input_ids": np.array([[token]], np.int64), "use_cache_branch": np.array([True])}
            tokens.append(token)
        return tokens


def cache_names(*sources: str) -> list[str]:
    """The ends of the names of the caches that hold the tokens of the decoder, or of the encoder."""
    return [f"{layer}.{source}.{part}" for layer in range(_LAYERS) for source in sources for part in ("key", "value")]


def main(
    recording: Annotated[Path, typer.Argument(help="A WAV file.")],
    language: Annotated[str, typer.Option(help="The code of the spoken language.")] = "en",
    int8: Annotated[bool, typer.Option(help="Use the quantised files.")] = False,
) -> None:
    """Print what is said in a recording."""
    speech = read_recording(recording)
    try:
        encoder, decoder = map(tw.load, model_paths(int8))
        transcriber = Transcriber(encoder.run, decoder.run, language)
        tokenizer = Tokenizer.from_file(str(download(REPOSITORY, "tokenizer.json")))
    except DownloadError as error:
        raise tw.InvalidArgumentError(str(error)) from None
    inputs = list(spectrograms(speech))
    started = time.perf_counter()
    for spectrogram in inputs:
        show(tokenizer.decode(transcriber.tokens(spectrogram)).strip())
    seconds = time.perf_counter() - started
    show(f"\n{len(speech) / SAMPLE_RATE:.1f} s of sound took {seconds:.2f} s. A first start also compiles.")


if __name__ == "__main__":
    with report_errors():
        typer.run(main)
