"""The cells between samples and spectra, held to NumPy, SciPy and librosa."""

import numpy as np
import pytest

import recir
from recir import cells


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def rows_of(node, x, backend="reference", weights=None):
    layer = recir.compile(node, backend).bind(weights)
    return layer.run(layer.init(), x)


def assert_near(found, expected, tolerance=1e-6):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


# Each radix, odd lengths, primes that take a sum, and those that take a convolution.
@pytest.mark.parametrize("size", [*range(1, 19), 30, 77, 127, 131, 262, 320, 400, 512, 960, 5003])
def test_transforms_are_those_of_numpy(size):
    x, bins = noise(2, size), noise(2, size // 2 * 2 + 2)
    spectra = rows_of(cells.rfft(size=size), x).view(np.complex64)
    assert_near(spectra, np.fft.rfft(x.astype(float)))
    assert not spectra[:, 0].imag.any() and (size % 2 or not spectra[:, -1].imag.any())
    expected = np.fft.irfft(bins.view(np.complex64).astype(complex), size)
    assert_near(rows_of(cells.irfft(size=size), bins), expected)


@pytest.mark.parametrize(("name", "size"), [("rfft", 400), ("irfft", 84)])
def test_a_transform_has_the_same_bits_on_both_backends(name, size):
    node = cells.get(name, size=size)
    _, (x,) = cells.example_data(name, tokens=3, size=size)
    assert rows_of(node, x, "numba").tobytes() == rows_of(node, x).tobytes()


@pytest.mark.parametrize("name", ["rfft", "irfft"])
@pytest.mark.parametrize("size", [400, 512, 960])
def test_no_loop_of_a_transform_takes_one_element_at_a_time(name, size):
    assert "gather" not in recir.compile(cells.get(name, size=size)).source("step")


def test_the_gradient_of_a_transform_is_its_adjoint():
    layer, dy = recir.compile(cells.rfft(size=24)).bind(), noise(2, 26)
    _, _, pullback = layer.vjp(None, noise(2, 24))
    expected = 24 * np.fft.ifft(dy.view(np.complex64), 24).real
    assert_near(pullback(dy).inputs[0], expected)


def window_of(name, size):
    if name in ("none", "given"):
        return np.ones(size) if name == "none" else noise(size)
    shape = pytest.importorskip("scipy.signal").get_window(name.removeprefix("sqrt_"), size)
    return np.sqrt(shape) if name == "sqrt_hann" else shape


FRAMINGS = [(8, 4, "none"), (25, 10, "hann"), (16, 3, "sqrt_hann"), (6, 6, "hamming")]
FRAMINGS += [(3, 5, "given")]


@pytest.mark.parametrize(("size", "hop", "name"), FRAMINGS)
def test_frames_end_with_their_token(size, hop, name):
    x, window = noise(9, hop), window_of(name, size)
    padded = np.pad(x.ravel(), (size, 0))
    expected = np.lib.stride_tricks.sliding_window_view(padded, size)[hop::hop] * window
    node = cells.frames(size=size, hop=hop, window=name)
    assert_near(rows_of(node, x, weights={"window": window}), expected)


@pytest.mark.parametrize(("size", "hop", "name"), FRAMINGS)
def test_overlap_add_starts_each_frame_at_its_token(size, hop, name):
    x, window, expected = noise(9, size), window_of(name, size), np.zeros(9 * hop + size)
    for token, frame in enumerate(x):
        expected[token * hop :][:size] += frame * window
    node = cells.overlap_add(size=size, hop=hop, window=name)
    assert_near(rows_of(node, x, weights={"window": window}).ravel(), expected[: 9 * hop])


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"size": 400, "bands": 40, "low": 20, "high": 7600, "scale": "htk", "norm": False},
        {"size": 63, "bands": 30, "rate": 22050, "low": 1200},
    ],
)
def test_mel_is_the_bank_of_librosa_and_skips_its_zeros(given):
    filters = pytest.importorskip("librosa.filters")
    options = cells.default_sizes("mel") | cells.default_options("mel") | given
    bank = filters.mel(
        sr=options["rate"],
        n_fft=options["size"],
        n_mels=options["bands"],
        fmin=options["low"],
        fmax=options["high"] or None,
        htk=options["scale"] == "htk",
        dtype=float,
    )
    if not options["norm"]:  # librosa's `norm=None` takes many seconds to import
        edges = pytest.importorskip("librosa").mel_frequencies(42, fmin=20, fmax=7600, htk=True)
        bank *= (edges[2:] - edges[:-2])[:, None] / 2
    x = noise(3, 2 * bank.shape[1])
    magnitudes = np.abs(x.view(np.complex64))
    assert_near(rows_of(cells.mel(**given), x), magnitudes**2 @ bank.T)
    expected = np.log(np.maximum(magnitudes @ bank.T, 1e-10))
    assert_near(rows_of(cells.mel(**given, of="magnitude", log=True), x), expected)
    spoilt = np.where(np.eye(bank.shape[1]), np.nan, 1)
    assert np.array_equal(np.isnan(rows_of(cells.mel(**given, of="bins"), spoilt)), bank.T > 1e-9)


@pytest.mark.parametrize(
    ("up", "down", "size"),
    [(1, 3, 0), (1, 3, 48), (3, 1, 5), (2, 3, 6), (48000, 44100, 0), (160, 441, 0), (2, 2, 4)],
)
def test_resample_is_that_of_scipy_after_its_latency(up, down, size):
    signal = pytest.importorskip("scipy.signal")
    layer = recir.compile(cells.resample(up=up, down=down, size=size), "reference").bind()
    x, late = noise(layer.latency + 14, *layer.recurrence.input_widths), layer.latency
    rows = layer.run(layer.init(), x)
    expected = signal.resample_poly(x.ravel().astype(float), up, down).reshape(len(x), -1)
    assert not rows[:late].any()
    assert_near(rows[late:], expected[:14])


@pytest.mark.parametrize(
    ("name", "given", "text"),
    [
        ("rfft", {"size": 2**20 + 1}, "limit is 1,048,576"),
        ("frames", {"window": "han"}, "hann"),
        ("mel", {"high": 9000}, "0 < 9000 <= 8000 Hz"),
        ("mel", {"bands": 513}, "limit of 512"),
        ("resample", {"size": 160}, "multiple of 3"),
        ("resample", {"up": 44101, "down": 48000}, "up to 2048"),
    ],
)
def test_refusals_name_their_cause(name, given, text):
    with pytest.raises(recir.RecirError, match=text):
        cells.get(name, **given)
