"""The page of docs/run-in-a-web-page.md, and the script's other promises, in headless Chromium."""

import re
import shlex
import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from browser import CHROMIUM, result_of
from exported import TOOLCHAINS
from nodes import node_of

import recir

pytestmark = pytest.mark.skipif(
    not CHROMIUM or bool(TOOLCHAINS["web"].lacks), reason="needs chromium, clang and lld"
)

MANUAL = Path(__file__).parents[2] / "docs" / "run-in-a-web-page.md"
RATE = 16000
# Tokens of 48 samples, which do not divide a quantum, with a knob, a second output and a guard.
KNOB = '"gain"</script>$'
METER = node_of(
    {"t": 48},
    ["x[t]", "gain[]"],
    ["peak[] = max(peak[], maxof(t, x[t]))"],
    ["y[t] = w[t] * gain[] * x[t]", "loudest[] = peak[]"],
    let=["fits[] = 100 - gain[]"],
    weights={"w[t]": "w"},
) | {"dialect": "recir-2", "in": ["x", KNOB], "guards": {"fits": "too loud"}, "_latency": 2}
# Three samples of two channels in, and of three channels out.
MIXER = node_of(
    {"t": 3, "c": 2, "k": 3}, ["x[t,c]"], ["s[t,k] = x[t,k] - x[t,k - 1]"], "y[t,k] = s[t,k]"
)
MIXER["_frames"] = [3, 3]

# It uses the page as a person would, and listens to what the page plays.
SCRIPT = """
    const bytes = async (name) => (await fetch(name)).arrayBuffer();
    const shows = async (text) => {
      while (document.getElementById("status").textContent !== text)
        await new Promise((resolve) => setTimeout(resolve, 20));
    };
    const bits = (floats) => [...new Uint32Array(floats.buffer)];
    const refusal = async (act) => { try { await act(); } catch (error) { return error.message; } };
    const found = {}, start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function () {
      if (this.context instanceof AudioContext) found.played = bits(this.buffer.getChannelData(0));
      start.call(this);
    };
    const picked = new DataTransfer(), file = document.getElementById("file");
    picked.items.add(new File([await bytes("noisy.wav")], "noisy.wav"));
    file.files = picked.files;
    file.dispatchEvent(new Event("change"));
    await shows("Playing");
    document.getElementById("live").click();
    await shows("Listening");

    const offline = (sampleRate) => new OfflineAudioContext({ length: 1024, sampleRate });
    const denoise = await import("./denoise.js"), meter = await import("./meter.js");
    found.rate = await refusal(() => denoise.createNode(offline(48000)));
    found.block = await refusal(() => meter.createNode(offline(8000), { weights: "noisy.wav" }));
    const files = await meter.load(), damaged = new Uint8Array(files.weights.slice());
    damaged[100] ^= 1;
    found.damaged = await refusal(() => new meter.Stream({ ...files, weights: damaged.buffer }));
    found.stale = await refusal(() => denoise.createNode(offline(16000), { wasm: "meter.wasm" }));
    const changed = await import("./changed/meter.js");
    found.selftest = await refusal(() => changed.createNode(offline(8000)));
    const stream = new meter.Stream(files);
    stream.inputs[1][0] = 101;
    found.guard = await refusal(() => stream.run(1));

    const context = offline(16000);
    const buffer = await context.decodeAudioData(await bytes("noisy.wav"));
    const node = await meter.createNode(context, { weights: "second/meter.weights" });
    const gain = node.parameters.get(meter.about.inputs[1].name);
    gain.setValueAtTime(2, 0).setValueAtTime(3, 500 / 16000);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(node).connect(context.destination);
    source.start();
    found.rows = [];
    const posted = new Promise((resolve) => (node.port.onmessage = ({ data }) => {
      if (found.rows.push(...bits(data)) === 21 * 49) resolve();
    }));
    found.metered = bits((await context.startRendering()).getChannelData(0));
    await posted;

    const wide = new OfflineAudioContext(3, 256, 8000), stereo = wide.createBuffer(2, 256, 8000);
    for (const c of [0, 1])
      stereo.getChannelData(c).forEach((_, t, xs) => (xs[t] = t * (3 * c + 1)));
    const ramps = new AudioBufferSourceNode(wide, { buffer: stereo });
    await meter.createNode(wide); // another export with the mixer's name
    const mixer = await (await import("./mixer/meter.js")).createNode(wide);
    ramps.connect(mixer).connect(wide.destination);
    ramps.start();
    const mixed = await wide.startRendering();
    found.mixed = [0, 1, 2].map((c) => [...mixed.getChannelData(c)]);
    return { ...found, latency: node.latency };
"""


def floats(bits):
    return np.uint32(bits).view(np.float32)


def interpreted(layer, *inputs):
    reference = recir.compile(layer.recurrence.node, "reference").bind(layer.weights)
    return reference.run(reference.init(), *inputs)


@pytest.fixture(scope="module")
def signals():
    """Bursts of a chord, and the same in noise."""
    t = np.arange(3 * RATE) / RATE
    clean = sum(np.sin(2 * np.pi * hertz * t) for hertz in (220, 330, 550)) * (t % 0.5 > 0.3) / 5
    return clean, np.float32(clean + np.random.default_rng(0).normal(0, 0.05, len(t)))


@pytest.fixture(scope="module")
def visit(tmp_path_factory, signals):
    """The page's layer, a second capture of the meter, and what the browser found."""
    soundfile = pytest.importorskip("soundfile")
    text = MANUAL.read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S))
    with chdir(tmp_path_factory.mktemp("web")):
        exec(blocks["python"], example := {})
        first, second = (recir.compile(METER).bind({"w": np.arange(48) + n}) for n in (0, 1))
        first.export("site", "meter", weights="external", target="wasm")
        second.export("site/second", "meter", weights="external", target="wasm")
        recir.compile(MIXER).bind().export("site/mixer", "meter", target="wasm")
        # As if the compiler had got its model wrong.
        source = first.export("site/changed", "meter", weights="external", target="wasm")[1]
        source.write_text(source.read_text().replace("rc_u32 crc = ~0u;", "rc_u32 crc = 0;"))
        for name in ("denoise", "meter", "mixer/meter", "changed/meter"):
            subprocess.run(shlex.split(blocks["sh"].replace("denoise", name)), check=True)
        soundfile.write("site/noisy.wav", signals[1], RATE, "FLOAT")
        return (
            example["denoiser"],
            second,
            result_of(Path("site").absolute(), blocks["html"], SCRIPT),
        )


def test_the_page_plays_pythons_bits_with_less_noise(visit, signals):
    (denoiser, _, found), (clean, noisy) = visit, signals
    hops = noisy[: len(noisy) // 256 * 256].reshape(-1, 256)
    wanted = interpreted(denoiser, hops, np.full((len(hops), 1), 4)).ravel()
    played = floats(found["played"])
    assert np.array_equal(played, np.pad(wanted, (128, 0)))

    late = 128 + 256
    before, after = (noisy - clean)[RATE:], (played[late:] - clean[:-late])[RATE:]
    assert 10 * np.log10(np.mean(before**2) / np.mean(after**2)) > 6


def test_quanta_are_gathered_into_tokens(visit, signals):
    _, meter, found = visit
    gains = np.where(np.arange(47, 1024, 48) < 500, 2, 3)[:, None]
    wanted = interpreted(meter, signals[1][: 21 * 48].reshape(21, 48), gains)
    assert np.array_equal(floats(found["rows"]), wanted.ravel())
    assert np.array_equal(floats(found["metered"]), np.pad(wanted[:, :48].ravel(), (32, 0))[:1024])
    assert found["latency"] == 32 + 2 * 48


def test_channels_lie_side_by_side_in_a_token(visit):
    late = np.maximum(np.arange(256) - 2, 0)
    assert np.array_equal(visit[2]["mixed"], [late, 3 * late, -4 * late])


def test_the_script_names_what_is_wrong(visit):
    assert [
        visit[2][what] for what in ("rate", "block", "damaged", "stale", "selftest", "guard")
    ] == [
        "denoise needs 16000 Hz, not 48000",
        "these weights are not a block for meter.wasm",
        "these weights are damaged",
        "denoise.wasm is from another export than denoise.js; build it again",
        "the self-test of meter.wasm gives 8",
        "too loud",
    ]
