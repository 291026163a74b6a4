"""The module: its parameters, and the checks in front of the operators.

`forward` and `step` are traced by `torch.compile`, so they read plain attributes only.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from recir.api import arguments, entry, recurrence
from recir.api.internal import core_of, node_of
from recir.api.preconditions import require_weights
from recir.api.sequences import Selection
from recir.errors import SpecError, UsageError, violation
from recir.formats.arrays import as_float32
from recir.formats.tensors import Rename, fill, open_tensors
from recir.torch import _calls, _exporters
from recir.torch._calls import checked
from recir.torch._initial import initial_weights
from recir.torch._program import Program, describe, program_of

TensorsByName = Mapping[str, Tensor]


class Recurrence(nn.Module):
    """A node with its weights as parameters, which `state_dict` keys by their tensor names.

    `node` is what `recir.compile` takes, or what it returns. `weights`, `application`, `prefix` and
    `rename` are as for `bind`; without `weights`, they are drawn from PyTorch's generator.
    """

    _integers: tuple[str, ...] = ()  # the states that hold them; a pickle of 0.1.0 lacks this

    def __init__(
        self,
        node: Any,
        weights: Any = None,
        *,
        application: int = 0,
        prefix: str = "",
        rename: Rename = None,
    ) -> None:
        super().__init__()
        rec = node if isinstance(node, recurrence.Recurrence) else entry.compile(node)
        self._application = arguments.whole_number(application, "application", 0)
        self._description = describe(rec, self._application)
        self._inputs = [(str(tensor), tensor.numel, tensor.shape) for tensor in node_of(rec).inputs]
        self._state_shapes = dict(self._program.state_shapes)
        self._paths: dict[str, list[str]] = {}
        self._integers = tuple(sorted(self._program.integers))
        self._sizes: dict[str, int] = {}
        values: Mapping[str, Any]
        if weights is None:
            values = self._drawn()
        else:
            values = rec.bind(weights, application, prefix=prefix, rename=rename).weights
        for name in self._program.tensors:
            self._add_parameter(name, torch.tensor(values[name], dtype=torch.float32))

    @property
    def recurrence(self) -> recurrence.Recurrence:
        """The node, so that `module.recurrence.bind(module.state_dict())` gives a `Layer`."""
        return self._program.rec

    def forward(
        self,
        *inputs: Tensor,
        state: TensorsByName | None = None,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        offsets: Any = None,
        reverse: bool = False,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The rows and the final state, for `[B, T, w]` inputs. `state` is left alone.

        A state tensor that is not given starts from its `init` body. The other keywords are those
        of `Layer.run`; with `offsets`, inputs are `[N, w]`.
        """
        _exporters.refuse_tracing()
        if torch.jit.is_tracing() and len(inputs) > len(self._inputs):
            # That exporter passes the top module's keywords by position, and may drop some.
            raise UsageError(
                "with dynamo=False, torch.onnx.export cannot take the cell itself as the model; "
                "call the cell from a module of your own, or pass dynamo=True"
            )
        selection = _calls.selection_of(lengths, mask, reset, offsets, reverse)
        if offsets is None:
            rows = self._checked_inputs(inputs, ("B", "T"))
            streams = rows[0].shape[0]
        else:
            if selection.offsets.dim() != 1 or not selection.offsets.shape[0]:
                raise UsageError("offsets must be a flat list, with one more entry than streams")
            rows, streams = self._checked_inputs(inputs, ("N",)), selection.offsets.shape[0] - 1
        tensors = self._tensors(rows, state, streams)
        return self._named(_calls.run(self._description, tensors, selection))

    def step(
        self, *inputs: Tensor, state: TensorsByName | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """One token of `forward`, with the same bits, for `[B, w]` inputs."""
        _exporters.refuse_tracing()
        rows = self._checked_inputs(inputs, ("B",))
        if self._has_hooks():  # they may rebuild the weights, as pruning and FSDP do
            row, final = self(*(x[:, None] for x in inputs), state=state)
            return row[:, 0], final
        tensors = self._tensors(rows, state, rows[0].shape[0])
        return self._named(_calls.step(self._description, tensors, len(rows)))

    def reset_parameters(self) -> None:
        """Draws new weights, as if none had been given."""
        with torch.no_grad():
            for name, value in self._drawn().items():
                parameter = self._weight(name)
                parameter.copy_(torch.as_tensor(value).reshape(parameter.shape))

    def extra_repr(self) -> str:
        return repr(self.recurrence).removeprefix("<Recurrence ").removesuffix(">")

    def __prepare_scriptable__(self) -> NoReturn:
        _exporters.refuse("torch.jit.script")

    @property
    def _program(self) -> Program:
        return program_of(self._description)

    def _has_hooks(self) -> bool:
        return bool(
            self._forward_pre_hooks
            or self._forward_hooks
            or self._backward_pre_hooks
            or self._backward_hooks
            or nn.modules.module._global_forward_pre_hooks
            or nn.modules.module._global_forward_hooks
        )

    def _named(self, results: Sequence[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return results[0], dict(zip(self._state_shapes, results[1:], strict=True))

    def _tensors(self, rows: list[Tensor], state: Any, streams: int) -> list[Tensor]:
        """The operators' checked arguments."""
        weights = []
        for name, size in self._sizes.items():
            weight = checked(self._weight(name, rebuilt=True), f"the parameter '{name}'")
            if weight.numel() != size:
                problem = f"the parameter '{name}' has {weight.numel()} elements, not {size}"
                raise SpecError(violation(34, problem, "weights"))
            weights.append(weight)
        if state is None:
            return [*rows, *weights]
        given = self._checked_state(state, streams)
        if len(given) < len(self._state_shapes):
            no_tokens = [x.new_empty(streams, 0, x.shape[-1]) for x in rows]
            _, initial = self._named(
                _calls.run(self._description, no_tokens + weights, Selection())
            )
            given = {**initial, **given}
        return [*rows, *weights, *(given[name] for name in self._state_shapes)]

    def _checked_inputs(self, inputs: tuple[Any, ...], axes: tuple[str, ...]) -> list[Tensor]:
        if len(inputs) != len(self._inputs):
            declared = ", ".join(name for name, _, _ in self._inputs)
            raise UsageError(
                f"the node takes {len(self._inputs)} inputs ({declared}), not {len(inputs)}; "
                "a state is passed as state="
            )
        rows, count = [], len(axes)
        for position, (name, width, shape) in enumerate(self._inputs):
            x = checked(inputs[position], f"input {name}")
            if width == 1 and x.dim() == count:
                x = x[..., None]
            if x.shape[count:] != (width,):
                if x.shape[count:] != shape:
                    problem = f"{name} has width {width}, so its shape must be "
                    problem += f"[{', '.join(axes)}, {width}], not {list(x.shape)}"
                    if x.shape[-1:] == (width,):
                        raise UsageError(problem)
                    raise SpecError(violation(34, problem, f"inputs[{position}]"))
                x = x.flatten(count)
            rows.append(x)
            if x.shape[:count] != rows[0].shape[:count]:
                raise UsageError(
                    f"the inputs differ in [{', '.join(axes)}]: {self._inputs[0][0]} has "
                    f"{list(rows[0].shape[:count])} and {name} has {list(x.shape[:count])}"
                )
        return rows

    def _checked_state(self, state: Any, streams: int) -> dict[str, Tensor]:
        if not isinstance(state, Mapping):
            raise UsageError(f"state must be a dict of tensors by name, not {type(state).__name__}")
        given = {}
        for name, value in state.items():
            if name not in self._state_shapes:
                raise arguments.unknown_name(name, "a state tensor", self._state_shapes)
            check = _calls.checked_integers if name in self._integers else checked
            tensor, shape = check(value, f"state '{name}'"), self._state_shapes[name]
            if tensor.shape == shape:
                tensor = tensor.expand(streams, *shape)
            elif tensor.shape != (streams, *shape):
                raise UsageError(
                    f"state '{name}' must have the shape {[streams, *shape]} or {list(shape)}, "
                    f"not {list(tensor.shape)}"
                )
            given[name] = tensor
        return given

    def _drawn(self) -> dict[str, Any]:
        node = node_of(self.recurrence)
        seed = int(torch.randint(2**62, (), device="cpu")) if node.weights else 0
        names = [fill(weight.tensor, self._application) for weight in node.weights]
        # Of two declarations that name one tensor, the first gives its shape.
        return dict(reversed(list(zip(names, initial_weights(node, seed), strict=True))))

    def _add_parameter(self, name: str, value: Tensor) -> None:
        """`a.b` is `b` of a submodule `a`. A name that no attribute can have gets a stand-in."""
        path = name.split(".")
        taken = {*dir(self)} - {*self._modules}, dir(nn.Module())
        if (
            not re.fullmatch(r"(?a)[^\W_]\w*(\.\w+)*", name)
            or any(part in taken[depth > 0] for depth, part in enumerate(path))
            or any(other.startswith(f"{name}.") for other in self._program.tensors)
        ):
            path = [f"_tensor{len(self._paths)}"]
        owner: nn.Module = self
        for part in path[:-1]:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(path[-1], nn.Parameter(value))
        self._paths[name], self._sizes[name] = path, value.numel()

    def _weight(self, name: str, rebuilt: bool = False) -> Tensor:
        *owners, attribute = self._paths[name]
        owner: Any = self
        for part in owners:
            owner = getattr(owner, part)
        if rebuilt and owners:
            # A submodule only holds parameters. Nothing calls it, which a pruned one relies on.
            for number, hook in owner._forward_pre_hooks.items():
                if number not in owner._forward_pre_hooks_with_kwargs:
                    hook(owner, ())
        return getattr(owner, attribute)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        for name, path in self._paths.items():
            if (key := prefix + ".".join(path)) in destination:
                destination[prefix + name] = destination.pop(key)

    def _load_from_state_dict(self, stored: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loads the weights, each of which may come in any shape that `bind` accepts."""
        loaded = {}
        for name, path in self._paths.items():
            value = stored.get(prefix + name)
            if isinstance(value, Tensor):
                del stored[prefix + name]
                if value.numel() == self._sizes[name]:
                    loaded[name] = value
                    value = value.reshape(self._weight(name).shape)
                stored[prefix + ".".join(path)] = value
        self._validate(loaded, [k.removeprefix(prefix) for k in stored if k.startswith(prefix)])
        super()._load_from_state_dict(stored, prefix, *rest)

    def _validate(self, loaded: dict[str, Tensor], present: list[str]) -> None:
        """Refuses what `bind` would of these tensors, among those that are `present`."""
        core, application = core_of(self.recurrence), self._application
        plain = {n: v for n, v in loaded.items() if type(v) in (Tensor, nn.Parameter) and v.is_cpu}
        for name, value in plain.items():
            if value.dtype != torch.float32:  # PyTorch's own conversion rounds and overflows
                as_float32(value, f"tensor {name!r}")
        if plain:
            others = dict.fromkeys(name for name in present if name not in self._paths)
            same = {name: name for name in self._paths}
            source = open_tensors(others | plain)
            require_weights(core.node.prose, core.node, source, same, application)
