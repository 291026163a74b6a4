"""Measurements for a person to read."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from recir.api.explain import LEGEND
from recir.cli.output import counted, figure, print_table, settings
from recir.tools.bench.measurement import Measurement
from recir.tools.bench.whole_model import ModelMeasurement

_MOST_PARTS = 40
_MARKS = re.compile(r"\((let|update|readout)")  # of a nest's title, and not of a label
_COMPILE_REMARKS = {
    "cold": "cold",
    "partly cached": "partly from the cache; --no-cache times a cold compile",
    "cached": "from the cache; --no-cache times a cold compile",
    "interpreted": "the reference backend compiles nothing",
}


def _percent(change: float) -> str:
    return f"{change:+.1%}"


def _size(count: int) -> str:
    return f"{figure(count / 2**20)} MiB" if count >= 2**20 else f"{figure(count / 2**10)} KiB"


def _times(ratio: float) -> str:
    return f"{figure(ratio)}x"


_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("step_median_us", "step us", figure),
    ("step_change", "change", _percent),
    ("step_p99_us", "p99 us", figure),
    ("prefill_us_per_token", "prefill us", figure),
    ("prefill_change", "change", _percent),
    ("grad_us_per_token", "grad us", figure),
    ("reference_ratio", "vs reference", _times),
    ("compile_s", "compile s", figure),
]


def title(found: Measurement) -> str:
    return f"{found.name} {settings(found.sizes)}".rstrip()


def print_each(measurements: Sequence[Measurement]) -> None:
    for number, found in enumerate(measurements):
        if number:
            print()
        print(f"{title(found)}\n{_conditions(found)}")
        _print_lines(_lines(found))
        _print_profile(found, "where a step's time goes")


def print_model(found: ModelMeasurement) -> None:
    applications = counted(found.applications, "application")
    print(f"{found.name}: the whole model, {applications}, a vocabulary of {found.vocab}")
    print(_conditions(found))
    memory = f"{_size(found.state_bytes)} of state"
    if found.peak_resident_bytes is not None:
        memory = f"{_size(found.peak_resident_bytes)} at this process's peak, {memory}"
    loading = (
        f"{figure(found.load_s)} s to the first token ({_COMPILE_REMARKS[found.compile_from]})"
    )
    rates = [
        ("decode", found.decode_tokens_per_s, found.decode_change),
        ("prefill", found.prefill_tokens_per_s, found.prefill_change),
    ]
    lines = [(n, f"{figure(rate)} tokens a second{_since(c, ' in time')}") for n, rate, c in rates]
    _print_lines([("load", loading), *lines, ("memory", memory)])
    _print_profile(found, "where a token's time goes")


def print_sweep(measurements: Sequence[Measurement], swept: Sequence[str]) -> None:
    first = measurements[0]
    fixed = {name: size for name, size in first.sizes.items() if name not in swept}
    print(f"{first.name} {settings(fixed)}".rstrip())
    print(f"{_conditions(first)}; times are for one token")
    columns = [c for c in _COLUMNS if any(getattr(m, c[0]) is not None for m in measurements)]
    rows = [
        [str(found.sizes[name]) for name in swept]
        + ["" if (v := getattr(found, key)) is None else spell(v) for key, _, spell in columns]
        + [found.compile_from + (", loading numba" if found.compile_loaded_numba else "")]
        for found in measurements
    ]
    headers = [*swept, *(header for _, header, _ in columns), ""]
    print_table(headers, rows, words=[len(headers) - 1])
    for found in measurements:
        _print_profile(found, title(found))


def _print_lines(lines: list[tuple[str, str]]) -> None:
    for label, text in lines:
        print(f"  {label:<10} {text}")


def _since(change: float | None, unit: str = "") -> str:
    return "" if change is None else f", {_percent(change)}{unit} from the earlier run"


def _conditions(found: Measurement | ModelMeasurement) -> str:
    parts = [f"{found.backend} backend", found.data, counted(found.tokens, "token")]
    parts += [] if found.batch is None else [f"{counted(found.batch, 'stream')} at once"]
    return ", ".join([*parts, counted(found.threads, "thread")])


def _lines(found: Measurement) -> list[tuple[str, str]]:
    step = f"{figure(found.step_median_us)} us median, {figure(found.step_p99_us)} us p99"
    prefill = f"{figure(found.prefill_us_per_token)} us a token"
    first_step = f"{figure(found.compile_s)} s to the first step"
    first_step += ", loading numba included" if found.compile_loaded_numba else ""
    lines = [
        ("compile", f"{first_step} ({_COMPILE_REMARKS[found.compile_from]})"),
        ("step", step + _since(found.step_change)),
        ("prefill", prefill + _since(found.prefill_change)),
    ]
    if found.grad_us_per_token is not None and found.grad_ratio is not None:
        both = f"{figure(found.grad_us_per_token)} us a token forward and backward"
        lines.append(("gradient", f"{both}, {_times(found.grad_ratio)} the prefill"))
    if found.reference_step_us is not None and found.reference_ratio is not None:
        slow = f"{figure(found.reference_step_us)} us a step"
        lines.append(("reference", f"{slow}, {_times(found.reference_ratio)} as long"))
    return lines


def _print_profile(found: Measurement | ModelMeasurement, heading: str) -> None:
    if found.profile is None:
        return
    print(f"\n{heading}")
    shown = found.profile
    if len(shown) > _MOST_PARTS:
        shown = sorted(shown, key=lambda part: -part["share"])[:_MOST_PARTS]
    for part in shown:
        print(f"  {part['share']:>6.1%}  {textwrap.shorten(part['part'], 150, placeholder=' ...')}")
    if more := len(found.profile) - len(shown):
        rest = 1 - sum(part["share"] for part in shown)
        print(f"  {rest:>6.1%}  {counted(more, 'smaller part')}; --json lists them")
    if any(_MARKS.search(part["part"]) for part in shown):
        print(f"  ({LEGEND})")
