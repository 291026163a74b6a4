"""The cells `rfft` and `irfft` against kissfft and NumPy. It needs Debian's libkissfft-dev."""

import argparse
import ctypes
from functools import partial
from pathlib import Path

import numpy as np

import recir
from benchmarks.measuring import (
    Exported,
    WrongResult,
    aligned,
    c_library,
    cpu_name,
    pin,
    pointer,
    timed,
)
from benchmarks.yardstick.report import table_text

_ROWS = 64


def compared(name: str, size: int) -> list[str]:
    """Every side takes the same rows in one call, so no call's overhead counts."""
    samples = aligned(np.random.default_rng(0).standard_normal((_ROWS, size)))
    spectra = aligned(np.fft.rfft(samples).view(np.float32))
    is_inverse = name == "irfft"
    x, expected = (spectra, samples) if is_inverse else (samples, spectra)
    outs = [aligned(np.zeros_like(expected)) for _ in range(4)]
    layer = recir.compile(recir.cells.get(name, size=size)).bind()
    exported = Exported(layer, "gcc")
    ctypes.CDLL("libkissfft-float.so", ctypes.RTLD_GLOBAL)
    kiss = c_library(Path(__file__).with_name("fft_kiss.c"), "-O2")
    kiss.plan.restype = ctypes.c_void_p
    plan = ctypes.c_void_p(kiss.plan(size, is_inverse))
    if is_inverse:
        by_numpy = partial(np.fft.irfft, x.view(np.complex64), size, out=outs[3])
    else:
        by_numpy = partial(np.fft.rfft, x, out=outs[3].view(np.complex64))
    times = timed(
        partial(layer.run, layer.init(), x, out=outs[0]),
        exported.call(exported.init(), [x], outs[1]),
        partial(getattr(kiss, name), plan, pointer(x), pointer(outs[2]), size, _ROWS),
        by_numpy,
    )
    outs[2] /= size if is_inverse else 1
    if any(np.abs(out - expected).max() > 2e-6 * np.abs(expected).max() for out in outs):
        raise WrongResult(f"{name} of {size}")
    jit, _, by_kiss, by_numpy = times
    ratios = f"{by_kiss / jit:.1f}x", f"{by_numpy / jit:.1f}x"
    return [f"{name} {size}", *(f"{1000 * time / _ROWS:.0f}" for time in times), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[400, 512, 960], help="even ones")
    parser.add_argument("--markdown", action="store_true")
    args = parser.parse_args()
    pin()
    np.empty(2**21)  # after freeing this, glibc keeps NumPy's temporaries mapped between calls
    titles = ["ns a transform", "recir", "exported", "kissfft", "NumPy"]
    rows = [compared(name, size) for name in ("rfft", "irfft") for size in args.sizes]
    print(table_text([[*titles, "over kissfft", "over NumPy"], *rows], args.markdown))
    print(f"\nCPU: {cpu_name()}")


if __name__ == "__main__":
    main()
