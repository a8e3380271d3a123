"""Five unmodified libraries give the same results under `tilewright exec`, with no fallback, as on ONNX Runtime.

`make test-libraries` installs them all.
"""

import os
import pickle
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from tests.onnxruntime import libraries, small_models
from tests.reference import assert_close


@pytest.fixture
def run_on_both(tmp_path):
    def run(name, write_models=None):
        if find_spec(name) is None:
            pytest.skip(f"{name} is not installed: run `make test-libraries`")
        if write_models:
            write_models(tmp_path)
        switches = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
        # rembg compiles its matting with Numba when it is imported, and no matting is asked for here.
        environment = os.environ | switches | {"U2NET_HOME": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
        results = {}
        for prefix in ([], ["-m", "tilewright", "exec"]):
            subprocess.run([sys.executable, *prefix, libraries.__file__, name, tmp_path], env=environment, check=True)
            engine, results[engine] = pickle.loads((tmp_path / "results.pickle").read_bytes())
        return results["tilewright.onnxruntime"], results["onnxruntime"]

    return run


def test_optimum_gives_the_same_states_with_and_without_binding(run_on_both):
    ours, theirs = run_on_both("optimum", small_models.write_text_encoder)
    assert theirs["plain"].shape == (3, 8, 32)
    for name in ("plain", "bound"):
        assert_close(ours[name], theirs[name])


def test_fastembed_gives_the_same_embeddings(run_on_both):
    ours, theirs = run_on_both("fastembed", small_models.write_text_encoder)
    assert theirs["embeddings"].shape == (3, 32)
    assert_close(ours["embeddings"], theirs["embeddings"])


def test_insightface_routes_its_models_and_finds_the_same_faces(run_on_both):
    ours, theirs = run_on_both("insightface", small_models.write_face_models)
    assert ours["routes"] == ["SCRFD", "ArcFaceONNX"] and len(theirs["boxes"])
    # The background gives many boxes one score, and their order is left to the last bit.
    for name in ("boxes", "landmarks"):
        assert_close(np.sort(ours[name], 0), np.sort(theirs[name], 0))
    assert_close(ours["face"], theirs["face"])


def test_rembg_cuts_out_the_same_pixels(run_on_both):
    ours, theirs = (side["cutout"].astype(int) for side in run_on_both("rembg", small_models.write_segmenter))
    assert np.ptp(theirs[..., 3]) > 100
    assert np.abs(ours - theirs).max() <= 1


def test_ddddocr_reads_and_finds_the_same_letters_with_its_own_models(run_on_both):
    ours, theirs = run_on_both("ddddocr")
    assert ours == theirs
    assert ours["texts"] == ["k7m3x"] * 2 and ours["boxes"]
