"""The module: its parameters, and the checks in front of the operators.

`forward` and `step` are traced by `torch.compile`, so they read plain attributes only.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from recir import frontend
from recir.api import arguments, entry, recurrence
from recir.api.internal import core_of, node_of
from recir.errors import RecirWarning, SpecError, UsageError, breach
from recir.formats.tensors import Rename, fill
from recir.torch import _operators  # noqa: F401  (registers them)
from recir.torch._initial import initial_weights
from recir.torch._program import Program, describe, program_of

TensorsByName = Mapping[str, Tensor]


class Recurrence(nn.Module):
    """A node with its weights as parameters, which `state_dict` keys by their tensor names.

    `node` is what `recir.compile` takes, or what it returns. `weights`, `application`, `prefix` and
    `rename` are as for `bind`; without `weights`, they are drawn from PyTorch's generator.
    """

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
        if core_of(rec).options.dtype != "float32":
            raise UsageError("recir.torch computes in float32; compile the node without dtype=")
        self._application = arguments.whole_number(application, "application", 0)
        self._description = describe(rec, self._application)
        self._inputs = [(str(tensor), tensor.numel, tensor.shape) for tensor in node_of(rec).inputs]
        self._state_shapes = dict(self._program.state_shapes)
        self._paths: dict[str, list[str]] = {}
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
        self, *inputs: Tensor, state: TensorsByName | None = None, lengths: Any = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The rows and the final state, for `[B, T, w]` inputs. `state` is left alone.

        A state tensor that is not given starts from its `init` body.
        """
        if isinstance(lengths, Tensor):
            _require_cpu(lengths, "lengths")
        elif lengths is not None:
            tracing = torch.compiler.is_compiling()
            listed = lengths if tracing else arguments.whole_numbers(lengths, "lengths")
            lengths = torch.as_tensor(listed, device="cpu")
        return self._run(self._tensors(inputs, state, ("B", "T")), lengths)

    def step(
        self, *inputs: Tensor, state: TensorsByName | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """One token of `forward`, with the same bits, for `[B, w]` inputs."""
        tensors = self._tensors(inputs, state, ("B",))
        if any(_wanted(tensors)):
            tensors[: len(inputs)] = [x[:, None] for x in tensors[: len(inputs)]]
            rows, final = self._run(tensors, None)
            return rows[:, 0], final
        row, *after = torch.ops.recir.step(self._description, [t.detach() for t in tensors])
        return row, dict(zip(self._state_shapes, after, strict=True))

    def reset_parameters(self) -> None:
        """Draws new weights, as if none had been given."""
        with torch.no_grad():
            for name, value in self._drawn().items():
                parameter = self._weight(name)
                parameter.copy_(torch.from_numpy(value).reshape(parameter.shape))

    def extra_repr(self) -> str:
        return repr(self.recurrence).removeprefix("<Recurrence ").removesuffix(">")

    @property
    def _program(self) -> Program:
        return program_of(self._description)

    def _run(self, tensors: list[Tensor], lengths: Any) -> tuple[Tensor, dict[str, Tensor]]:
        rows, *final, _ = torch.ops.recir.run(self._description, tensors, lengths, _wanted(tensors))
        return rows, dict(zip(self._state_shapes, final, strict=True))

    def _tensors(self, inputs: tuple[Any, ...], state: Any, axes: tuple[str, ...]) -> list[Tensor]:
        """The operators' checked arguments."""
        tensors = self._checked_inputs(inputs, axes)
        for name, size in self._sizes.items():
            weight = _checked(self._weight(name), f"the parameter '{name}'")
            if weight.numel() != size:
                problem = f"the parameter '{name}' has {weight.numel()} elements, not {size}"
                raise SpecError(breach(34, problem, "weights"))
            tensors.append(weight)
        if state is None:
            return tensors
        given = self._checked_state(state, tensors[0].shape[0])
        if len(given) < len(self._state_shapes):
            no_tokens = [x.new_empty(x.shape[0], 0, x.shape[-1]) for x in tensors[: len(inputs)]]
            given = {**self._run([*no_tokens, *tensors[len(inputs) :]], None)[1], **given}
        return [*tensors, *(given[name] for name in self._state_shapes)]

    def _checked_inputs(self, inputs: tuple[Any, ...], axes: tuple[str, ...]) -> list[Tensor]:
        if len(inputs) != len(self._inputs):
            declared = ", ".join(name for name, _, _ in self._inputs)
            raise UsageError(
                f"the node takes {len(self._inputs)} inputs ({declared}), not {len(inputs)}; "
                "a state is passed as state="
            )
        rows, count = [], len(axes)
        for position, (name, width, shape) in enumerate(self._inputs):
            x = _checked(inputs[position], f"input {name}")
            if x.shape[count:] != (width,):
                if x.shape[count:] != shape:
                    problem = f"{name} has width {width}, so its shape must be "
                    problem += f"[{', '.join(axes)}, {width}], not {list(x.shape)}"
                    if x.shape[-1:] == (width,):
                        raise UsageError(problem)
                    raise SpecError(breach(34, problem, f"inputs[{position}]"))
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
            tensor, shape = _checked(value, f"state '{name}'"), self._state_shapes[name]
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

    def _weight(self, name: str) -> Tensor:
        found: Any = self
        for part in self._paths[name]:
            found = getattr(found, part)
        return found

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        for name, path in self._paths.items():
            if (key := prefix + ".".join(path)) in destination:
                destination[prefix + name] = destination.pop(key)

    def _load_from_state_dict(self, stored: dict[str, Any], prefix: str, *rest: Any) -> None:
        """As for `bind`, a tensor may come in any shape that has its count."""
        shapes = {}
        for name, path in self._paths.items():
            value = stored.get(prefix + name)
            if isinstance(value, Tensor):
                del stored[prefix + name]
                if value.numel() == self._sizes[name]:
                    shapes[name] = value.shape
                    value = value.reshape(self._weight(name).shape)
                stored[prefix + ".".join(path)] = value
        rec = self.recurrence
        names = {weight.decl: fill(weight.tensor, self._application) for weight in rec.weights}
        declared = {decl: shapes[name] for decl, name in names.items() if name in shapes}
        for warning in frontend.stored_shape_warnings(node_of(rec), declared, core_of(rec).json):
            warnings.warn(warning.message, RecirWarning, stacklevel=2)
        super()._load_from_state_dict(stored, prefix, *rest)


def _wanted(tensors: list[Tensor]) -> list[bool]:
    recording = torch.is_grad_enabled()
    return [recording and tensor.requires_grad for tensor in tensors]


def _checked(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise UsageError(f"{what} must be a torch.Tensor, not {type(value).__name__}")
    _require_cpu(value, what)
    if unpack_dual(value).tangent is not None:  # PyTorch would silently drop it
        raise UsageError(f"{what} has a tangent, and recir.torch has no forward-mode derivative")
    if value.dtype == torch.float32:
        return value
    if value.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled("cpu"):
        return value.float()
    raise UsageError(f"{what} is {value.dtype}, and recir computes in float32; call .float() on it")


def _require_cpu(tensor: Tensor, what: str) -> None:
    if not tensor.is_cpu:
        raise UsageError(f"{what} is on the device '{tensor.device}', and recir runs on the CPU")
