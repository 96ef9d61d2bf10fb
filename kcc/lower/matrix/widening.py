"""Widening: turning B's codes into values of the type that the matrix instruction takes.

It is the same arithmetic on every target. A code becomes its value exactly, less any zero point.
If the scale is *folded*, the value is then multiplied by it, which rounds at most once.

Arithmetic is on pairs of 16-bit values where the target has that, and otherwise on f32.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

from kcc.dtypes import MINIFLOATS
from kcc.ir import Type, Value
from kcc.ir.types import F32, I16, I32
from kcc.lower.kernel import Context
from kcc.lower.kernel.trip_scales import Found, TripScales
from kcc.lower.problem.widening import folds_exactly, holds

_FRACTION_BITS = {"bf16": 7, "f16": 10, "f32": 23}
_EXPONENT_BIAS = {"bf16": 127, "f16": 15, "f32": 127}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_VALUES = {"int4": tuple(range(-8, 8)), "fp4_e2m1": (*_E2M1, *(-each for each in _E2M1))}
_UPPER_HALVES = 0x7632
"""The selector of a `permute` that takes those of two words."""


class Group(NamedTuple):
    """What the weights of one block share, in the type of the arithmetic."""

    offset: Value | None = None
    scale: Value | None = None


class Widener:
    def __init__(self, context: Context) -> None:
        self._build, b = context.build, context.plan.problem.operands[1]
        assert b.wide
        self._narrow, self._wide = b.dtype, b.wide
        self._converts = b.dtype.name in context.plan.target.widens
        folded = b.scaling.dtype if b.scaling and b.scaling.applied == "by widening" else None
        self._is_exact = not folded or folds_exactly(b.dtype, folded, b.wide)
        in_pairs = b.wide.name in context.plan.target.pair_arithmetic
        in_pairs &= b.dtype.bits <= _FRACTION_BITS.get(b.wide.name, 0)
        in_pairs &= not folded or holds(b.wide, folded)
        self._type = Type(b.wide.name, 2) if in_pairs else F32
        self._fraction = _FRACTION_BITS[self._type.element]
        self._bias = _EXPONENT_BIAS[self._type.element]

    def group(self, found: Mapping[str, Value]) -> Group:
        """From the f32 values of those tensors that widening applies."""
        offset, scale = found.get("b_zero"), found.get("b_scale")
        if offset is not None:
            offset = self._repeated(self._build.value("fadd", offset, 2.0**self._fraction))
        return Group(offset, None if scale is None else self._repeated(scale))

    def groups(self, scales: TripScales, found: Found) -> Callable[[int, int], Group]:
        """A function from a row of B in the scales' footprint, and a depth in the trip."""
        lookups = cache(partial(scales.lookups, found))

        @cache
        def group(row: int, start: int) -> Group:
            return self.group({name: at(0, row) for name, at in lookups(start).items()})

        return lambda row, depth: group(row, depth - depth % scales.period)

    def words(self, codes: Value, group: Group) -> list[Value]:
        """From an integer or a vector that is full of codes, to their values in the same order."""
        bits, type = self._narrow.bits, codes.type
        sources = [codes[each].to(I32) for each in range(type.length)]
        starts = range(0, type.bits // type.length, bits * 32 // self._wide.bits)
        if self._wide.bits == 8:
            return [self._look_up(word >> start) for word in sources for start in starts]
        return [self.pair(word, at, at + bits, group) for word in sources for at in starts]

    def pair(self, word: Value, low: int, high: int, group: Group) -> Value:
        """A word of two 16-bit values, from the codes that start at those bits of a word."""
        build = self._build
        values = self._values(word, low, high, group)
        if group.scale is not None:
            values = [build.value("fmul", each, group.scale) for each in values]
        if self._type != F32:
            return values[0].view(I32)
        if self._is_exact and self._wide.name == "bf16":
            return build.value("permute", *(each.view(I32) for each in values), _UPPER_HALVES)
        return build.vector(values).to(Type(self._wide.name, 2)).view(I32)

    def _values(self, word: Value, low: int, high: int, group: Group) -> list[Value]:
        """In one register that holds a pair, or in two."""
        build, narrow, in_pairs = self._build, self._narrow, self._type != F32
        if self._converts:
            type, codes = Type(self._type.element, 2), (word >> low).to(I16)
            both = build.value("widen", codes, result=type, dtype=narrow.name)
            return [both] if in_pairs else [both[0], both[1]]
        if narrow.name == "int8":
            word ^= 0x80808080  # Now a code q means q - 128, as one of int4 means q - 8.
        lowest = [self._halves(word, low, high)] if in_pairs else [word >> low, word >> high]
        if narrow.name in MINIFLOATS:
            return list(map(self._minifloat, lowest))
        return [self._integer(each, group.offset) for each in lowest]

    def _halves(self, word: Value, low: int, high: int) -> Value:
        if high - low == 16:
            return word >> low
        selector = low // 8 | 4 + high // 8 << 8
        return self._build.value("permute", word >> low % 8, word >> high % 8, selector)

    def _integer(self, codes: Value, offset: Value | None) -> Value:
        build, bits = self._build, self._narrow.bits
        # With this exponent, the last bit of the fraction counts ones.
        magic = self._bias + self._fraction << self._fraction
        if offset is None:
            offset = self._constant(magic | 1 << bits - 1)
        biased = build.value("mask_or", codes, self._each(2**bits - 1), self._each(magic))
        return build.value("fsub", biased.view(self._type), offset)

    def _minifloat(self, codes: Value) -> Value:
        """Its fields go to the bottom of the exponent and the top of the fraction, which is right
        for subnormals too, and then only the exponent's bias is wrong. A NaN becomes a number."""
        build, fraction, bits = self._build, self._fraction, 32 // self._type.length
        (mantissa_bits, bias, *_), code_bits = MINIFLOATS[self._narrow.name], self._narrow.bits
        shift, signs = fraction - mantissa_bits, self._each(1 << bits - 1)
        magnitudes = codes << shift & self._each(2 ** (code_bits - 1) - 1 << shift)
        fields = build.value("mask_or", codes << bits - code_bits, signs, magnitudes)
        rebias = self._constant(2 * self._bias - bias << fraction)
        return build.value("fmul", fields.view(self._type), rebias)

    def _look_up(self, codes: Value) -> Value:
        """Four fp8 values. A `permute` is a table of eight bytes, so three make one of sixteen."""
        build, table = self._build, _table(self._narrow.name, self._wide.name)
        lower, upper = (
            build.value("permute", *it, codes & 0x7777) for it in (table[:2], table[2:])
        )
        selector = build.value("mask_or", codes >> 1, 0x4444, 0x3210)
        return build.value("permute", lower, upper, selector)

    def _each(self, bits: int) -> int:
        """A word with these bits in each of its values."""
        return bits if self._type == F32 else bits << 16 | bits

    def _constant(self, bits: int) -> Value:
        return self._build.constant(self._each(bits)).view(self._type)

    def _repeated(self, value: Value) -> Value:
        return self._build.vector([value.to(Type(self._type.element))] * self._type.length)


@cache
def _table(narrow: str, wide: str) -> tuple[int, ...]:
    """The fp8 code of each 4-bit code, in four words."""
    mantissa_bits, bias, *_ = MINIFLOATS[wide]
    steps = 1 << mantissa_bits
    normal = {
        (1 + it % steps / steps) * 2.0 ** (it // steps - bias): it for it in range(steps, 128)
    }
    codes = bytes(normal[abs(each)] | (each < 0) << 7 if each else 0 for each in _VALUES[narrow])
    return tuple(int.from_bytes(codes[start : start + 4], "little") for start in range(0, 16, 4))
