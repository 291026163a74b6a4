"""The table of peers. Each module has `build(workload, tokens)`, giving a Runner or None."""

import importlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...measuring import STRICT
from ..runner import Absent, Runner, stacked
from ..workloads import Workload

COLD_LAYERS = 24


@dataclass(frozen=True)
class Peer:
    kind: Literal["recir", "library", "c", "floor", "cold"]
    module: str
    summary: str
    options: dict[str, Any] = field(default_factory=dict)
    by_default: bool = True
    program: str | None = None  # one that it runs, which its `version` and `build` are given
    layers: int = 1  # stepped in turn, each with its own weights and state

    @property
    def _programs(self) -> list[str]:
        return [self.program] if self.program else []

    def _import(self) -> Any:
        try:
            return importlib.import_module(f".{self.module}", __name__)
        except ModuleNotFoundError as error:
            raise Absent(f"{error.name} is not installed") from error

    def version(self) -> str:
        """Raises Absent if the peer cannot run here."""
        return self._import().version(*self._programs)

    def build(self, workload: Workload, tokens: int) -> Runner | None:
        """None where the peer has nothing for the workload, or for that many tokens."""
        if self.layers > 1:
            if tokens > 1:  # a prefill warms the cache for itself
                return None
            single = replace(self, layers=1)
            runners = [single.build(workload.copy(), 1) for _ in range(self.layers)]
            return stacked(runners) if all(runners) else None
        return self._import().build(workload, tokens, *self._programs, **self.options)


PEERS = {
    "recir": Peer("recir", "recir_layer", "Layer.step and Layer.run"),
    "recir_buffers": Peer("recir", "recir_buffers", "Recurrence.step on row-major buffers"),
    "recir_gcc": Peer("recir", "recir_c", "Layer.export, built by GCC", program="gcc"),
    "recir_clang": Peer("recir", "recir_c", "Layer.export, built by Clang", program="clang"),
    "ggml": Peer(
        "library",
        "ggml",
        "the op alone, state in place; without Mamba's D * x and conv1d's bias and shift",
    ),
    "ggml_full": Peer(
        "library", "ggml", "the whole cell as a graph, state copied back", {"whole_cell": True}
    ),
    "ort": Peer(
        "library",
        "onnx_runtime",
        "ONNX Runtime's fused ops; without mamba2's softplus, x * delta and D * x",
    ),
    "ort_gdn": Peer(
        "library",
        "onnx_runtime",
        "ONNX Runtime's GatedDeltaNet; runs only when named",
        {"gated_delta_net": True},
        by_default=False,
    ),
    "jax": Peer("library", "jax", "a jitted step with donated state; lax.scan"),
    "torch": Peer("library", "torch", "eager; oneDNN for the LSTM prefill"),
    "numpy": Peer("library", "numpy", "updates in place, matmul for contractions"),
    "c": Peer("c", "c", "loops.c, strict: -O3, no FMA, libm", {"flags": STRICT}),
    "c_fast": Peer("c", "c", "loops.c, -Ofast: FMA, reordered sums, libmvec", {"flags": "-Ofast"}),
    "floor": Peer("floor", "floor", "one read and one write of the state, in C"),
}
PEERS |= {
    f"{name}_cold": replace(
        PEERS[name],
        kind="cold",
        summary=f"{name} with a cold cache: {COLD_LAYERS} layers stepped in turn",
        layers=COLD_LAYERS,
    )
    for name in ("recir", "ggml", "c_fast")
}
