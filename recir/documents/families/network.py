"""Writes a family's document, a node at a time, and has the blocks that most families share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recir.documents.families.naming import NamedTensors
from recir.documents.families.settings import Settings
from recir.documents.signatures import slot_shapes

Json = dict[str, Any]
EPS = "attention.layer_norm_rms_epsilon"


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # in config.json
    architecture: str | None  # in a GGUF file
    define: Callable[[Network], None]
    read_config: Callable[[Settings], Json]  # gives the settings by llama.cpp's keys
    folder_names: Mapping[str, str]
    gguf_names: Mapping[str, str] = field(default_factory=dict)  # where they are not the roles
    prefixes: tuple[str, ...] = ("model.",)  # what a folder's names may start with
    layer: str = "layers.{i}."


class Network:
    """Builds the document of a model of some family.

    `x` is the residual stream, and `h` its normalised copy, which each block reads. A folder's
    settings have "biases", the stems of the roles with one, and "tied". A GGUF file's tensors tell
    those.
    """

    def __init__(self, settings: Settings, tensors: NamedTensors, is_folder: bool) -> None:
        self.settings, self.tensors, self.is_folder = settings, tensors, is_folder
        self.width = settings.count("embedding_length")
        self.layers = settings.layers("block_count")
        self.ctx = settings.count("context_length")
        self._sections: dict[str, list[Json]] = {"embed": [], "block": [], "head": []}
        self._section = "embed"
        self._slots: list[Json] = []
        self._applied: Sequence[int] = [0]
        self._is_tied = not is_folder or settings.switch("tied", False)
        only_head = (
            self._is_tied and not self.has("token_embd.weight") and self.has("output.weight")
        )
        self._embedding = self.tensor("output.weight" if only_head else "token_embd.weight")
        self.node("embedding", "tokens", "x", weight=self._embedding)

    def document(self, family: str, vocab: int) -> Json:
        sections: Json = {name: {"nodes": nodes} for name, nodes in self._sections.items()}
        sections["block"] = {"repeat": self.layers, "state": self._slots, **sections["block"]}
        sizes = {"vocab": vocab, "d": self.width, "n_layers": self.layers, "ctx": self.ctx}
        return {"ir_version": 1, "family_hint": family, "model": sizes, **sections}

    @property
    def eps(self) -> float:
        return self.settings.number(EPS)

    def start_layers(self) -> None:
        self._section, self._applied = "block", range(self.layers)

    def start_head(self) -> None:
        self._section, self._applied = "head", [0]

    def either(
        self, flags: Sequence[bool], first: Callable[[], object], second: Callable[[], object]
    ) -> None:
        """One block in the layers whose flag is set, and another in the rest."""
        for wanted, block in (True, first), (False, second):
            self._applied = [layer for layer in range(self.layers) if flags[layer] == wanted]
            if self._applied:
                block()
        self._applied = range(self.layers)

    def has(self, role: str) -> bool:
        return self.tensors.has(role, self._applied[0])

    def tensor(self, role: str) -> str:
        return self.tensors.name_of(role, self._applied)

    def bias(self, stem: str) -> str | None:
        role = f"{stem}.bias"
        is_biased = stem in self.settings.get("biases", ()) if self.is_folder else self.has(role)
        return self.tensor(role) if is_biased else None

    def node(self, op: str, values: str, out: str | list[str], **attributes: Any) -> None:
        if self._section == "block" and len(self._applied) < self.layers:
            applied = set(self._applied)
            attributes["apply"] = {"per_layer": [n in applied for n in range(self.layers)]}
        self._sections[self._section].append(
            {"op": op, "in": values.split(), "out": out} | attributes
        )

    def slot(self, name: str, kind: str, **fields: Any) -> None:
        self._slots.append({"name": name, "kind": kind, **fields})

    def recurrent_slot(
        self, name: str, op: str, shapes: Mapping[str, list[int]], initialised: Sequence[str] = ()
    ) -> None:
        """The tensors in `initialised` have an `init` body."""
        tensors = [
            {"name": tensor, "shape": shape, "init": "body" if tensor in initialised else 0}
            for tensor, shape in shapes.items()
        ]
        self.slot(name, "recurrent", op=op, dtype="f32", tensors=tensors)

    def recurrence(
        self, slot: str, out: str, index: Mapping[str, int], inputs: str, **bodies: Any
    ) -> None:
        """Adds a recurrence. Its inputs are named as the values, and its weights by their roles."""

        def declared(body: str) -> tuple[str, list[int]]:
            name, _, rest = body.partition("[")
            return name, [index[each] for each in rest.partition("]")[0].split(",")]

        initialised = [declared(body)[0] for body in bodies.get("init", ())]
        self.recurrent_slot(slot, "recurrence", dict(map(declared, bodies["update"])), initialised)
        if "weights" in bodies:
            bodies["weights"] = {key: self.tensor(role) for key, role in bodies["weights"].items()}
        values = " ".join(declared(each)[0] for each in inputs.split())
        self.node(
            "recurrence", values, out, state=slot, index=index, inputs=inputs.split(), **bodies
        )

    def linear(self, stem: str, value: str, out: str) -> None:
        self.node("linear", value, out, weight=self.tensor(f"{stem}.weight"), bias=self.bias(stem))

    def projections(self, fused: str, value: str, **parts: tuple[str, int]) -> None:
        """A linear for each output, with its stem and width. A GGUF file may hold them as one."""
        if self.is_folder or not self.has(f"{fused}.weight"):
            for out, (stem, _) in parts.items():
                self.linear(stem, value, out)
        else:
            self.linear(fused, value, "fused")
            self.node("split", "fused", list(parts), sizes=[width for _, width in parts.values()])

    def split(self, value: str, groups: int = 1, **sizes: int) -> None:
        grouped = {"groups": groups} if groups > 1 else {}
        self.node("split", value, list(sizes), sizes=list(sizes.values()), **grouped)

    def scaled(self, value: str, factor: float, out: str | None = None) -> str:
        """Returns the name of the product."""
        if factor == 1:
            return value
        self.node("affine", value, out or value, scale=factor, shift=0)
        return out or value

    def rmsnorm(self, stem: str, value: str = "x", out: str = "h", **attributes: Any) -> None:
        if self.is_folder and self.settings.get("norms_are_offset"):
            attributes = {"weight_offset": 1} | attributes
        weight = self.tensor(f"{stem}.weight")
        self.node("rmsnorm", value, out, weight=weight, eps=self.eps, **attributes)

    def add_to_stream(self, factor: float = 1) -> None:
        """Each block leaves its result in `mixed`."""
        self.node("add", f"x {self.scaled('mixed', factor)}", "x")

    def convolution(self, stem: str, value: str, channels: int, taps: int) -> None:
        tensors = {"weight": self.tensor(f"{stem}.weight"), "bias": self.bias(stem)}
        if taps == 1:
            self.node("scale", value, value, **tensors)
            return
        sizes = {"channels": channels, "kernel": taps}
        self.recurrent_slot("conv", "conv1d_causal", slot_shapes("conv1d_causal", sizes))
        self.node("conv1d_causal", value, value, state="conv", **sizes, **tensors)

    def swiglu(self, suffix: str = "", out: str = "mixed", gate_factor: float = 1) -> None:
        self.linear(f"ffn_gate{suffix}", "h", "gate")
        self.linear(f"ffn_up{suffix}", "h", "up")
        self.scaled("gate", gate_factor)
        self.node("expr", "gate up", "hidden", expr="x * sigmoid(x) * a")
        self.linear(f"ffn_down{suffix}", "hidden", out)

    def experts(self, gate_norm: str) -> None:
        self.node(
            "moe_ffn",
            "h",
            "mixed",
            router=self.tensor("ffn_gate_inp.weight"),
            experts={key: self.tensor(f"ffn_{key}_exps.weight") for key in ("gate", "up", "down")},
            n_experts=self.settings.count("expert_count"),
            top_k=self.settings.count("expert_used_count"),
            gate_norm=gate_norm,
            activation="silu",
        )

    def logits(self) -> None:
        tie = {"tied_to": self._embedding} if self._is_tied else {}
        self.node("linear", "h", "logits", weight=self.tensor("output.weight"), bias=None, **tie)

    def head(self, factor: float = 1) -> None:
        self.start_head()
        self.rmsnorm("output_norm")
        self.logits()
        self.scaled("logits", factor)


def biases(config: Settings, key: str, stems: str, default: bool = False) -> list[str]:
    """The stems, if that switch of a config.json gives them a bias."""
    return stems.split() if config.switch(key, default) else []
