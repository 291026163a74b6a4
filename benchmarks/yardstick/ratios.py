"""recir's speed-ups: the fastest rival's time over recir's, within one run."""

from statistics import geometric_mean
from typing import NamedTuple

from .peers import PEERS
from .timing import Results
from .workloads import TOKENS

LIBRARIES = tuple(name for name, peer in PEERS.items() if peer.kind == "library")
C_LOOPS = tuple(name for name, peer in PEERS.items() if peer.kind == "c")

# This one is so small that it measures the cost of a call, and so stays out of the means.
CALL_COST = "ema"
MEAN = "geometric mean"


class Comparison(NamedTuple):
    title: str
    ours: str
    rivals: tuple[str, ...]
    tokens: int
    only: str | None = None  # the one workload that it is about


COMPARISONS = (
    Comparison("step vs best library", "recir", LIBRARIES, 1),
    Comparison("step vs best C", "recir", C_LOOPS, 1),
    Comparison("prefill vs best library", "recir", LIBRARIES, TOKENS),
    Comparison("cold step vs warm", "recir_cold", ("recir",), 1),
    Comparison("cold step vs ggml", "recir_cold", ("ggml_cold",), 1),
    Comparison("cold step vs C", "recir_cold", ("c_fast_cold",), 1),
    Comparison("step vs torch", "recir", ("torch",), 1, only=CALL_COST),
    Comparison("recir_buffers vs c", "recir_buffers", ("c",), 1),
    *(
        Comparison(f"{compiler} {form} vs JIT", f"recir_{compiler}", ("recir",), tokens)
        for compiler in ("gcc", "clang")
        for form, tokens in (("step", 1), ("prefill", TOKENS))
    ),
)


def speed_ups(results: Results) -> dict[str, dict[str, float]]:
    """For each comparison whose peers ran, the ratio on each workload and their mean."""
    table = {}
    for comparison in COMPARISONS:
        ratios = {}
        for name in results.workloads:
            ours = results.fastest(name, comparison.tokens, [comparison.ours])
            rival = results.fastest(name, comparison.tokens, comparison.rivals)
            if ours and rival and comparison.only in (None, name):
                ratios[name] = rival[0] / ours[0]
        if averaged := [ratio for name, ratio in ratios.items() if name != CALL_COST]:
            ratios[MEAN] = geometric_mean(averaged)
        if ratios:
            table[comparison.title] = ratios
    return table
