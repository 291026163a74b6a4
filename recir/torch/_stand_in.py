"""A module that takes the place of an `nn.RNN`, an `nn.GRU` or an `nn.LSTM`."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from recir import cells
from recir.api.entry import compile
from recir.api.sequences import Selection
from recir.errors import UsageError
from recir.torch import _calls, _exporters
from recir.torch._program import describe, program_of

_CELLS = {nn.RNN: cells.elman, nn.GRU: cells.gru, nn.LSTM: cells.lstm}
_SETTINGS = (
    "mode",
    "input_size",
    "hidden_size",
    "num_layers",
    "bias",
    "batch_first",
    "dropout",
    "bidirectional",
    "proj_size",
    "nonlinearity",
)
# The methods that a call's result passes through.
_METHODS = ("forward", "__call__", "_call_impl", "permute_hidden")
# The hooks that can change a result or a gradient, by the attribute that holds them.
_HOOKS = {
    "_forward_pre_hooks": "forward pre",
    "_forward_hooks": "forward",
    "_backward_pre_hooks": "backward pre",
    "_backward_hooks": "backward",
    "_post_accumulate_grad_hooks": "gradient",
}


def from_module(module: Any, **compile_options: Any) -> StandIn:
    """A module with the calls, the settings and a copy of the parameters of `module`.

    `compile_options` are those of `recir.compile`.
    """
    kind = next((kind for kind in _CELLS if isinstance(module, kind)), None)
    if kind is None:
        raise UsageError(f"expected an nn.RNN, nn.GRU or nn.LSTM, not {type(module).__name__}")
    for method in _METHODS:
        is_patched = method in vars(module)
        if is_patched or getattr(type(module), method) is not getattr(kind, method):
            name = type(module).__name__
            raise UsageError(f"{name} has its own {method}, which recir cannot copy")
    stand_in = StandIn(module, kind, compile_options)
    _refuse_hooks(module)
    return stand_in


def _refuse_hooks(module: nn.Module) -> None:
    holders = {"the module": module}
    holders |= {f"the parameter '{name}'": value for name, value in module.named_parameters()}
    for what, holder in holders.items():
        for attribute, kind in _HOOKS.items():
            if getattr(holder, attribute, None):
                raise UsageError(
                    f"{what} has a {kind} hook, which recir cannot copy; remove it, and register "
                    "it on the result of from_module"
                )


class StandIn(nn.Module):
    """Make one with `from_module`."""

    def __init__(self, original: Any, kind: type, compile_options: dict[str, Any]) -> None:
        super().__init__()
        for name in _SETTINGS:
            if hasattr(original, name):
                setattr(self, name, getattr(original, name))
        self._summary = f"{self.mode}, {original.extra_repr()}"
        self._sizes = {"h": self.proj_size or self.hidden_size}
        self._sizes |= {"c": self.hidden_size} if kind is nn.LSTM else {}
        options = {"hidden_size": self.hidden_size, "bias": bool(self.bias)}
        options |= {"proj_size": self.proj_size} if kind is nn.LSTM else {}
        options |= {"nonlinearity": self.nonlinearity} if kind is nn.RNN else {}
        self._suffixes = ["", "_reverse"][: 1 + bool(self.bidirectional)]
        widths = [self.input_size, self._sizes["h"] * len(self._suffixes)][: self.num_layers]
        # The first layer's, and that of all later ones.
        self._descriptions = [
            describe(compile(_CELLS[kind](input_size=width, **options), **compile_options), 0)
            for width in widths
        ]
        program = program_of(self._descriptions[0])
        self._states = list(program.state_shapes)
        self._stems = [name.removesuffix("_l0") for name in program.tensors]
        self._copy_parameters(original)
        self.train(original.training)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
    ) -> tuple[Any, Any]:
        """Does what the original module does. `mask` and `reset` lack the input's last axis."""
        _exporters.refuse_tracing()
        selection = _calls.selection_of(lengths, mask, reset, None, False)
        if isinstance(input, PackedSequence):
            if not lengths is mask is reset is None:
                raise UsageError("a PackedSequence takes no lengths, mask or reset")
            return self._packed(input, hx)
        x = self._checked_input(input, (2, 3))
        batched = x.dim() == 3
        if not batched:
            x = x[None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
            mask, reset = (f.t() if f is not None and f.dim() == 2 else f for f in selection[1:3])
            selection = Selection(selection.lengths, mask, reset)
        start = self._start(hx, x.shape[0], batched)
        rows, final = self._layers(x, start, selection)
        if not batched:
            return rows[0], _hidden([tensor[:, 0] for tensor in final])
        return rows if self.batch_first else rows.transpose(0, 1).contiguous(), _hidden(final)

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._names()]

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing, like the original on a CPU."""

    def extra_repr(self) -> str:
        return self._summary

    def __prepare_scriptable__(self) -> NoReturn:
        _exporters.refuse("torch.jit.script")

    def _names(self) -> list[list[str]]:
        """The parameters of each layer and direction, in the order of the cell's tensors."""
        tags = [f"_l{n}{suffix}" for n in range(self.num_layers) for suffix in self._suffixes]
        return [[stem + tag for stem in self._stems] for tag in tags]

    def _copy_parameters(self, original: nn.Module) -> None:
        parameters = dict(original.named_parameters(remove_duplicate=False))
        if odd := sorted(parameters.keys() ^ {name for names in self._names() for name in names}):
            raise UsageError(
                f"the module's parameters are not the usual ones ({', '.join(odd)}); "
                "prune or reparametrise the result of from_module instead"
            )
        copies: dict[int, nn.Parameter] = {}  # tied parameters stay tied
        for name, parameter in parameters.items():
            value = _calls.checked(parameter, f"the parameter '{name}'").detach().clone()
            copy = copies.setdefault(id(parameter), nn.Parameter(value, parameter.requires_grad))
            self.register_parameter(name, copy)

    def _checked_input(self, value: Any, ranks: tuple[int, ...]) -> Tensor:
        x = _calls.checked(value, "the input")
        if x.dim() not in ranks or x.shape[-1] != self.input_size:
            raise UsageError(
                f"the input must have {' or '.join(map(str, ranks))} axes, the last of size "
                f"{self.input_size}, not the shape {list(x.shape)}"
            )
        return x

    def _start(self, hx: Any, streams: int, batched: bool) -> list[Tensor]:
        """`h`, and `c` for an LSTM, as `[layers * directions, B, size]`; nothing for zeros."""
        if hx is None:
            return []
        given = hx if len(self._sizes) > 1 else [hx]
        if not isinstance(given, tuple | list) or len(given) != len(self._sizes):
            raise UsageError(f"an LSTM's hx must be the pair (h, c), not {type(hx).__name__}")
        start = []
        for value, (name, size) in zip(given, self._sizes.items(), strict=True):
            tensor = _calls.checked(value, f"{name}_0")
            shape = [self.num_layers * len(self._suffixes), *[streams] * batched, size]
            if list(tensor.shape) != shape:
                raise UsageError(f"{name}_0 must have the shape {shape}, not {list(tensor.shape)}")
            start.append(tensor if batched else tensor[:, None])
        return start

    def _layers(
        self, x: Tensor, start: list[Tensor], selection: Selection, places: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        names, named, finals = self._names(), dict(zip(self._sizes, start, strict=False)), []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                x = self._dropped(x, places)
            x, halves = x.contiguous(), []
            for direction in range(len(self._suffixes)):
                number = layer * len(self._suffixes) + direction
                weights = [
                    _calls.checked(getattr(self, name), f"the parameter '{name}'")
                    for name in names[number]
                ]
                state = [named[name][number] for name in self._states] if start else []
                rows, *final = _calls.run(
                    self._descriptions[min(layer, 1)],
                    [x, *weights, *state],
                    Selection(*selection[:-1], direction == 1),
                )
                halves.append(rows)
                finals.append(dict(zip(self._states, final, strict=True)))
            x = torch.cat(halves, -1) if len(halves) > 1 else halves[0]
        return x, [torch.stack([final[name] for final in finals]) for name in self._sizes]

    def _dropped(self, x: Tensor, places: Tensor | None) -> Tensor:
        """Draws token by token, as the original does, so that a seed drops the same elements."""
        if places is None:
            by_token = x.transpose(0, 1).contiguous()
            return nn.functional.dropout(by_token, self.dropout).transpose(0, 1)
        return nn.functional.dropout(x[places], self.dropout)[places.argsort()]

    def _packed(self, packed: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        """Runs a PackedSequence, whose rows go token by token and not stream by stream."""
        x, sizes = self._checked_input(packed.data, (2,)), packed.batch_sizes
        tokens = torch.repeat_interleave(sizes)
        streams = torch.arange(len(tokens)) - (sizes.cumsum(0) - sizes)[tokens]
        offsets = nn.functional.pad(torch.bincount(streams).cumsum(0), (1, 0))
        places = offsets[streams] + tokens
        start = _reordered(self._start(hx, len(offsets) - 1, True), packed.sorted_indices)
        rows, final = self._layers(x[places.argsort()], start, Selection(offsets=offsets), places)
        hidden = _hidden(_reordered(final, packed.unsorted_indices))
        return PackedSequence(rows[places], *packed[1:]), hidden


def _reordered(tensors: list[Tensor], streams: Tensor | None) -> list[Tensor]:
    return tensors if streams is None else [tensor.index_select(1, streams) for tensor in tensors]


def _hidden(tensors: list[Tensor]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else tensors[0]
