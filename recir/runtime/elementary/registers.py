"""Operations that x86 has instructions for, which LLVM only takes one register at a time."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from .lanes import F32, I32, Lanes


def register_lanes(x: Lanes) -> int:
    """The lanes of the widest AVX-512 or AVX2 register that x fills, or 0."""
    if "avx512f" in x.features and x.count >= 16:
        return 16
    return 8 if "avx2" in x.features and x.count >= 8 else 0


def per_register(function: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    """Applies the function to each register of the operands, and joins the results."""
    first = operands[0]
    width = register_lanes(first)
    if width in (0, first.count):
        return function(*operands)

    def shuffle(low: Lanes, high: Lanes, start: int, count: int) -> Lanes:
        order = ir.Constant(ir.VectorType(I32, count), list(range(start, start + count)))
        return first.wrap(first.builder.shuffle_vector(low.value, high.value, order))

    parts = [
        function(*(shuffle(x, x, start, width) for x in operands))
        for start in range(0, first.count, width)
    ]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(low, high, 0, 2 * low.count) for low, high in pairs]
    return parts[0]


def _intrinsic(like: Lanes, name: str, *args: ir.Value) -> Lanes:
    """Calls an intrinsic that returns as many floats as `like` has lanes."""
    signature = ir.FunctionType(ir.VectorType(F32, like.count), [arg.type for arg in args])
    module = like.builder.module
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return like.wrap(like.builder.call(function, args))


def _floats(values: Sequence[float]) -> ir.Constant:
    return ir.Constant(ir.VectorType(F32, len(values)), list(values))


def look_up(table: Sequence[float], index: Lanes) -> Lanes:
    """table[index % 16] in each lane, for a table of 16 floats."""

    def permute_16(part: Lanes) -> Lanes:
        return _intrinsic(part, "llvm.x86.avx512.permvar.sf.512", _floats(table), part.value)

    def permute_8(part: Lanes) -> Lanes:
        low, high = (
            _intrinsic(part, "llvm.x86.avx2.permps", _floats(half), part.value)
            for half in (table[:8], table[8:])
        )
        return low.replace((part << 28) < 0, high)

    if width := register_lanes(index):
        return per_register(permute_16 if width == 16 else permute_8, index)
    return _load_each(table, index & 15)


def _load_each(table: Sequence[float], index: Lanes) -> Lanes:
    builder, contents = index.builder, ir.Constant(ir.ArrayType(F32, len(table)), list(table))
    stored = ir.GlobalVariable(
        builder.module, contents.type, builder.module.get_unique_name("table")
    )
    stored.initializer, stored.global_constant, stored.linkage = contents, True, "private"
    result = ir.Constant(ir.VectorType(F32, index.count), ir.Undefined)
    for lane in map(I32, range(index.count)):
        entry = builder.gep(stored, [I32(0), builder.extract_element(index.value, lane)])
        result = builder.insert_element(result, builder.load(entry), lane)
    return index.wrap(result)


def scale_avx512(x: Lanes, exponent: Lanes) -> Lanes:
    """x * 2^floor(exponent), rounded once."""

    def scale(part: Lanes, by: Lanes) -> Lanes:
        every_lane, current_rounding = ir.IntType(16)(-1), I32(4)
        args = part.value, by.value, part.value, every_lane, current_rounding
        return _intrinsic(part, "llvm.x86.avx512.mask.scalef.ps.512", *args)

    return per_register(scale, x, exponent)
