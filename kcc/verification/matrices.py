"""A and B as small integers times a power of two, stored in any format.

Each block's values are stored divided by its scale, which lets scales differ widely while the sums
stay small. Another `Draw` may give other values, as those in `full_range.py` do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from math import lcm, prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from kcc.dtypes import scale_of
from kcc.verification.formats import Spec, block_of, numpy_dtype
from kcc.verification.indices import Integers
from kcc.verification.intervals import Array

ZERO_POINTS = 3, 12, 0, 15, 6, 9, 1, 14, 5, 10, 2, 13, 4, 11, 7, 8
"""With 16 no code would mean zero, and sums could not stay small."""

_SHIFTS = {"int4": (0, 1), "int8": (0, 3, 1, 2), "fp4_e2m1": (1, -1, 0)}
_USUAL_SHIFTS = 1, -1, 0, 2, -2, 3, -3, 4
"""The powers of two that leave a type's integers representable."""
_VALUES_AT_ONCE = 2**16
"""So few that the steps of a draw stay in the cache."""
_PANEL_ROWS, _PACKED_PANEL_ROWS = 128, 512
"""The second is a multiple of the rows in a block of every packed layout."""
_KEPT_VALUES = 2**26


class Blocks(NamedTuple):
    scales: Array | None
    zeros: Array | None


class Draw(Protocol):
    """How an operand is made: first what its blocks share, and then its values."""

    @property
    def keys(self) -> Spec: ...

    def blocks(self, shape: tuple[int, ...], random: np.random.Generator, first: int) -> Blocks:
        """Whatever is dealt starts at card number `first`."""

    def values(
        self, shape: tuple[int, ...], blocks: Blocks, random: np.random.Generator
    ) -> Array: ...


@dataclass(frozen=True)
class Operand:
    """With groups, all of B's arrays have a leading axis. With a batch, so have A's."""

    values: Array
    """Those of int4 are their codes less 8, whatever the zero points."""
    scales: Array | None
    """Always [blocks of rows, blocks along K]."""
    block: tuple[int, int]
    transposed: bool = False
    zeros: Array | None = None
    """Zero points, shaped as the scales."""

    def arguments(self, name: str) -> dict[str, Array]:
        """As a checkpoint stores them."""
        values = self.values.swapaxes(-1, -2).copy() if self.transposed else self.values
        if values.dtype == numpy_dtype("int4"):
            values = _packed((values.astype(np.int8) + 8).view(np.uint8))
        elif values.dtype == numpy_dtype("fp4_e2m1"):
            values = _packed(values.view(np.uint8))
        arguments = {name: values}
        for suffix, array in ("scale", self.scales), ("zero", self.zeros):
            if array is not None:
                array = array.view(np.uint8) if array.dtype == numpy_dtype("e8m0") else array
                arguments[f"{name}_{suffix}"] = array if self.block[1] else array[..., 0]
        return arguments

    @property
    def rows(self) -> int:
        return int(self.values.shape[-2])

    def product(self, rows: Integers, b: Array) -> tuple[Array, None]:
        """These rows times those of B, with no error: f32 holds every sum but those in int32."""
        dtype = np.float64 if self.values.dtype == np.int8 else np.float32
        return self.scaled(rows).astype(dtype, copy=False) @ b.T, None

    def magnitudes(self, rows: Integers) -> Array:
        return np.asarray(np.abs(self.scaled(rows)))

    def scaled_in(self, group: int, rows: slice) -> Array:
        return self.of_group(group).scaled(rows)

    def of_group(self, group: int) -> "Operand":
        if self.values.ndim == 2:
            return self
        scales, zeros = (None if it is None else it[group] for it in (self.scales, self.zeros))
        return replace(self, values=self.values[group], scales=scales, zeros=zeros)

    def scaled(self, rows: slice | Integers) -> Array:
        values = self.values[rows].astype(np.float32)
        if self.zeros is not None:
            values += 8 - _spread(self.zeros, self.block, self.values.shape, rows)
        if self.scales is not None:
            values *= _spread(self.scales, self.block, self.values.shape, rows)
        return values


class Panels:
    """A B of which only some rows of one group are made at a time. See `panels.py`."""

    def __init__(self, draw: Draw, shape: tuple[int, ...]) -> None:
        self.groups, self.rows, self._k = (0, *shape)[-3:]
        self._draw, keys = draw, draw.keys
        self._block, self._transposed = block_of(keys), keys.get("layout") == "kn"
        least = _PACKED_PANEL_ROWS if keys.get("preshuffle") else _PANEL_ROWS
        self._height = lcm(least, self._block[0] or 1)
        self._panel = lru_cache(max(_KEPT_VALUES // (self._height * self._k), 2))(self._make)
        self.names = ("b", *(f"b_{key}" for key in ("scale", "zero") if keys.get(key)))

    def count(self, name: str) -> int:
        """The panels that an argument has in each group."""
        return -(-self.rows // self._height) if name == "b" or self._block[0] else 1

    def row_axis(self, name: str) -> int:
        """Within a group."""
        return int(name == "b" and self._transposed)

    def argument(self, name: str, group: int, index: int) -> Array:
        """One panel of it. With groups, its leading axis has length 1."""
        if name == "b":
            array = self._panel(group, index).arguments("b")[name]
        else:
            scales, zeros = self._blocks(group, index)
            array = Operand(np.empty(0), scales, self._block, zeros=zeros).arguments("b")[name]
        return array[None] if self.groups else array

    def scaled_in(self, group: int, rows: slice) -> Array:
        height = self._height
        parts = (
            self._panel(group, first // height).scaled(
                slice(max(rows.start - first, 0), rows.stop - first)
            )
            for first in range(rows.start // height * height, rows.stop, height)
        )
        return np.concatenate(list(parts))

    def _shape(self, index: int) -> tuple[int, int]:
        return min(self._height, self.rows - index * self._height), self._k

    def _blocks(self, group: int, index: int) -> Blocks:
        index *= bool(self._block[0])  # One scale may serve all rows.
        random = np.random.default_rng((0, self.rows, group, index))
        # A panel may have too few scales to be dealt every factor.
        first = int(random.integers(len(_USUAL_SHIFTS))) if self._block[0] else group
        return self._draw.blocks(self._shape(index), random, first)

    def _make(self, group: int, index: int) -> Operand:
        random = np.random.default_rng((1, self.rows, group, index))
        blocks = self._blocks(group, index)
        values = self._draw.values(self._shape(index), blocks, random)
        return Operand(values, blocks.scales, self._block, self._transposed, blocks.zeros)


def make_operand(draw: Draw, shape: tuple[int, ...], random: np.random.Generator) -> Operand:
    blocks, transposed = draw.blocks(shape, random, 0), draw.keys.get("layout") == "kn"
    values = draw.values(shape, blocks, random)
    return Operand(values, blocks.scales, block_of(draw.keys), transposed, blocks.zeros)


def count_blocks(keys: Spec, shape: tuple[int, ...]) -> list[int]:
    sizes = zip(shape[-2:], block_of(keys), strict=True)
    return [*shape[:-2], *(-(-size // each) if each else 1 for size, each in sizes)]


def deal(deck: Sequence[int], counts: list[int], random: np.random.Generator, first: int) -> Array:
    """Dealt out rather than drawn, so that a few are all different. Each is a byte."""
    cards = np.roll(deck, -first).astype(np.int8 if min(deck) < 0 else np.uint8)
    return random.permutation(np.resize(cards, prod(counts))).reshape(counts)


@dataclass(frozen=True)
class SmallIntegers:
    """Once scaled, its values are integers from `pool` times 2 to the `exponent`.

    Each row gets a sign and one of `gains`.
    """

    keys: Spec
    pool: Array
    exponent: int
    gains: Sequence[float] = (1,)
    mask: Array | None = None
    """Along K: where values need not be zero."""

    def blocks(self, shape: tuple[int, ...], random: np.random.Generator, first: int) -> Blocks:
        if "scale" not in self.keys:
            return Blocks(None, None)
        keys, counts = self.keys, count_blocks(self.keys, shape)
        shifts = deal(_SHIFTS.get(keys["dtype"], _USUAL_SHIFTS), counts, random, first)
        scales = np.exp2(self.exponent - shifts.astype(np.float32))
        zeros = deal(ZERO_POINTS, counts, random, first) if keys.get("zero") else None
        return Blocks(scales.astype(numpy_dtype(scale_of(keys["scale"])[1])), zeros)

    def values(self, shape: tuple[int, ...], blocks: Blocks, random: np.random.Generator) -> Array:
        dtype, block, plane = self.keys["dtype"], block_of(self.keys), shape[-2:]
        values, (scales, zeros) = np.empty(shape, numpy_dtype(dtype)), blocks
        signs = random.choice(np.array([-1, 1], np.float32), (*shape[:-1], 1))
        signs *= np.resize(self.gains, signs.shape) * 2.0**self.exponent
        step = max(1, _VALUES_AT_ONCE // shape[-1])
        for group in np.ndindex(*shape[:-2]):
            for rows in (slice(first, first + step) for first in range(0, plane[0], step)):
                part, factors = values[group][rows], signs[group][rows]
                if scales is not None:
                    factors = factors / _spread(scales[group], block, plane, rows)
                indices = random.integers(self.pool.size, size=part.shape, dtype=np.uint16)
                drawn = self.pool.take(indices) * factors
                if self.mask is not None:
                    drawn *= self.mask
                if zeros is not None:  # Of a small value and its negation, one has a code.
                    shifts = _spread(zeros[group], block, plane, rows) - 8
                    has_code = (drawn + shifts >= -8) & (drawn + shifts <= 7)
                    drawn = np.where(has_code, drawn, -drawn) + shifts
                drawn = drawn.clip(-8, 7) if dtype == "int4" else drawn
                part[...] = _from_bf16(part.dtype).take(drawn.view(np.uint32) >> 16)
        return values


@cache
def _from_bf16(dtype: np.dtype[Any]) -> Array:
    """By its bits. Every value drawn is exact in bf16, and a table is far quicker than a cast."""
    with np.errstate(all="ignore"):
        return (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32).astype(dtype)


def _packed(codes: Array) -> Array:
    pairs: Array = codes[..., 0::2] | codes[..., 1::2] << 4
    return pairs


def _spread(
    scales: Array, block: tuple[int, int], shape: tuple[int, ...], rows: slice | Integers
) -> Array:
    """The scale of each value in `rows`, as an array that broadcasts to them."""
    of_rows = scales[np.arange(shape[0])[rows] // (block[0] or shape[0])].astype(np.float32)
    return of_rows.repeat(block[1], axis=1)[:, : shape[1]] if block[1] else of_rows
