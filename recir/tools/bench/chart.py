"""A chart of latency against size."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recir.errors import UsageError, missing_extra
from recir.formats.atomic import atomic_file
from recir.formats.text import printable
from recir.tools.bench.measurement import Measurement

_PANELS = {
    "step_median_us": "Step, median",
    "prefill_us_per_token": "Prefill",
    "grad_us_per_token": "Forward and backward",
}


class Chart:
    """Made before the sweep, so that a wrong name or a missing matplotlib costs no time."""

    def __init__(self, path: str) -> None:
        self._path, self._format = path, Path(path).suffix.lower().removeprefix(".")
        if self._format not in ("png", "svg", "pdf"):
            raise UsageError(f"cannot write {path}: its name must end in .png, .svg or .pdf")
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise missing_extra("matplotlib", "plot") from None
        self._figure = Figure(layout="constrained")

    def save(self, measurements: Sequence[Measurement], swept: Sequence[str]) -> None:
        """The first swept size runs along the axis, and each setting of the others is a line."""
        along, *others = swept
        lines: dict[str, list[Measurement]] = {}
        for found in sorted(measurements, key=lambda m: [m.sizes[n] for n in (*others, along)]):
            lines.setdefault(", ".join(f"{n}={found.sizes[n]}" for n in others), []).append(found)
        first, figure = measurements[0], self._figure
        panels = {key: title for key, title in _PANELS.items() if getattr(first, key) is not None}
        figure.set_size_inches(4.5 * len(panels), 3.8)
        figure.suptitle(printable(first.name), parse_math=False)
        all_axes = figure.subplots(1, len(panels), sharey=True)
        for axes, (key, title) in zip(all_axes, panels.items(), strict=True):
            for label, line in lines.items():
                times = [getattr(found, key) for found in line]
                axes.plot([found.sizes[along] for found in line], times, marker="o", label=label)
            axes.set(title=title, xlabel=along)
            _scale(axes, sorted({found.sizes[along] for found in measurements}))
        all_axes[0].set_ylabel("microseconds a token")
        if others:
            all_axes[0].legend()
        with atomic_file(self._path) as file:
            figure.savefig(file, format=self._format, dpi=130)


def _scale(axes: Any, sizes: list[int]) -> None:
    """Logarithmic both ways, so that linear growth is a straight line, with plain labels."""
    from matplotlib import ticker

    axes.set(xscale="log", yscale="log")
    axes.set_xticks(sizes, map(str, sizes))
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
