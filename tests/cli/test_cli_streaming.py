"""`recir run` with overlapping frames, held inputs and a latency."""

from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, cli, saved
from numpy.testing import assert_array_equal

import recir

sf = pytest.importorskip("soundfile")

SAMPLES = np.float32(np.random.default_rng(0).integers(-8000, 8000, (203, 2)) / 2**15)
MONO = SAMPLES[:, 0]
PLAIN = {"dialect": "recir-1", "in": ["x"], "index": {"i": 5}, "inputs": ["x[i]"]}
PLAIN |= {"readout": "y[i] = x[i]"}
KNOB = {"dialect": "recir-1", "in": ["gain", "x"], "index": {"g": 2}, "inputs": ["gain[g]", "x[]"]}
KNOB |= {"readout": "y[] = gain[0] * x[] + gain[1]"}
# Its row is the gain times the sample after the next, two tokens late.
AHEAD = {"dialect": "recir-1", "in": ["x", "gain"], "index": {}, "inputs": ["x[]", "gain[]"]}
AHEAD |= {"update": ["n[] = n[] + 1"], "readout": "y[] = where(n[] - 2, gain[] * (x[] + 1), 0)"}
AHEAD |= {"_latency": 2}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sf.write("stereo.wav", SAMPLES, 8000)
    sf.write("mono.wav", MONO, 8000)
    np.save("mono.npy", MONO)


def run(node, *arguments):
    return cli("run", saved("node.json", node), *arguments, *REFERENCE)


def rows(node, *arguments):
    result = run(node, *arguments, "-o", "y.npy")
    assert result[::2] == (0, "")
    return np.load("y.npy")


def frames(signal, size, hop):
    padded = np.pad(signal, (size - hop, -len(signal) % hop))
    return np.lib.stride_tricks.sliding_window_view(padded, size)[::hop]


@pytest.mark.parametrize("hop", [1, 2, 5])
def test_a_hop_makes_frames_that_overlap(hop):
    assert_array_equal(rows(PLAIN, "-i", "mono.wav", "--hop", hop), frames(MONO, 5, hop))
    streams = [frames(channel, 5, hop) for channel in SAMPLES.T]
    assert_array_equal(rows(PLAIN, "-i", "stereo.wav", "--hop", hop), streams)


def test_a_hop_writes_audio_only_from_rows_of_new_samples():
    newest = PLAIN | {"index": {"i": 5, "o": 2}, "readout": "y[o] = x[o + 3]"}
    assert run(newest, "-i", "stereo.wav", "--hop", 2, "-o", "y.wav").code == 0
    assert_array_equal(sf.read("y.wav")[0], SAMPLES)
    assert "that many new samples" in run(PLAIN, "-i", "mono.wav", "--hop", 1, "-o", "y.wav").err


def test_a_hop_that_cannot_be_right_is_refused():
    assert "would skip samples" in run(PLAIN, "-i", "mono.wav", "--hop", 6).err
    assert "needs audio" in run(PLAIN, "-i", "mono.npy", "--hop", 2).err
    summing = PLAIN | {"update": ["s[i] = s[i] + x[i]"]}
    assert run(summing, "-i", "mono.wav", "--hop", 1, "--state-out", "s.safetensors").code == 0
    resumed = run(summing, "-i", "mono.wav", "--hop", 1, "--state-in", "s.safetensors")
    assert "the last 4 samples" in resumed.err
    # Without a state of its own, a node ends where it started, and still needs those samples.
    assert run(PLAIN, "-i", "mono.wav", "--hop", 1, "--state-out", "p.safetensors").code == 0
    resumed = run(PLAIN, "-i", "mono.wav", "--hop", 1, "--state-in", "p.safetensors")
    assert "the last 4 samples" in resumed.err


@pytest.mark.parametrize("given", ["mono.wav", "mono.npy"])
def test_an_input_is_held_at_a_number_or_a_row(given):
    assert_array_equal(rows(KNOB, "-i", given, "--hold", "gain=2")[:, 0], 2 * MONO + 2)
    assert_array_equal(rows(KNOB, "-i", given, "--hold", "gain=-2,1")[:, 0], 1 - 2 * MONO)
    assert rows(KNOB, "-i", given, "--hold", "gain=2", "--batch", 3).shape == (3, 203, 1)


def test_an_input_is_held_beside_generated_data():
    assert_array_equal(rows(KNOB, "--tokens", 4, "--hold", "gain=0,7"), [[7]] * 4)


@pytest.mark.parametrize(
    ("holds", "words"),
    [
        (["gian=1"], "did you mean 'gain'"),
        (["gain=1,2,3"], "3 numbers for 'gain', which takes 2"),
        (["gain=1", "gain=2"], "given already"),
        (["gain=1e60"], "float32"),
        (["gain=1", "x=1"], "none is left"),
    ],
)
def test_a_hold_that_does_not_fit_is_refused(holds, words):
    result = run(KNOB, "-i", "mono.npy", *(f"--hold={hold}" for hold in holds))
    assert result.code == 1 and words in result.err


def ahead(signal):
    return 3 * (np.append(signal[2:], np.float32([0, 0])) + 1)


def test_the_delay_is_taken_out_of_every_kind_of_file():
    held = "--hold", "gain=3"
    assert_array_equal(rows(AHEAD, "-i", "mono.npy", *held)[:, 0], ahead(MONO))
    assert run(AHEAD, "-i", "stereo.wav", *held, "-o", "y.wav").code == 0
    assert_array_equal(sf.read("y.wav", dtype="float32")[0].T, [*map(ahead, SAMPLES.T)])
    Path("x.csv").write_text("day,x\nMon,1\nTue,2\nWed,4\n")
    assert run(AHEAD, "-i", "x.csv", *held, "--keep", "day", "-o", "y.csv").code == 0
    assert Path("y.csv").read_text().split()[1:] == ["Mon,15.0", "Tue,3.0", "Wed,3.0"]


def test_each_stream_is_flushed_at_its_own_end():
    found = rows(AHEAD, "-i", "stereo.wav", "--hold", "gain=3", "--lengths", "203,70")[..., 0]
    assert_array_equal(found, [ahead(MONO), np.pad(ahead(SAMPLES[:70, 1]), (0, 133))])


def test_the_files_of_resumed_runs_join_up():
    state, parts = "s.safetensors", []
    options = [["--state-out", state], ["--state-in", state, "--state-out", state]]
    for part, own in zip(np.split(MONO, [70, 71]), [*options, ["--state-in", state]], strict=True):
        np.save("part.npy", part)
        parts.append(rows(AHEAD, "-i", "part.npy", "--hold", "gain=3", *own))
    assert_array_equal(np.concatenate(parts)[:, 0], ahead(MONO))
    early = run(AHEAD, "-i", "mono.npy", "--hold", "gain=3", "--tokens", 1, *options[0])
    assert "within the model's latency" in early.err


def test_a_state_that_would_pass_for_a_fresh_one_is_not_saved():
    late = {"in": ["x"], "index": {"c": 1}, "inputs": ["x[c]"], "_latency": 1}
    late |= {"update": ["a[c] = x[c]", "b[c] = a[c]"], "readout": "y[c] = b[c]"}
    np.save("fades.npy", [1.0, 0, 0])
    result = run(late, "-i", "fades.npy", "-o", "y.npy", "--state-out", "s.safetensors")
    assert "ends in the initial state" in result.err and not list(Path().glob("[sy].*"))
    np.save("silence.npy", np.zeros((200, 3)))
    silent = "-i", "silence.npy", "--state-out", "s.safetensors"
    assert cli("run", "resample", *silent, *REFERENCE).code == 0


def test_a_node_that_states_its_frames_needs_no_options():
    doubling = PLAIN | {
        "index": {"i": 5, "o": 10},
        "readout": "y[o] = x[o / 2]",
        "_frames": [5, 10],
    }
    assert run(doubling, "-i", "stereo.wav", "-o", "y.wav")[::2] == (0, "")
    samples, rate = sf.read("y.wav")
    assert rate == 16000
    assert_array_equal(samples, SAMPLES.repeat(2, 0))


def framing(size, hop):
    """The window keeps one hop from the middle of each frame, so the signal is only delayed."""
    cut = recir.compile(recir.cells.frames(size=size, hop=hop, window="given"), "reference")
    window = np.roll(np.arange(size) < hop, (size - hop) // 2)
    layer = recir.chain([cut.bind({"window": window}), recir.cells.overlap_add(size=size, hop=hop)])
    layer.save("framing.safetensors")
    return "run", "framing.safetensors", *REFERENCE


@pytest.mark.parametrize(("size", "hop"), [(4, 2), (8, 2), (7, 3), (5, 4), (5, 2), (3, 3)])
def test_frames_that_are_added_up_again_line_up_with_the_recording(size, hop):
    assert cli(*framing(size, hop), "-i", "stereo.wav", "-o", "y.wav")[::2] == (0, "")
    assert_array_equal(sf.read("y.wav")[0], SAMPLES)


def test_a_latency_of_part_of_a_token_ends_with_each_stream_and_is_not_resumed():
    command = *framing(5, 2), "-i", "stereo.wav", "-o", "y.wav"
    assert cli(*command, "--lengths", "102,70").code == 0
    assert_array_equal(sf.read("y.wav")[0].T, [MONO, np.pad(SAMPLES[:140, 1], (0, 63))])
    assert "would not join up" in cli(*command, "--tokens", 9, "--state-out", "s.safetensors").err
