"""A chart of recir against the best library and the best C, for a step and for a prefill."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .ratios import C_LOOPS, LIBRARIES
from .report import figure
from .timing import Results
from .workloads import TOKENS

_SERIES = (
    ("recir", ("recir",), "#0072b2"),
    ("best library", LIBRARIES, "#e69f00"),
    ("best C", C_LOOPS, "#808080"),
)
_BAR = 0.26  # of the height of a workload's row


def _panel(axes: Axes, results: Results, tokens: int, title: str) -> None:
    for row, name in enumerate(results.workloads):
        bars = [
            (place, *best, colour, len(peers) > 1)
            for place, (_, peers, colour) in enumerate(_SERIES, start=-1)
            if (best := results.fastest(name, tokens, peers))
        ]
        longest = max((bar[1] for bar in bars), default=0)
        for place, spent, peer, colour, several in bars:
            drawn = axes.barh(row + place * _BAR, spent / longest, _BAR * 0.92, color=colour)
            label = f"{figure(spent)}  {peer}" if several else figure(spent)
            axes.bar_label(drawn, [label], padding=4, size=9, weight=None if several else "bold")
    axes.set_yticks(range(len(results.workloads)), results.workloads, size=11)
    axes.set(xlim=(0, 1.28), ylim=(len(results.workloads) - 0.5, -0.5), xticks=[])
    axes.set_title(title, loc="left", weight="bold")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    chart = Figure(figsize=(11, 1.4 + 0.68 * len(results.workloads)), layout="constrained")
    step, prefill = chart.subplots(1, 2)
    _panel(step, results, 1, "Step")
    _panel(prefill, results, TOKENS, f"Prefill of {TOKENS} tokens")
    chart.suptitle(
        "Microseconds per token on one thread: shorter is faster\n"
        f"{results.cpu}; each workload has its own scale"
    )
    handles = [Patch(color=colour, label=label) for label, _, colour in _SERIES]
    chart.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    chart.savefig(path, dpi=110)
