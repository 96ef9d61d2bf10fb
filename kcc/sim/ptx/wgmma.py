"""Hopper's warpgroup matrix multiply. Each warp computes its own 16 of the 64 rows.

Sums of floats are in f32, rounded to nearest, so they equal the card's only where they are exact.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from kcc.sim.footprint import CHUNK_BYTES, Footprint
from kcc.sim.order import ANY_LANE, Access
from kcc.sim.ptx import matrices
from kcc.sim.ptx.decoding import DecodeError, Execute, Operands, Step, Table
from kcc.sim.ptx.knowledge import ALL
from kcc.sim.ptx.registers import TYPES
from kcc.sim.ptx.warp import (
    LANE_IDS,
    WARP_SIZE,
    Lanes,
    Undefined,
    Values,
    Warp,
    Workgroup,
    doubts_of,
)
from kcc.sim.shared_memory import Origins

TABLE = Table()

_WARPS, _ROWS = 4, 16
_ROWS_OF_WARP = [range(_ROWS * index, _ROWS * (index + 1)) for index in range(_WARPS)]


@dataclass(slots=True)
class Fragment:
    """Registers that a wgmma was the last to touch."""

    registers: tuple[int, ...]
    members: frozenset[int]
    """The same, as a set."""
    stamp: int = 0
    sums: Values | None = None
    """An accumulator's values, as a matrix. They reach its registers only once those are needed."""
    spoilt: "dict[_Spoilt, None]" = field(default_factory=dict)
    """What undefined operands have done to them, in order. That waits likewise."""

    def flush(self, warp: Warp) -> None:
        if self.sums is not None:
            warp.values.unstack(self.registers, _to_lanes(self.sums))
            self.sums = None
        if self.spoilt:
            _spread(warp, _doubts(self.registers, *self.spoilt))
            self.spoilt.clear()


_Spoilt = tuple[bytes | None, bytes | None]
"""The `Origins` of a product's rows and of its columns, on each side that has undefined data."""


class _Places(NamedTuple):
    """Where a wgmma's operands lie in shared memory."""

    a: Footprint
    b: Footprint
    a_of_warp: list[Footprint]


@dataclass(slots=True)
class Product:
    """A wgmma, as the first warp of its warpgroup to reach it issued it."""

    stamp: int
    line: int
    descriptors: tuple[int, ...]
    warps_left: int = _WARPS
    places: _Places | None = None
    whole: Values | None = None
    """Each warp's rows of A times B, as shared memory was at `stamp`. Kept until all have come."""
    a_origins: Origins | None = None
    b_origins: Origins | None = None
    """For each row of those operands, if any was undefined."""


def try_reclaim(warp: Warp, registers: frozenset[int]) -> bool:
    """Hand registers back to other instructions, if their wgmma is known to be over."""
    clock, is_free = warp.knowledge.common(ALL), True
    for fragment in [it for it in warp.fragments.values() if not it.members.isdisjoint(registers)]:
        if clock.covers(fragment.stamp):
            fragment.flush(warp)
            del warp.fragments[fragment.registers[0]]
            warp.held -= fragment.members
        else:
            is_free = False
    return is_free


def reclaim(warp: Warp, registers: Collection[int]) -> None:
    if not try_reclaim(warp, frozenset(registers)):
        first = next(filter(warp.held.__contains__, registers))
        stamp = next(it.stamp for it in warp.fragments.values() if first in it.members)
        raise warp.hazard("a register is used while a wgmma may still be using it", stamp)


def check_warpgroups(workgroup: Workgroup) -> None:
    for group, products in workgroup.products.items():
        for warp in workgroup.warps[_WARPS * group :][:_WARPS]:
            if warp.product_count < len(products):
                problem = f"{warp.name} skips a wgmma of its warpgroup"
                raise warp.history.hazard(problem, products[warp.product_count].stamp)


def _claim(warp: Warp, registers: tuple[int, ...], members: frozenset[int], stamp: int) -> Fragment:
    """Take registers for a wgmma. One that has just used these same ones needs no fence."""
    fragment = warp.fragments.get(registers[0])
    if fragment is None or fragment.registers != registers:
        if not warp.held.isdisjoint(members):
            reclaim(warp, registers)
        if not warp.has_wgmma_fence:
            raise warp.hazard("no wgmma.fence comes before the first wgmma")
        if uses := [it for it in warp.since_wgmma_fence if not it.registers.isdisjoint(members)]:
            steps = (step for it in uses for step in ([it] if isinstance(it, Step) else it.steps))
            line = max(step.line for step in steps if not step.registers.isdisjoint(members))
            problem = "no wgmma.fence lies between a register's use and a wgmma"
            raise warp.hazard(problem, (line, warp.name))
        fragment = warp.fragments[registers[0]] = Fragment(registers, members)
        warp.held |= members
    fragment.stamp = stamp
    return fragment


def _keep_in_step(warp: Warp, stamp: int, descriptors: tuple[int, ...]) -> Product:
    products = warp.workgroup.products[group := warp.index // _WARPS]
    if warp.product_count == len(products):
        if len(warp.workgroup.warps) < _WARPS * (group + 1):
            raise warp.hazard("a wgmma needs a whole warpgroup of 4 warps")
        products.append(Product(stamp, warp.line, descriptors))
    product = products[warp.product_count]
    if product.descriptors != descriptors or product.line != warp.line:
        problem = "the warps of a warpgroup disagree on a wgmma or its descriptors"
        raise warp.hazard(problem, product.stamp)
    warp.product_count += 1
    product.warps_left -= 1
    return product


class _Side(NamedTuple):
    """An operand in shared memory."""

    kind: str
    transposed: bool
    rows: int


@lru_cache(maxsize=4096)
def _places(descriptors: tuple[int, ...], a: _Side, b: _Side) -> _Places | None:
    if not all(map(matrices.is_simulated, descriptors)):
        return None
    return _Places(
        matrices.chunks(descriptors[0], 0, a.rows, a.transposed),
        matrices.chunks(descriptors[1], 0, b.rows, b.transposed),
        [matrices.chunks(descriptors[0], it.start, _ROWS, a.transposed) for it in _ROWS_OF_WARP],
    )


def _share_of_whole(
    warp: Warp, product: Product, sides: tuple[_Side, _Side], access: Access
) -> Values | None:
    """A warp's rows of a product that is worked out once for its warpgroup.

    That needs operands that no copy has written since the first warp came, and that `read_copied`
    can vouch for. If they are not, return None. Recording a read twice does no harm.
    """
    shared, quarter, whole = warp.workgroup.shared, warp.index % _WARPS, product.whole
    if not product.warps_left:
        product.whole = None
    if is_first := access.stamp == product.stamp:
        product.places = _places(product.descriptors, *sides)
    if not (
        (places := product.places)
        and 0 < shared.read_copied(places.a_of_warp[quarter], access) < product.stamp
        and 0 < shared.read_copied(places.b, access) < product.stamp
    ):
        return None
    if is_first:
        a, b = sides
        left = matrices.from_chunks(shared.peek(places.a), a.kind, a.rows, a.transposed)
        right = matrices.from_chunks(shared.peek(places.b), b.kind, b.rows, b.transposed)
        whole = matrices.multiply(left, right).astype(matrices.sum_type(a.kind))
        whole = product.whole = whole.reshape(_WARPS, _ROWS, -1)
        product.a_origins = _blank_rows(warp, places.a, a)
        product.b_origins = _blank_rows(warp, places.b, b)
    return None if whole is None else whole[quarter]


def _blank_rows(warp: Warp, place: Footprint, side: _Side) -> Origins | None:
    if (blanks := warp.workgroup.shared.blanks(place)) is None:
        return None
    return _origins_of_rows(blanks.tobytes(), side, warp.line)


@lru_cache(maxsize=1024)
def _origins_of_rows(blanks: bytes, side: _Side, line: int) -> Origins:
    origins = np.frombuffer(blanks, np.bool_).repeat(CHUNK_BYTES) * np.int32(line)
    return matrices.origins_of_rows(origins, side.rows, side.transposed)


def _from_registers(warp: Warp, fragment: Fragment, kind: str) -> tuple[Values, Origins | None]:
    """Register 2j + i of lane 4r + c holds word 4j + c of row 8i + r."""
    fragment.flush(warp)
    registers = fragment.registers
    words = warp.values.stack(registers).reshape(2, 2, 8, 4)
    values = matrices.decode(words.transpose(1, 2, 0, 3).reshape(_ROWS, -1).copy(), kind)
    if not warp.doubt(registers, ALL):
        return values, None
    doubts = [warp.doubt((register,), ALL) or Undefined(0, 0) for register in registers]
    origins = np.array([(it.lanes >> LANE_IDS & 1) * it.origin for it in doubts], np.int32)
    return values, origins.reshape(2, _ROWS, 4).max(axis=(0, 2))


def _to_lanes(matrix: Values) -> Values:
    """Register 4j + 2i + e of lane 4r + c holds row 8i + r, column 8j + 2c + e."""
    return matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, WARP_SIZE)


def _from_lanes(registers: Values) -> Values:
    return registers.reshape(-1, 2, 2, 8, 4).transpose(1, 3, 0, 4, 2).copy().reshape(_ROWS, -1)


def _accumulate(warp: Warp, fragment: Fragment, product: Values, adds: bool) -> None:
    if not adds:
        warp.define(warp.undefined.keys() & fragment.members, ALL)
        fragment.sums = product
        fragment.spoilt.clear()
        return
    if fragment.sums is None:
        for register in warp.undefined.keys() & fragment.members:
            warp.redefine(register, ALL, warp.doubt((register,), ALL))
        fragment.sums = _from_lanes(warp.values.stack(fragment.registers).view(product.dtype))
    elif fragment.sums.dtype != product.dtype:
        fragment.sums = fragment.sums.view(product.dtype)
    fragment.sums += product


@lru_cache(maxsize=1024)
def _doubts(registers: tuple[int, ...], *spoilt: _Spoilt) -> dict[int, Undefined]:
    """An undefined row of A spoils that row of the sums, and one of B that column."""
    origins = np.zeros((_ROWS, 2 * len(registers)), np.int32)
    for sides in spoilt:
        for side, shape in zip(sides, ((-1, 1), (1, -1)), strict=True):
            if side:
                np.maximum(origins, np.frombuffer(side, np.int32).reshape(shape), out=origins)
    return {at: it for at, it in zip(registers, doubts_of(_to_lanes(origins)), strict=True) if it}


def _spread(warp: Warp, doubts: dict[int, Undefined]) -> None:
    undefined = warp.undefined
    before = {each: undefined[each].lanes for each in undefined.keys() & doubts.keys()}
    undefined.update(doubts)
    for register, lanes in before.items():
        if lanes & ~(doubt := doubts[register]).lanes:
            undefined[register] = Undefined(lanes | doubt.lanes, doubt.origin)


_PRODUCT = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)"


@TABLE.add(rf"{_PRODUCT}k16\.f32\.(b?f16)\.(\2)")
@TABLE.add(rf"{_PRODUCT}k32\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)")
@TABLE.add(rf"{_PRODUCT}k32\.s32\.([su]8)\.([su]8)")
def _multiply(operands: Operands, width: str, a_kind: str, b_kind: str) -> Execute:
    sum_type = matrices.sum_type(a_kind)
    is_integer = sum_type.kind == "i"
    if (n := int(width)) not in range(8, 257, 8):
        raise DecodeError("n must be a multiple of 8, up to 256")
    if is_integer and n not in matrices.INTEGER_WIDTHS:
        raise DecodeError("for integers, an n above 32 must be a multiple of 16")
    sums = operands.vector("b32", n // 2, written=True)
    in_registers = operands.remaining[:1] and operands.remaining[0].startswith("{")
    held = operands.vector("b32", 4) if in_registers else ()
    sum_set, held_set = frozenset(sums), frozenset(held)
    operands.fragments = sum_set | held_set
    descriptors = [operands.source("b64") for _ in range(1 if held else 2)]
    accumulate = operands.source("pred")
    sign = 1 if is_integer else operands.immediate((-1, 1)) * operands.immediate((-1, 1))
    may_transpose = TYPES[a_kind].itemsize == 2
    a_transposed = bool(may_transpose and not held and operands.immediate((0, 1)))
    b_transposed = bool(may_transpose and operands.immediate((0, 1)))

    sides = _Side(a_kind, a_transposed, _WARPS * _ROWS), _Side(b_kind, b_transposed, n)

    def execute(warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes)
        stamp = warp.issue(warp.products)
        access = Access(stamp, warp.knowledge.common(ALL), ANY_LANE, True)
        given = warp.uniforms(descriptors, lanes)
        issued = _keep_in_step(warp, stamp, given)
        product = None if held or sign < 0 else _share_of_whole(warp, issued, sides, access)
        if product is None:
            read = partial(matrices.read, warp, warp.workgroup)
            if held:
                a, a_origins = _from_registers(warp, _claim(warp, held, held_set, stamp), a_kind)
            else:
                rows = _ROWS_OF_WARP[warp.index % _WARPS]
                a, a_origins = read(given[0], rows, a_kind, a_transposed, access)
            b, b_origins = read(given[-1], range(n), b_kind, b_transposed, access)
            product = matrices.multiply(a if sign == 1 else -a, b).astype(sum_type)
        else:
            a_origins, b_origins = issued.a_origins, issued.b_origins
            if a_origins is not None:
                a_origins = a_origins[_ROWS * (warp.index % _WARPS) :][:_ROWS]
        fragment = _claim(warp, sums, sum_set, stamp)
        _accumulate(warp, fragment, product, warp.uniform(accumulate, lanes) != 0)
        if a_origins is not None:
            fragment.spoilt[a_origins.tobytes(), None] = None
        if b_origins is not None:
            fragment.spoilt[None, b_origins.tobytes()] = None

    return execute


@TABLE.add(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned")
def _order(operands: Operands, action: str) -> Execute:
    pending = operands.immediate(range(256)) if action == "wait_group" else 0

    def execute(warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes)
        if action == "fence":
            warp.has_wgmma_fence = True
            warp.since_wgmma_fence.clear()
        elif action == "commit_group":
            warp.products.commit()
        else:
            warp.knowledge.learn(ALL, warp.products.wait(pending))

    return execute
