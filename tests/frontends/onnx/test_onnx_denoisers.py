"""The examples of docs/ship-an-audio-model.md on the published models in STREAMING_MODELS."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("soundfile")

import onnx
import soundfile
from onnx_graphs import session_of

import recir.onnx

FOLDER = Path(os.environ.get("STREAMING_MODELS", "absent")).absolute()
PAGE = Path(__file__).parents[3] / "docs" / "ship-an-audio-model.md"


def stepper(name):
    """The graph on ONNX Runtime, as a function that keeps its state."""
    session, fed = session_of(onnx.load(FOLDER / name)), recir.onnx.suggest(FOLDER / name)["state"]
    feed = {each.name: np.zeros(each.shape, np.float32) for each in session.get_inputs()}
    (given,) = feed.keys() - fed.keys()
    (taken,) = {each.name for each in session.get_outputs()} - {*fed.values()}

    def step(x):
        feed[given] = np.float32(x).reshape(feed[given].shape)
        y, *states = session.run([taken, *fed.values()], feed)
        feed.update(zip(fed, states, strict=True))
        return y.ravel()

    return step


def framewise(samples, hop, process):
    padded, result = np.pad(samples, (512 - hop, 0)), np.zeros(len(samples) + 512)
    for start in range(0, len(samples), hop):
        result[start : start + 512] += process(padded[start : start + 512].astype(float))
    return result[: len(samples)]


@pytest.mark.skipif(not (FOLDER / "gtcrn.onnx").exists(), reason="needs the published models")
def test_the_page_agrees_with_numpy_and_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("gtcrn.onnx", "dtln_1.onnx", "dtln_2.onnx"):
        shutil.copy(FOLDER / name, name)
    soundfile.write("noisy.wav", *soundfile.read(FOLDER / "noisy_speech.wav", 2048, 20000))
    denoising, _, _, composing, _ = re.findall(
        r"^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S
    )
    found = {}
    interpreted = {"backend": "reference", "flush_subnormals": False}  # compiling takes a minute
    load = recir.onnx.load
    monkeypatch.setattr(recir.onnx, "load", lambda path, **given: load(path, **given | interpreted))
    exec(re.sub(r".*\.export\(.*", "", denoising) + composing, found)
    samples, window = found["hops"].ravel(), np.sqrt(np.hanning(513)[:-1])
    gtcrn, first, second = map(stepper, ["gtcrn_simple.onnx", "dtln_1.onnx", "dtln_2.onnx"])

    def by_gtcrn(frame):
        return window * np.fft.irfft(gtcrn(np.fft.rfft(window * frame).view(float)).view("c8"))

    def by_dtln(frame):
        spectrum = np.fft.rfft(frame)
        return second(np.fft.irfft(spectrum * first(np.abs(spectrum))))

    wanted = framewise(samples, 256, by_gtcrn)[256:], framewise(samples, 128, by_dtln)
    for rows, expected in zip((found["clean"], found["rows"].ravel()), wanted, strict=True):
        assert np.abs(expected).max() > 0.05
        np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-5)
