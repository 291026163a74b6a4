"""The C function that does the work of `bind`, and makes a block from row-major floats."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recir.codegen.c.export.calls import Arguments, call, listed
from recir.codegen.c.text import comment, template
from recir.codegen.c.unit import Unit
from recir.compiler.buffers import Buffer, StoredType
from recir.compiler.kernel.signature import Purpose
from recir.compiler.layout import Layout
from recir.compiler.machine import whole_lines
from recir.formats import warm_up
from recir.formats.quantised import QUANTISED
from recir.ir import Node
from recir.runtime.kernels import Kernel

_GROUP = "if (from >> 5 != group) scale = rc_scale_of(tensor + ((group = from >> 5) << 5));"
# What stores one element of each type, in the loop of pack.c.
_STORES = {
    StoredType.F32: ["((float *)packed)[to] = tensor[from];"],
    StoredType.F16: ["((rc_f16 *)packed)[to] = (rc_f16)(bits = rc_f16_of(tensor[from]));"],
    StoredType.INT8: [
        "if (!(tensor[from] >= -128 && tensor[from] <= 127)) return 0;",
        "if ((((rc_i8 *)packed)[to] = (rc_i8)tensor[from]) != tensor[from]) return 0;",
    ],
    StoredType.BF16: ["((rc_bf16 *)packed)[to] = (rc_bf16)(bits = rc_bf16_of(tensor[from]));"],
    StoredType.QUANT: [
        _GROUP,
        "bits = rc_code_of(tensor[from], rc_f32_of_bits(scale));",
        "((unsigned char *)packed)[to] = (unsigned char)bits;",
    ],
    StoredType.SCALE: [
        _GROUP,
        "((rc_f16 *)packed)[to] = (rc_f16)(bits = rc_f16_of(rc_f32_of_bits(scale)));",
    ],
}


class Placed(NamedTuple):
    """A packed array, and its place in a block."""

    array: np.ndarray
    buffer: Buffer
    layout: Layout
    start: int = 0  # in floats

    @property
    def source(self) -> str:
        return self.buffer.source or self.buffer.name


class _Box(NamedTuple):
    """A strided copy, with its first element's offsets in the tensor and in the packed array."""

    source: int
    target: int
    axes: list[tuple[int, int, int]]  # a size, and the strides in the source and in the target


class Packer:
    """Writes `NAME_pack`, and finds the `size` that the block needs for it. Places count floats.

    `states` places the results of `init`, and the `arrays` reach to `end`. Those that `prepare`
    derives come first, so that the rest of the block can serve as its scratch.
    """

    def __init__(
        self,
        node: Node,
        arrays: Sequence[Placed],
        states: Mapping[str, int],
        end: int,
        state_size: int,
        init: Kernel | None,
        prepare: Kernel | None,
    ) -> None:
        self._node, self._arrays, self._states = node, arrays, states
        self._init, self._prepare = init, prepare
        self._derived, size = dict[str, int](), 0
        for result in prepare.signature.having(Purpose.OUTPUT) if prepare else ():
            self._derived[result.name], size = size, size + whole_lines(result.numel)
        self._scratch = size
        kernels = filter(None, (init, prepare))
        self._work_size = size + max((k.signature.scratch_size for k in kernels), default=0)
        self._work = min((a.start for a in arrays if a.source not in self._derived), default=end)
        self._filled = max(end, self._work + self._work_size)
        self._warm_up = warm_up.stated_in(node)
        self.size, self._warm_up_fields = self._placed_warm_up(state_size)

    def texts(
        self, unit: Unit, narrow: Sequence[str], fixed: Mapping[int, int], **names: str
    ) -> tuple[str, str]:
        """The function's declaration and its definition.

        `narrow` names the block's types other than F32. `fixed` has, by a weight's position, the
        checksum of the only values that it may have.
        """
        types = list(dict.fromkeys(array.buffer.element for array in self._arrays))
        if any(kind not in _STORES for kind in types):
            coded = ", ".join(name for name in narrow if name in QUANTISED and name != "Q8_0")
            return f"/* There is no pack function, since floats cannot give {coded} codes. */\n", ""
        boxes = [(array, box) for array in self._arrays for box in _boxes(array)]
        rank = max([1, *(len(box.axes) for _, box in boxes)])
        lines = (
            line
            for number, kind in enumerate(types)
            for line in (f"case {number}:", *(f"  {text}" for text in (*_STORES[kind], "break;")))
        )
        definition = template(
            "pack.c",
            **names,
            rank=rank,
            boxes="".join(self._entry(array, box, types, rank) for array, box in boxes),
            cases="".join(f"\n      {line}" for line in lines),
            work=self._work,
            work_size=self._work_size,
            filled=self._filled,
            warm_up=template("warm_up.c", **names, **self._warm_up_fields) if self._warm_up else "",
            fill="rc_fill_warmed" if self._warm_up else "rc_fill",
            derivations="".join(f"\n  {text};" for text in self._derivations(unit)),
            derived=sum(array.source in self._derived for array, _ in boxes),
            checks="".join(
                f"\n  fits &= rc_checksum(tensors[{k}], {self._node.weights[k].numel}) == {crc}u;"
                for k, crc in fixed.items()
            ),
        )
        return template("pack.h", **names, conditions=self._conditions(narrow, fixed)), definition

    def _placed_warm_up(self, state_size: int) -> tuple[int, dict[str, object]]:
        """The block's size with room for a state and for rows, and the fields of warm_up.c."""
        node, state = self._node, whole_lines(self._filled)
        if not self._warm_up:
            return self._filled, {}
        width = max(tensor.numel for tensor in node.inputs)
        end, starts = state + state_size + width + node.readout.target.numel, []
        for start in self._warm_up.starts:
            starts.append(f"{{{start.state}, {start.cold}, {start.warm}, {end}}}")
            end += node.states[start.state].numel
        return end, {
            "tokens": self._warm_up.tokens,
            "count": len(starts),
            "starts": ", ".join(starts),
            "state": state,
            "silence": state + state_size,
            "width": width,
        }

    def _derivations(self, unit: Unit) -> Iterator[str]:
        given: Arguments = {
            Purpose.WEIGHT: listed("tensors", self._node.weights),
            Purpose.SCRATCH: f"work + {self._scratch}",
        }
        for kernel, base, starts in (
            (self._init, "block", self._states),
            (self._prepare, "work", self._derived),
        ):
            if kernel:
                results: Arguments = dict.fromkeys(
                    (Purpose.STATE, Purpose.OUTPUT),
                    lambda p, base=base, starts=starts: f"{base} + {starts[p.name]}",  # type: ignore[misc]
                )
                yield call(unit.kernel, kernel, {**given, **results})

    def _entry(self, array: Placed, box: _Box, types: list[StoredType], rank: int) -> str:
        names = [weight.name for weight in self._node.weights]
        tensor = 0 if array.source in self._derived else names.index(array.source)
        source = box.source + self._derived.get(array.source, 0)
        numbers = tensor, source, 4 * array.start, box.target, types.index(array.buffer.element)
        columns = zip(*[(1, 0, 0)] * (rank - len(box.axes)), *box.axes, strict=True)
        lists = (f"{{{', '.join(map(str, column))}}}" for column in columns)
        return f"\n  {{{', '.join([*map(str, numbers), *lists])}}},"

    def _conditions(self, narrow: Sequence[str], fixed: Mapping[int, int]) -> str:
        """The rest of the declaration's comment."""
        tensors = ", ".join(self._node.weights[k].tensor for k in fixed)
        faults = ["another tensor is NULL" if self._warm_up else "a tensor is NULL"]
        faults += [f"a value does not fit its type, {' or '.join(narrow)}"] * bool(narrow)
        faults += [f"one that the code was made from has changed: {tensors}"] * bool(fixed)
        text = f"The block gets no tag if {', or if '.join(faults)}."
        if self._warm_up:
            text = (
                f"If those whose keys start with {warm_up.PREFIX!r} are NULL, it computes them by "
                f"running {self._warm_up.tokens} tokens of silence. {text}"
            )
        return "\n" + textwrap.indent(textwrap.fill(comment(text), 96), "   ")


def _boxes(array: Placed) -> Iterator[_Box]:
    """One copy for the whole array, or else one for its full panels and one for the remainder."""
    layout = array.layout
    unit = QUANTISED["Q8_0"].block if array.buffer.element is StoredType.SCALE else 1
    shape, cut = layout.shape, layout.blocked
    axes = [
        (size, unit * math.prod(shape[d + 1 :]), stride)
        for d, (size, stride) in enumerate(zip(shape, layout.strides, strict=True))
    ]
    if cut is None:
        yield _Box(0, 0, axes)
        return
    size, source, target = axes[cut]
    full, rest = divmod(size, layout.block)
    if full:
        blocks = (full, source * layout.block, layout.block_stride), (layout.block, source, target)
        yield _Box(0, 0, [*axes[:cut], *blocks, *axes[cut + 1 :]])
    if rest:
        axes[cut] = rest, source, target
        yield _Box(full * layout.block * source, full * layout.block_stride, axes)
