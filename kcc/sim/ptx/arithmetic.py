"""Instructions that compute registers from registers.

A function may be given the lanes of several registers at once, end to end.
"""

import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np

from kcc.sim.ptx.decoding import DecodeError, Execute, Operands, Table
from kcc.sim.ptx.lanewise import Composite, Lanewise, Selection, same
from kcc.sim.ptx.registers import STORAGE, TYPES, bits_of
from kcc.sim.ptx.warp import RANK_SHIFT, WINDOWS, Lanes, Undefined, Values, Warp

TABLE = Table()

_Function = Callable[..., Any]
_INTEGER, _BITS = "[us](?:16|32|64)", "b(?:16|32|64)"
_HALF = "b?f16(?:x2)?"
_WORD = f"[busf](?:16|32|64)|{_HALF}"


def _compute(operands: Operands, function: _Function, result: str, *kinds: str) -> Execute:
    """Apply `function` to operands of these types. A packed type gives it 64 elements."""
    destination = operands.destination(result)
    sources = tuple(operands.source(kind) for kind in kinds)
    return Lanewise(function, (result, *kinds), destination, sources)


def _wide(value: Values) -> Values:
    """Extend to 64 bits, with the sign if there is one."""
    return value.astype(np.int64 if value.dtype.kind == "i" else np.uint64)


def _multiply_high(a: Values, b: Values) -> Any:
    if a.itemsize == 8:
        return (a.astype(object) * b.astype(object)) >> 64
    return _wide(a) * _wide(b) >> 8 * a.itemsize


def _quotient(a: Values, b: Values) -> Any:
    return (a - np.fmod(a, b)) // b


def _shift(direction: _Function, a: Values, count: Values) -> Any:
    # NumPy, like PTX, shifts everything out when the count is the width or more.
    return direction(a, count if count.dtype == a.dtype else np.minimum(count, 64).astype(a.dtype))


def _extract(a: Values, start: Values, length: Values) -> Any:
    start, length = (np.minimum(it & 0xFF, 64).astype(np.int64) for it in (start, length))
    wide = _wide(a)
    spare = (64 - length).astype(wide.dtype)
    return wide >> start.astype(wide.dtype) << spare >> spare


def _insert(field: Values, base: Values, start: Values, length: Values) -> Any:
    start, length = _wide(start & 0xFF), _wide(length & 0xFF)
    mask = (np.uint64(1) << length) - np.uint64(1) << start
    return base & ~mask | _wide(field) << start & mask


def _permute(low: Values, high: Values, selectors: Values) -> Any:
    nibbles = _wide(selectors)[:, None] >> np.arange(0, 16, 4, dtype=np.uint64)
    chosen = ((_wide(high) << 32 | low)[:, None] >> (nibbles & 7) * 8).astype(np.int8)
    return np.where(nibbles & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]


def _by_truth_table(a: Values, b: Values, c: Values, table: Values) -> Any:
    """Bit 4a + 2b + c of the table is the result for those three bits."""
    terms = product((~a, a), (~b, b), (~c, c))
    return sum((x & y & z) * (table >> row & 1) for row, (x, y, z) in enumerate(terms))


def _fused(a: Values, b: Values, c: Values) -> Any:
    return a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)


def _approximation(function: _Function) -> _Function:
    """With subnormals flushed. The hardware's is off by an ULP or two; this is rounded from f64."""

    def flushed(a: Values) -> Any:
        return np.where(np.abs(a) < np.finfo(np.float32).smallest_normal, a * 0, a)

    return lambda a: flushed(function(flushed(a).astype(np.float64)))


def _count(function: Callable[[int], int]) -> _Function:
    return lambda a: np.array([function(value) for value in a.tolist()])


# The pattern's group is the type T. Then the function, and the types of its result and operands.
_OPERATIONS: list[tuple[str, _Function, str]] = [
    (rf"add\.({_INTEGER})", operator.add, "T T T"),
    (rf"sub\.({_INTEGER})", operator.sub, "T T T"),
    (rf"mul\.lo\.({_INTEGER})", operator.mul, "T T T"),
    (rf"mul\.hi\.({_INTEGER})", _multiply_high, "T T T"),
    (rf"mad\.lo\.({_INTEGER})", lambda a, b, c: a * b + c, "T T T T"),
    (r"mul\.wide\.([us](?:16|32))", lambda a, b: _wide(a) * _wide(b), "2T T T"),
    (r"mad\.wide\.([us](?:16|32))", lambda a, b, c: _wide(a) * _wide(b) + c, "2T T T 2T"),
    (rf"min\.({_INTEGER}|f32|{_HALF})", np.fmin, "T T T"),
    (rf"max\.({_INTEGER}|f32|{_HALF})", np.fmax, "T T T"),
    (rf"neg\.(s16|s32|s64|f32|{_HALF})", operator.neg, "T T"),
    (rf"abs\.(s16|s32|s64|f32|{_HALF})", operator.abs, "T T"),
    (rf"and\.({_BITS}|pred)", operator.and_, "T T T"),
    (rf"or\.({_BITS}|pred)", operator.or_, "T T T"),
    (rf"xor\.({_BITS}|pred)", operator.xor, "T T T"),
    (rf"not\.({_BITS}|pred)", operator.invert, "T T"),
    (rf"shl\.({_BITS})", partial(_shift, operator.lshift), "T T u32"),
    (rf"shr\.({_BITS}|{_INTEGER})", partial(_shift, operator.rshift), "T T u32"),
    (r"shf\.l\.wrap\.(b32)", lambda a, b, n: (_wide(b) << 32 | a) << (n & 31) >> 32, "T T T u32"),
    (r"shf\.r\.wrap\.(b32)", lambda a, b, n: (_wide(b) << 32 | a) >> (n & 31), "T T T u32"),
    (r"bfe\.([us](?:32|64))", _extract, "T T u32 u32"),
    (r"bfi\.(b32|b64)", _insert, "T T T u32 u32"),
    (r"prmt\.(b32)", _permute, "T T T T"),
    (r"lop3\.(b32)", _by_truth_table, "T T T T T"),
    (r"popc\.(b32|b64)", _count(int.bit_count), "u32 T"),
    (r"clz\.(b32)", _count(lambda value: 32 - value.bit_length()), "u32 T"),
    (rf"add(?:\.rn)?\.(f32(?:x2)?|{_HALF})", operator.add, "T T T"),
    (rf"sub(?:\.rn)?\.(f32(?:x2)?|{_HALF})", operator.sub, "T T T"),
    (rf"mul(?:\.rn)?\.(f32(?:x2)?|{_HALF})", operator.mul, "T T T"),
    (r"div\.rn\.(f32)", operator.truediv, "T T T"),
    (r"rcp\.rn\.(f32)", np.reciprocal, "T T"),
    (r"lg2\.approx\.ftz\.(f32)", _approximation(np.log2), "T T"),
    (r"sqrt\.approx\.ftz\.(f32)", _approximation(np.sqrt), "T T"),
    (r"rsqrt\.approx\.ftz\.(f32)", _approximation(lambda a: 1 / np.sqrt(a)), "T T"),
    (r"ex2\.approx\.ftz\.(f32)", _approximation(np.exp2), "T T"),
    (r"rcp\.approx\.ftz\.(f32)", _approximation(np.reciprocal), "T T"),
    (rf"fma\.rn\.(f32(?:x2)?|{_HALF})", _fused, "T T T T"),
    (r"add(?:\.rn)?\.f32\.(b?f16)", operator.add, "f32 T f32"),
    (r"sub(?:\.rn)?\.f32\.(b?f16)", operator.sub, "f32 T f32"),
    (r"fma\.rn\.f32\.(b?f16)", _fused, "f32 T T f32"),
    (
        r"mapa\.shared::cluster\.(u32|u64)",
        lambda address, rank: address & (1 << RANK_SHIFT) - 1 | rank << RANK_SHIFT,
        "T T u32",
    ),
]


def _from_row(function: _Function, signature: str, operands: Operands, kind: str) -> Execute:
    return _compute(operands, function, *_kinds(signature, kind))


@cache
def _kinds(signature: str, kind: str) -> list[str]:
    return signature.replace("2T", f"{kind[0]}{2 * bits_of(kind)}").replace("T", kind).split()


for _pattern, _function, _signature in _OPERATIONS:
    TABLE.add(_pattern)(partial(_from_row, _function, _signature))


@TABLE.add(rf"(div|rem)\.({_INTEGER})")
def _divide(operands: Operands, name: str, kind: str) -> Execute:
    destination = operands.destination(kind)
    sources = operands.source(kind), operands.source(kind)
    function: _Function = _quotient if name == "div" else np.fmod

    def execute(warp: Warp, lanes: Lanes) -> None:
        a, b = (warp.values[source].view(TYPES[kind]) for source in sources)
        doubt = warp.doubt(sources, lanes.bits)
        if by_zero := lanes.where(b == 0).bits:  # the ISA leaves the result unspecified
            doubt = Undefined(by_zero | (doubt.lanes if doubt else 0), warp.line)
        warp.write(destination, function(a, b).view(STORAGE[bits_of(kind)]), lanes, doubt)

    return execute


@cache
def _extreme_or_nan(name: str) -> _Function:
    """−0 is less than +0."""
    extreme, of_signs = (np.minimum, operator.or_) if name == "min" else (np.maximum, operator.and_)

    def of_two(a: Values, b: Values) -> Values:
        if_equal = of_signs(a.view(np.uint32), b.view(np.uint32)).view(np.float32)
        return np.where(a == b, if_equal, extreme(a, b))

    return lambda *values: reduce(of_two, values)


@TABLE.add(r"(min|max)\.NaN\.f32")
def _extreme(operands: Operands, name: str) -> Execute:
    """From sm_100 on, it may take three values."""
    count = 3 if len(operands.remaining) > 3 else 2
    return _compute(operands, _extreme_or_nan(name), "f32", *["f32"] * count)


_COMPARISONS: dict[str, _Function] = {
    "eq": operator.eq,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


@TABLE.add(rf"setp\.(eq|ne)\.({_BITS})")
@TABLE.add(rf"setp\.(eq|ne|lt|le|gt|ge)\.({_INTEGER})")
@TABLE.add(rf"setp\.({'|'.join(_COMPARISONS)})\.(f32|b?f16)")
def _compare(operands: Operands, comparison: str, kind: str) -> Execute:
    if comparison == "ne" and "f" not in kind:
        comparison = "neu"  # the same where there is no NaN, and quicker
    return _compute(operands, _COMPARISONS[comparison], "pred", kind, kind)


@TABLE.add(r"selp\.([busf](?:16|32|64))")
def _select(operands: Operands, kind: str) -> Execute:
    destination = operands.destination(kind)
    sources = operands.source(kind), operands.source(kind), operands.source("pred")
    return Selection(_choose, (kind, kind, kind, "pred"), destination, sources)


def _choose(yes: Values, no: Values, flag: Values) -> Values:
    return np.where(flag, yes, no)


@TABLE.add(rf"mov\.({_WORD}|pred)")
def _move(operands: Operands, kind: str) -> Execute:
    vectors = [text for text in operands.remaining if text.startswith("{")]
    if not vectors:
        return _compute(operands, same, kind, kind)
    count = vectors[0].count(",") + 1
    if (part := f"b{bits_of(kind) // count}") not in TYPES:
        raise DecodeError(f"{kind} has no {count} parts")
    if vectors[0] is not operands.remaining[0]:
        operands.remaining[1:2] = vectors[0].strip("{}").split(",")
        return _compute(operands, _packer(kind), kind, *[part] * count)
    destinations, source = operands.vector(part, count, written=True), operands.source(kind)
    wanted = [(at, it) for at, it in enumerate(destinations) if it in operands.touched]  # not `_`

    def execute(warp: Warp, lanes: Lanes) -> None:
        parts = np.frombuffer(warp.values.raw[source], TYPES[part])
        doubt = warp.doubt((source,), lanes.bits) if source in warp.undefined else None
        for place, destination in wanted:
            warp.write_bytes(destination, parts[place::count].tobytes(), lanes.bits, doubt)

    kinds = part, f"b{bits_of(kind)}"
    parts = (Lanewise(_unpacker(part, at, count), kinds, it, (source,)) for at, it in wanted)
    return Composite(execute, tuple(parts))


@cache
def _unpacker(kind: str, place: int, count: int) -> _Function:
    return lambda whole: whole.view(TYPES[kind])[place::count]


def _interleave(*parts: Values) -> Values:
    """Each lane's parts, side by side."""
    whole = np.empty(parts[0].size * len(parts), parts[0].dtype)
    for place, part in enumerate(parts):
        whole[place :: len(parts)] = part
    return whole


@cache
def _packer(kind: str) -> _Function:
    return lambda *parts: _interleave(*parts).view(TYPES[kind.removesuffix("x2")])


def _low_then_high(high: Values, low: Values) -> Values:
    return _interleave(low, high)


@TABLE.add(r"cvt\.rn\.(b?f16)x2\.f32")
def _convert_pair(operands: Operands, kind: str) -> Execute:
    return _compute(operands, _low_then_high, f"{kind}x2", "f32", "f32")


_NARROW_TYPES: dict[str, Any] = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


@cache
def _narrower(kind: str) -> _Function:
    """Infinities saturate. NaN gives all ones but the sign, which in e2m1 is the largest value."""
    limits: Any = ml_dtypes.finfo(_NARROW_TYPES[kind])  # type: ignore[no-untyped-call]
    largest = float(limits.max)

    def code(value: Values) -> Any:
        rounded = value.clip(-largest, largest).astype(_NARROW_TYPES[kind]).view(np.uint8)
        return np.where(np.isnan(value), (1 << limits.bits - 1) - 1, rounded).astype(np.uint16)

    return lambda high, low: code(high) << limits.bits | code(low)


@TABLE.add(r"cvt\.rn\.satfinite\.(e4m3|e5m2|e2m1)x2\.f32")
def _narrow_pair(operands: Operands, kind: str) -> Execute:
    return _compute(operands, _narrower(kind), "b8" if kind == "e2m1" else "b16", "f32", "f32")


def _to_f32(value: Values) -> Values:
    return value.astype(np.float32)


@TABLE.add(r"cvt\.rn\.(f16x2)\.(e4m3x2|e5m2x2)")
@TABLE.add(r"cvt\.rn\.(b?f16)\.(f32)")
@TABLE.add(rf"cvt\.rn\.(f32)\.({_INTEGER})")
@TABLE.add(r"cvt\.(f32)\.(b?f16)")
def _convert_float(operands: Operands, result: str, kind: str) -> Execute:
    return _compute(operands, _to_f32, result, kind)


@TABLE.add(r"cvt\.([us](?:8|16|32|64))\.([us](?:8|16|32|64))")
def _convert_integer(operands: Operands, result: str, kind: str) -> Execute:
    destination = operands.register(operands.take(), result, written=True, wider=True)
    source = operands.register(operands.take(), kind, wider=True)
    registers = operands.file.bits[destination], operands.file.bits[source]
    if registers == (bits_of(result), bits_of(kind)):
        return Lanewise(same, (result, kind), destination, (source,))
    kinds = tuple(f"b{bits}" for bits in registers)
    return Lanewise(_converter(result, kind), kinds, destination, (source,))


@cache
def _converter(result: str, kind: str) -> _Function:
    """For registers that are wider than their types."""
    return lambda value: value.astype(TYPES[kind]).astype(TYPES[result])


@TABLE.add(r"cvta(\.to)?\.(global|param|shared|shared::cluster)\.u64")
def _convert_address(operands: Operands, to_space: str | None, space: str) -> Execute:
    operands.remaining.insert(2, str(WINDOWS[space]))
    return _compute(operands, operator.sub if to_space else operator.add, "u64", "u64", "u64")
