"""Where a layer's packed weights and initial state lie: in the C file, or in the caller's block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xxhash

from recir.codegen.c.export.packer import Packer, Placed
from recir.codegen.c.export.states import copier
from recir.codegen.c.text import template
from recir.codegen.c.unit import Unit
from recir.compiler.buffers import StoredType
from recir.compiler.limbs import stored_tensors
from recir.compiler.machine import LINE, whole_lines
from recir.errors import LimitError, worded
from recir.formats import sample_rates
from recir.frontends.language import fingerprint
from recir.runtime.base import Arrays
from recir.runtime.calls import call_once
from recir.runtime.compiled import CompiledBound
from recir.runtime.kernels import Kernel

MAX_EMBEDDED = 64 * 2**20  # bytes
MAGIC = b"recir weights\n\0\0"  # a block starts with this, its tag and its checksum

_MOST_STACK = 2**15  # bytes, for the self-test
_SUMMED_AT_ONCE = 2**20  # bytes


class Embedded:
    def __init__(self, unit: Unit, bound: CompiledBound, kernels: Sequence[Kernel]) -> None:
        self._unit = unit
        self._initial = np.trim_zeros(bound.initial()[0].view(np.uint32), "b").copy()
        size = sum(pack.array.nbytes for pack in _packs(bound, kernels)) + self._initial.nbytes
        if size > MAX_EMBEDDED:
            option = worded('weights="external"', "--external-weights")
            raise LimitError(
                f"the export would embed {size:,} bytes of weights, and the limit is "
                f"{MAX_EMBEDDED >> 20} MiB; leave them out of the C file, with {option}"
            )

    def address(self, array: np.ndarray) -> str:
        return f"&{self._unit.data(array)}"

    def fields(self, name: str) -> dict[str, object]:
        """The fields of layer.h and layer.c that depend on where the weights are."""
        words = len(self._initial)
        copy = f"\n  rc_copy(state, {self.address(self._initial)}, {words});" if words else ""
        fields = {"name": name, "NAME": name.upper(), "most_stack": _MOST_STACK}
        return {
            "weights": "",
            "passed": "",
            "weights_functions": template("embedded.h", **fields),
            "weights_definitions": template("embedded.c", **fields),
            "initial": copy,
        }


class External:
    """Lays out a weight block: a header of one cache line, the results of `init`, and the arrays.

    Those that `prepare` derives come first. Places and `state_size` are counted in floats.
    """

    def __init__(
        self,
        unit: Unit,
        bound: CompiledBound,
        kernels: Sequence[Kernel],
        fixed: Mapping[int, int],
        state_size: int,
    ) -> None:
        self._unit, self._bound, self._fixed, node = unit, bound, fixed, bound.engine.node
        init = bound.engine.passed(bound.kernels.init) if node.init else None
        self._initial: Arrays = call_once(init, bound.weights.values_for(init)) if init else {}
        given = {weight.name for weight in node.weights}
        packs = sorted(_packs(bound, kernels), key=lambda pack: pack.source in given)
        narrow = (pack.source for pack in packs if pack.buffer.element is not StoredType.F32)
        self._narrow = {name: bound.kernels.types[name] for name in narrow}
        self._arrays = [*self._initial.values(), *(pack.array for pack in packs)]
        self._starts, end = dict[int, int](), LINE
        for array in self._arrays:
            self._starts[id(array)], end = end, end + whole_lines(-(-array.nbytes // 4))

        placed = [pack._replace(start=self._starts[id(pack.array)]) for pack in packs]
        states = {name: self._starts[id(array)] for name, array in self._initial.items()}
        prepare = kernels[0].prepare
        self._packer = Packer(node, placed, states, end, state_size, init, prepare)
        self._size = self._packer.size

        # The tag covers all that decides what the block's bytes mean, and no weight's value.
        meaning = (
            fingerprint(node),
            sample_rates.of(node.prose),
            bound.kernels.flush_subnormals,
            prepare and prepare.source,
            [(p.source, p.buffer.element.name, p.layout) for p in packs],
            self._narrow,
            states,
            self._size,
        )
        self._header = MAGIC + xxhash.xxh3_64_digest(repr(meaning).encode())
        self._checksum = sum(map(self._checksum_of, self._arrays)) % 2**64

    def address(self, array: np.ndarray) -> str:
        return f"((const float *)weights + {self._starts[id(array)]})"

    def fields(self, name: str) -> dict[str, object]:
        """The fields of layer.h and layer.c that depend on where the weights are."""
        names = {"name": name, "NAME": name.upper()}
        types = sorted({*self._narrow.values()})
        declaration, definition = self._packer.texts(self._unit, types, self._fixed, **names)
        engine = self._bound.engine
        copies = "".join(
            f"\n    {self._unit.kernel(copier(engine.states, tensor, inwards=True))}"
            f"((float *)state, {self.address(self._initial[tensor.name])});"
            for tensor in stored_tensors(engine.node.states)
            if tensor.name in self._initial
        )
        header = ", ".join(f"{word:#x}u" for word in np.frombuffer(self._header, "<u4").tolist())
        return {
            "weights": "const void *weights, ",
            "passed": "weights, ",
            "weights_functions": template(
                "external.h", **names, weights_bytes=4 * self._size, pack=declaration
            ),
            "weights_definitions": template(
                "external.c", **names, header=header, checksum=hex(self._checksum), pack=definition
            ),
            "initial": f"\n  if (RC_CAN_RUN) {{{copies}\n  }}" if copies else "",
        }

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The block, in pieces."""
        yield (header := self._header + self._checksum.to_bytes(8, "little"))
        done = len(header)
        for array in self._arrays:
            start = 4 * self._starts[id(array)]
            yield bytes(start - done)
            yield array.reshape(-1).view(np.uint8).data
            done = start + array.nbytes
        yield bytes(4 * self._size - done)

    def _checksum_of(self, array: np.ndarray) -> int:
        """The array's part of the checksum: each word times its distance from the block's end."""
        raw, total = array.reshape(-1).view(np.uint8), 0
        for at in range(0, len(raw), _SUMMED_AT_ONCE):
            piece = raw[at : at + _SUMMED_AT_ONCE]
            words = np.pad(piece, (0, -len(piece) % 4)).view("<u4")
            farthest = np.uint64(self._size - self._starts[id(array)] - at // 4)
            total += int(words @ (farthest - np.arange(len(words), dtype=np.uint64)))
        return total


def _packs(bound: CompiledBound, kernels: Sequence[Kernel]) -> list[Placed]:
    """Each array that the kernels read, once."""
    found: dict[int, Placed] = {}
    for kernel in kernels:
        packed = bound.weights.packed_for(kernel)
        for buffer, layout in kernel.interface.weights:
            found.setdefault(id(packed[buffer.name]), Placed(packed[buffer.name], buffer, layout))
    return list(found.values())
