"""Hopper's warpgroup matrix multiply. Each warp computes its own 16 of the 64 rows.

Sums of floats are in f32, rounded to nearest, so they equal the card's only where they are exact.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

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

if TYPE_CHECKING:
    from kcc.sim.ptx.chains import Shares

TABLE = Table()

WARPS, ROWS = 4, 16
"""Those of a warpgroup, and those of the sums that each warp holds."""

Spoilt = tuple[bytes | None, bytes | None]
"""The `Origins` of a product's rows and of its columns, on each side that has undefined data."""


@dataclass(slots=True)
class Fragment:
    """Registers that a wgmma was the last to touch."""

    registers: tuple[int, ...]
    members: frozenset[int]
    """The same, as a set."""
    stamp: int = 0
    sums: Values | None = None
    """An accumulator's values, as a matrix. They reach its registers only once those are needed."""
    spoilt: dict[Spoilt, None] = field(default_factory=dict)
    """What undefined operands have done to them, in order. That waits likewise."""

    def accumulate(self, warp: Warp, product: Values, adds: bool) -> None:
        if not adds:
            warp.define(warp.undefined.keys() & self.members, ALL)
            self.sums = product
            self.spoilt.clear()
            return
        if self.sums is None:
            for register in warp.undefined.keys() & self.members:
                warp.redefine(register, ALL, warp.doubt((register,), ALL))
            self.sums = _from_lanes(warp.values.stack(self.registers).view(product.dtype))
        elif self.sums.dtype != product.dtype:
            self.sums = self.sums.view(product.dtype)
        self.sums += product

    def flush(self, warp: Warp) -> None:
        if self.sums is not None:
            warp.values.unstack(self.registers, _to_lanes(self.sums))
            self.sums = None
        if self.spoilt:
            _spread(warp, _doubts(self.registers, *self.spoilt))
            self.spoilt.clear()


@dataclass(slots=True)
class Product:
    """A wgmma, as the first warp of its warpgroup to reach it issued it."""

    stamp: int
    line: int
    descriptors: tuple[int, ...]
    warps_left: int = WARPS
    shares: "Shares | None" = None
    """Those of the chain that it begins, as shared memory was at `stamp`."""

    def count_warp(self) -> None:
        self.warps_left -= 1
        if not self.warps_left:
            self.shares = None


def try_reclaim(warp: Warp, registers: frozenset[int]) -> bool:
    """Hand registers back to other instructions, if their wgmma is known to be over."""
    if warp.held.isdisjoint(registers):
        return True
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
        for warp in workgroup.warps[WARPS * group :][:WARPS]:
            if warp.product_count < len(products):
                problem = f"{warp.name} skips a wgmma of its warpgroup"
                raise warp.history.hazard(problem, products[warp.product_count].stamp)


def claim(warp: Warp, registers: tuple[int, ...], members: frozenset[int], stamp: int) -> Fragment:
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


def _keep_in_step(warp: Warp, stamp: int, descriptors: tuple[int, ...]) -> None:
    products = warp.workgroup.products[group := warp.index // WARPS]
    if warp.product_count == len(products):
        if len(warp.workgroup.warps) < WARPS * (group + 1):
            raise warp.hazard("a wgmma needs a whole warpgroup of 4 warps")
        products.append(Product(stamp, warp.line, descriptors))
    product = products[warp.product_count]
    if product.descriptors != descriptors or product.line != warp.line:
        problem = "the warps of a warpgroup disagree on a wgmma or its descriptors"
        raise warp.hazard(problem, product.stamp)
    warp.product_count += 1
    product.count_warp()


def _from_registers(warp: Warp, fragment: Fragment, kind: str) -> tuple[Values, Origins | None]:
    """Register 2j + i of lane 4r + c holds word 4j + c of row 8i + r."""
    fragment.flush(warp)
    registers = fragment.registers
    words = warp.values.stack(registers).reshape(2, 2, 8, 4)
    values = matrices.decode(words.transpose(1, 2, 0, 3).reshape(ROWS, -1).copy(), kind)
    if not warp.doubt(registers, ALL):
        return values, None
    doubts = [warp.doubt((register,), ALL) or Undefined(0, 0) for register in registers]
    origins = np.array([(it.lanes >> LANE_IDS & 1) * it.origin for it in doubts], np.int32)
    return values, origins.reshape(2, ROWS, 4).max(axis=(0, 2))


def _to_lanes(matrix: Values) -> Values:
    """Register 4j + 2i + e of lane 4r + c holds row 8i + r, column 8j + 2c + e."""
    return matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, WARP_SIZE)


def _from_lanes(registers: Values) -> Values:
    return registers.reshape(-1, 2, 2, 8, 4).transpose(1, 3, 0, 4, 2).copy().reshape(ROWS, -1)


def spoilt_by(rows: Origins | None, columns: Origins | None) -> dict[Spoilt, None]:
    found: dict[Spoilt, None] = {}
    if rows is not None:
        found[rows.tobytes(), None] = None
    if columns is not None:
        found[None, columns.tobytes()] = None
    return found


@lru_cache(maxsize=1024)
def _doubts(registers: tuple[int, ...], *spoilt: Spoilt) -> dict[int, Undefined]:
    """An undefined row of A spoils that row of the sums, and one of B that column."""
    origins = np.zeros((ROWS, 2 * len(registers)), np.int32)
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


class Side(NamedTuple):
    """An operand in shared memory."""

    kind: str
    transposed: bool
    rows: int


@dataclass(frozen=True, eq=False, slots=True)
class Multiply:
    """The `Execute` of a wgmma. Most are run by `chains.py` instead."""

    sums: tuple[int, ...]
    sum_set: frozenset[int]
    held: tuple[int, ...]
    """The registers of A, if it is not in shared memory."""
    descriptors: tuple[int, ...]
    adds: int
    """The predicate that says whether to keep the sums so far."""
    sign: int
    a: Side
    b: Side

    def __call__(self, warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes)
        stamp = warp.issue(warp.products)
        access = Access(stamp, warp.knowledge.common(ALL), ANY_LANE, True)
        given = warp.uniforms(self.descriptors, lanes)
        _keep_in_step(warp, stamp, given)
        read = partial(matrices.read, warp, warp.workgroup)
        if self.held:
            held = claim(warp, self.held, frozenset(self.held), stamp)
            a, a_origins = _from_registers(warp, held, self.a.kind)
        else:
            rows = range(first := warp.index % WARPS * ROWS, first + ROWS)
            a, a_origins = read(given[0], rows, self.a.kind, self.a.transposed, access)
        b, b_origins = read(given[-1], range(self.b.rows), self.b.kind, self.b.transposed, access)
        product = matrices.multiply(a if self.sign == 1 else -a, b)
        fragment = claim(warp, self.sums, self.sum_set, stamp)
        adds = warp.uniform(self.adds, lanes) != 0
        fragment.accumulate(warp, product.astype(matrices.sum_type(self.a.kind)), adds)
        fragment.spoilt.update(spoilt_by(a_origins, b_origins))


_PRODUCT = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)"


@TABLE.add(rf"{_PRODUCT}k16\.f32\.(b?f16)\.(\2)")
@TABLE.add(rf"{_PRODUCT}k32\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)")
@TABLE.add(rf"{_PRODUCT}k32\.s32\.([su]8)\.([su]8)")
def _multiply(operands: Operands, width: str, a_kind: str, b_kind: str) -> Execute:
    is_integer = matrices.sum_type(a_kind).kind == "i"
    if (n := int(width)) not in range(8, 257, 8):
        raise DecodeError("n must be a multiple of 8, up to 256")
    if is_integer and n not in matrices.INTEGER_WIDTHS:
        raise DecodeError("for integers, an n above 32 must be a multiple of 16")
    sums = operands.vector("b32", n // 2, written=True)
    in_registers = operands.remaining[:1] and operands.remaining[0].startswith("{")
    held = operands.vector("b32", 4) if in_registers else ()
    operands.fragments = frozenset(sums + held)
    descriptors = tuple(operands.source("b64") for _ in range(1 if held else 2))
    adds = operands.source("pred")
    sign = 1 if is_integer else operands.immediate((-1, 1)) * operands.immediate((-1, 1))
    may_transpose = TYPES[a_kind].itemsize == 2
    a_transposed = bool(may_transpose and not held and operands.immediate((0, 1)))
    b_transposed = bool(may_transpose and operands.immediate((0, 1)))
    sides = Side(a_kind, a_transposed, WARPS * ROWS), Side(b_kind, b_transposed, n)
    return Multiply(sums, frozenset(sums), held, descriptors, adds, sign, *sides)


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
