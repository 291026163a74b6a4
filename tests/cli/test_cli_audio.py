"""Signals and audio files in and out of `recir run`."""

import os
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, SUMS, W, cli, saved
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

sf = pytest.importorskip("soundfile")
signal = pytest.importorskip("scipy.signal")

SOS = signal.butter(2, 0.3, output="sos")
STEREO = np.random.default_rng(0).integers(-8000, 8000, (200, 2)) / 2**15
FILTERED = signal.sosfilt(SOS, STEREO, axis=0)
NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 60_000)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("sos.npz", sos=SOS)
    sf.write("stereo.wav", STEREO, 22050)
    sf.write("mono.flac", STEREO[:, 0], 16000)


def needs(suffix):
    if suffix.upper() not in sf.available_formats():
        pytest.skip(f"this libsndfile has no {suffix}")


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
        (whole[:-40], 1, "cut off after 190 samples"),
        (whole[:40] + b"\0" * 4 + whole[44:], 1, "states no length"),
    ]:
        Path("odd.wav").write_bytes(content)
        result = run("-i", "odd.wav")
        assert result.code == code and words in (result.err or result.out)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "w64", "rf64", "flac", "mp3", "nist"])
def test_a_file_that_is_cut_off_is_refused(suffix):
    needs(suffix)
    sf.write(path := Path(f"cut.{suffix}"), NOISE, 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    code, _, err = cli("run", "biquad", "-w", "sos.npz", "-i", path)
    assert code == 1 and re.search("cut.off", err)


@pytest.mark.parametrize(
    ("suffix", "encoding"),
    [("aiff", None), ("caf", None), ("ogg", None), ("mp3", None), ("wav", "GSM610")],
)
def test_any_format_of_libsndfile_is_read_as_it_decodes_in_one_piece(suffix, encoding):
    needs(suffix)
    sf.write(path := f"in.{suffix}", NOISE[:3000], 8000, encoding)
    with sf.SoundFile(path) as file:
        decoded = file.read(file.frames)
    assert run("-i", path, "-o", "y.npy")[::2] == (0, "")
    assert_allclose(np.load("y.npy")[:, 0], signal.sosfilt(SOS, decoded), atol=1e-6)


def test_an_mp3_file_is_not_cut_where_libsndfile_guesses_its_end():
    needs("mp3")
    sf.write("in.mp3", np.r_[NOISE, np.zeros(300_000)], 44100)
    whole = Path("in.mp3").read_bytes()
    Path("in.mp3").write_bytes(
        whole[whole.index(b"\xff\xfb", 4) :]
    )  # its first frame has the length
    assert sf.info("in.mp3").frames < 300_000
    assert "does not state its length" in run("-i", "in.mp3").err


@pytest.mark.parametrize(
    ("suffix", "encoding"),
    [("aif", "FLOAT"), ("caf", "FLOAT"), ("ogg", "VORBIS"), ("opus", "OPUS")],
)
def test_the_suffix_picks_the_format_that_is_written(suffix, encoding):
    assert run("-i", "mono.flac", "-o", f"y.{suffix}")[::2] == (0, "")
    found = sf.info(f"y.{suffix}")
    assert (found.subtype, found.frames, found.samplerate) == (encoding, 200, 16000)
    if encoding == "FLOAT":
        assert_allclose(sf.read(f"y.{suffix}")[0], FILTERED[:, 0], atol=1e-6)


def test_long_frames_are_written_as_vorbis():
    saved("node.json", SUMS | {"index": {"i": 2**16}, "weights": {}, "let": ["p[i] = x[i]"]})
    np.save("x.npy", np.zeros((48, 2**16), np.float32))
    written = ("-o", "y.ogg", "--rate", 8000, "--frame", 2**16)
    assert cli("run", "node.json", "-i", "x.npy", *written, *REFERENCE).code == 0
    assert sf.info("y.ogg").frames == 48 * 2**16


def test_samples_that_float32_cannot_hold_are_refused():
    sf.write("huge.wav", [0, 1e39], 8000, "DOUBLE")
    code, _, err = run("-i", "huge.wav")
    assert code == 1 and "huge.wav has" in err and "too large" in err


def test_a_state_that_would_take_a_frames_padding_is_refused():
    np.savez("w.npz", **{"blk.0.w": W})
    saved("node.json", SUMS)
    arguments = ("run", "node.json", "-w", "w.npz", "-i", "mono.flac", "--frame", 3, *REFERENCE)
    code, _, err = cli(*arguments, "-o", "y.wav", "--state-out", "state")
    assert code == 1 and "--tokens 66" in err and not {"y.wav", "state"} & set(os.listdir())
    for stop in ("--tokens", "--lengths"):
        assert cli(*arguments, stop, 66, "--state-out", "state").code == 0
        assert_allclose(load_file("state")["state.s"], W * STEREO[:198, 0].reshape(-1, 3).sum(0))


def test_audio_must_have_the_rate_that_the_model_was_told():
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1] x, float sr) => (float[1] y) { y = Div(x, sr) }""")
    onnx.save(model, "g.onnx")
    onnx.helper.set_model_props(model, {"sample_rate": "16000"})
    onnx.save(model, "tagged.onnx")
    told = ("--state", "none", "--constant", "sr=16000")
    assert cli("import", "g.onnx", *told, "-o", "imported").code == 0
    np.save("sr.npy", np.full(200, 16000))
    for node in [("g.onnx", *told), ["imported"], ("g.onnx", *told[:2], "-i", "sr.npy")]:
        code, _, err = cli("run", *node, "-i", "x=stereo.wav", *REFERENCE)
        assert code == 1 and "22050 Hz, and the model is set up for 16000 Hz" in err
        assert cli("run", *node, "-i", "x=mono.flac", "-o", "y.npy", *REFERENCE).code == 0
        assert_allclose(np.load("y.npy")[:, 0], STEREO[:, 0] / 16000, rtol=1e-6)
    tagged = ("tagged.onnx", *told[:3], "sr=1", "-i", "stereo.wav", *REFERENCE)
    assert "set up for 16000 Hz" in cli("run", *tagged).err


def test_samples_are_clipped_only_in_an_encoding_that_is_named():
    np.savez("sos.npz", sos=[[8, 0, 0, 1, 0, 0]])
    for out in ("y.flac", "y.ogg"):
        code, _, err = run("-i", "mono.flac", "-o", out)
        assert code == 1 and "--encoding" in err and not os.path.exists(out)
    np.save("nan.npy", [0, np.nan])
    assert "NaN" in run("-i", "nan.npy", "-o", "y.wav", "--rate", 8000, "--encoding", "PCM_16").err
    assert not os.path.exists("y.wav")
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
        (["-i", "mono.flac", "-o", "y.npy", "--rate", "8000"], "need an audio file"),
        (["-i", "mono.flac", "-o", "y.m4a"], "must end in .npy"),
        (["-i", "notes.txt"], "must end in .csv or .tsv; as audio, libsndfile cannot"),
        (["-i", "mono.flac", "--set", "channels=3"], "rule 34"),
        (["-i", "stereo.wav", "--batch", "3"], "streams at once"),
    ],
)
def test_refusals_write_nothing(arguments, words):
    Path("cut.flac").write_bytes(Path("mono.flac").read_bytes()[:-90])
    Path("notes.txt").write_text("a,b\n1,2\n")
    before = sorted(os.listdir())
    code, out, err = run(*arguments)
    assert (code, out) == (1, "") and words in err
    assert sorted(os.listdir()) == before


def test_without_soundfile_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert "pip install soundfile" in run("-i", "mono.flac").err
