"""The example that transcribes a recording."""

import numpy as np
import pytest
from scipy.io import wavfile

import tilewright as tw
from examples import transcribe
from examples.timm_resnet import DownloadError
from zoo import real_models
from zoo.shipped import MissingModelError


def test_a_spoken_passage_is_transcribed(tmp_path, capsys):
    pytest.importorskip("piper")
    try:
        transcribe.model_paths()
        speech = real_models.speech(22_050)[: 5 * 22_050]
    except (DownloadError, MissingModelError) as error:
        pytest.skip(str(error))
    wavfile.write(tmp_path / "speech.wav", 22_050, np.int16(30_000 * np.stack([speech, speech], 1)))
    transcribe.main(tmp_path / "speech.wav")
    assert "early that year" in capsys.readouterr().out


def test_a_file_that_is_no_recording_is_refused(tmp_path):
    (tmp_path / "notes.wav").write_text("no sound")
    with pytest.raises(tw.InvalidArgumentError, match="cannot be read as a WAV file"):
        transcribe.main(tmp_path / "notes.wav")
