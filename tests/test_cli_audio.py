"""Signals and audio files in and out of `recir run`."""

import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, SUMS, W, cli, saved
from numpy.testing import assert_allclose, assert_array_equal

sf = pytest.importorskip("soundfile")
signal = pytest.importorskip("scipy.signal")

SOS = signal.butter(2, 0.3, output="sos")
STEREO = np.random.default_rng(0).integers(-8000, 8000, (200, 2)) / 2**15
FILTERED = signal.sosfilt(SOS, STEREO, axis=0)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("sos.npz", sos=SOS)
    sf.write("stereo.wav", STEREO, 22050)
    sf.write("mono.flac", STEREO[:, 0], 16000)


def run(*arguments, cell="biquad"):
    return cli("run", cell, "-w", "sos.npz", *arguments, *REFERENCE)


def test_a_signal_is_tokens_of_width_one():
    np.save("mono.npy", STEREO[:, 0])
    assert run("-i", "mono.npy", "-o", "y.npy")[::2] == (0, "")
    assert_allclose(np.load("y.npy"), FILTERED[:, :1], atol=1e-6)
    assert run("-i", "mono.npy", "-o", "y.wav", "--rate", 8000).code == 0
    assert_array_equal(sf.read("y.wav", always_2d=True)[0], np.load("y.npy"))


@pytest.mark.parametrize("cell", ["biquad_cascade", "biquad"])  # channels as a row; as streams
@pytest.mark.parametrize("out", ["y.wav", "y.FLAC"])
def test_audio_keeps_its_rate_and_its_channels(cell, out):
    assert run("-i", "stereo.wav", "-o", out, cell=cell)[::2] == (0, "")
    samples, rate = sf.read(out)
    assert rate == 22050
    assert_allclose(samples, FILTERED, atol=1e-6)


def test_frames_make_tokens_and_the_last_one_is_cut_again():
    np.savez("w.npz", **{"blk.0.w": W})
    saved("node.json", SUMS | {"update": ["s[i] = p[i]"]})
    arguments = ("run", "node.json", "-w", "w.npz", "-i", "stereo.wav", "-o", "y.wav", *REFERENCE)
    assert "--frame 3" in cli(*arguments).err
    assert cli(*arguments, "--frame", 3).code == 0
    assert_array_equal(sf.read("y.wav")[0], STEREO * np.resize(W, 200)[:, None])


def test_an_array_goes_beside_audio():
    node = SUMS | {"in": ["xs", "gain"], "inputs": ["x[i]", "w[i]"], "weights": {}}
    saved("node.json", node | {"index": {"i": 1}, "update": ["s[i] = p[i]"]})
    np.save("gain.npy", np.arange(200))
    arguments = ("run", "node.json", "-i", "xs=stereo.wav", "-i", "gain.npy", "-o", "y.npy")
    assert cli(*arguments, *REFERENCE).code == 0
    assert_array_equal(np.load("y.npy")[..., 0], STEREO.T * np.arange(200))
    np.save("gain.npy", np.arange(199))
    assert "same number of tokens" in cli(*arguments).err
    assert "one sample rate" in cli(*arguments[:4], "-i", "gain=mono.flac").err


def test_a_wav_file_whose_header_is_wrong():
    whole = Path("stereo.wav").read_bytes()
    for content, code, words in [
        (whole[:40] + b"\xff" * 4 + whole[44:], 0, "200 tokens"),  # written to a pipe
        (whole[:-40], 0, "cut off; the 190 samples"),
        (whole[:40] + b"\0" * 4 + whole[44:], 1, "states no length"),
    ]:
        Path("odd.wav").write_bytes(content)
        result = run("-i", "odd.wav")
        assert result.code == code and words in (result.err or result.out)


def test_clipping_is_reported():
    np.savez("sos.npz", sos=[[8, 0, 0, 1, 0, 0]])
    result = run("-i", "mono.flac", "-o", "y.wav", "--encoding", "pcm_16")
    assert f"{(np.abs(STEREO[:, 0]) > 1 / 8).sum()} samples" in result.err
    assert_allclose(sf.read("y.wav")[0], np.clip(8 * STEREO[:, 0], -1, 1), atol=2**-15)


def test_a_long_file_is_never_whole_in_memory():
    long = np.resize(STEREO[:, 0], 2**22).astype(np.float32)
    sf.write("long.wav", long, 48000)
    arguments = ("run", "biquad", "-w", "sos.npz", "-o", "y.wav", "-i")
    assert cli(*arguments, "mono.flac").code == 0  # compiles
    tracemalloc.start()
    assert cli(*arguments, "long.wav").code == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < long.nbytes / 3
    assert np.abs(sf.read("y.wav")[0] - signal.sosfilt(SOS, long)).max() < 1e-6


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-i", "cut.flac", "-o", "y.wav"], "cut-off or corrupted audio"),
        (["--tokens", "3", "-o", "y.wav"], "needs --rate"),
        (["-i", "mono.flac", "-o", "y.flac", "--encoding", "FLOAT"], "no encoding FLOAT"),
        (["-i", "mono.flac", "-o", "y.flac", "--batch", "9"], "up to 8 channels"),
        (["-i", "mono.flac", "-o", "y.npy", "--rate", "8000"], "need a .wav"),
        (["-i", "mono.flac", "-o", "y.mp3"], "must end in .wav, .flac"),
        (["-i", "mono.flac", "--set", "channels=3"], "rule 34"),
        (["-i", "stereo.wav", "--batch", "3"], "streams at once"),
    ],
)
def test_refusals_write_nothing(arguments, words):
    Path("cut.flac").write_bytes(Path("mono.flac").read_bytes()[:-90])
    before = sorted(os.listdir())
    code, out, err = run(*arguments)
    assert (code, out) == (1, "") and words in err
    assert sorted(os.listdir()) == before


def test_without_soundfile_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert "pip install soundfile" in run("-i", "mono.flac").err
