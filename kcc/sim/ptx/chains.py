"""A *chain* is some adjacent wgmmas with operands in shared memory, which are run in one go.

They read the same few ranges, and nothing can wait for one without the rest. So each range is
checked once for a warp, and the products are worked out once for a warpgroup. Each wgmma still has
a stamp of its own, and rounds its own sums.

That needs operands that `read_copied` can vouch for, and that no copy has written since the
warpgroup's first warp came. Otherwise they run one by one. Recording a read twice does no harm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kcc.sim.copies import Reads
from kcc.sim.footprint import CHUNK_BYTES, Footprint
from kcc.sim.order import ANY_LANE, STAMP_STEP, Access
from kcc.sim.ptx import matrices, wgmma
from kcc.sim.ptx.decoding import Step
from kcc.sim.ptx.knowledge import ALL
from kcc.sim.ptx.registers import reader
from kcc.sim.ptx.warp import Lanes, Values, Warp, common_values
from kcc.sim.ptx.wgmma import ROWS, WARPS, Multiply, Product, Side, Spoilt
from kcc.sim.shared_memory import Origins, SharedMemory


@dataclass(frozen=True, eq=False, slots=True)
class _Plan:
    """What follows from the values of a chain's descriptors and flags."""

    descriptors: Sequence[tuple[int, ...]]
    adds: Sequence[bool]
    a: Footprint
    b: Footprint
    """The operands of all the wgmmas, end to end."""
    reads_of_warp: Sequence[Sequence[Reads]]


class Shares(NamedTuple):
    """What a chain gives each warp of a warpgroup, for each wgmma."""

    plan: _Plan
    products: Values
    spoilt: Sequence[Sequence[dict[Spoilt, None]]] | None


class Chain:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self._multiplies = [it.execute for it in steps if isinstance(it.execute, Multiply)]
        self._lines = [step.line for step in steps]
        self._a, self._b = self._multiplies[0].a, self._multiplies[0].b
        self._sources = [each for it in self._multiplies for each in (*it.descriptors, it.adds)]
        self._values = reader(self._sources)

    @staticmethod
    def takes(steps: Sequence[Step], step: Step) -> bool:
        """Whether `step` may follow these, or begin a chain."""
        first, last = (steps[0] if steps else step).execute, step.execute
        if not (isinstance(first, Multiply) and isinstance(last, Multiply)):
            return False
        return not last.held and last.sign == 1 and (last.a, last.b) == (first.a, first.b)

    def try_run(self, warp: Warp, lanes: Lanes) -> bool:
        if lanes.bits != ALL or not warp.undefined.keys().isdisjoint(self._sources):
            return False
        if (plan := _cached_plan(self, *self._values(warp.values.raw))) is None:
            return False
        group, quarter = divmod(warp.index, WARPS)
        shared, issued = warp.workgroup.shared, warp.workgroup.products[group]
        stamps = warp.history.stamps(warp.products.timeline, self._lines, warp.name)
        # The chain's first wgmma, if another warp has issued it.
        first = issued[warp.product_count] if warp.product_count < len(issued) else None
        if first and not (first.shares and first.shares.plan is plan):
            return False
        if not first and len(warp.workgroup.warps) < WARPS * (group + 1):
            return False
        access = Access(stamps[-1], warp.knowledge.common(ALL), ANY_LANE, True)
        began = first.stamp if first else stamps[0]
        for reads in plan.reads_of_warp[quarter]:
            if not 0 < shared.read_copied(reads, access) < began:
                return False
        if not first:
            issued += map(Product, stamps, self._lines, plan.descriptors)
            first = issued[warp.product_count]
            first.shares = self._shares(shared, plan)
        assert first.shares
        self._accumulate(warp, first.shares, stamps)
        first.count_warp()
        warp.product_count += len(stamps)
        warp.products.latest = stamps[-1]
        return True

    def _accumulate(self, warp: Warp, shares: Shares, stamps: range) -> None:
        plan, products, spoilt = shares
        quarter = warp.index % WARPS
        for number, product in enumerate(products[quarter]):
            multiply, warp.line = self._multiplies[number], self._lines[number]
            fragment = wgmma.claim(warp, multiply.sums, multiply.sum_set, stamps[number])
            fragment.accumulate(warp, product, plan.adds[number])
            if spoilt:
                fragment.spoilt.update(spoilt[quarter][number])

    def _shares(self, shared: SharedMemory, plan: _Plan) -> Shares:
        count = len(self.steps)
        a, b = _stack(shared, plan.a, self._a, count), _stack(shared, plan.b, self._b, count)
        whole = np.matmul(a, b.swapaxes(1, 2)).astype(matrices.sum_type(self._a.kind))
        products = whole.reshape(count, WARPS, ROWS, -1).swapaxes(0, 1)
        blanks = _blanks(shared, plan.a), _blanks(shared, plan.b)
        return Shares(plan, products, _cached_spoilt(self, *blanks) if any(blanks) else None)

    def plan(self, *registers: bytes) -> _Plan | None:
        """None if some wgmma must report a hazard."""
        if (values := common_values(ALL, *registers)) is None:
            return None
        descriptors = list(zip(values[0::3], values[1::3], strict=True))
        if not all(matrices.is_simulated(each) for pair in descriptors for each in pair):
            return None
        a_of_warp = [
            [matrices.chunks(it, first, ROWS, self._a.transposed) for it in values[0::3]]
            for first in range(0, WARPS * ROWS, ROWS)
        ]
        a, b = (
            [matrices.chunks(it, 0, side.rows, side.transposed) for it in values[place::3]]
            for place, side in enumerate((self._a, self._b))
        )
        reads = [[*_by_range(each), *_by_range(b)] for each in a_of_warp]
        return _Plan(descriptors, list(map(bool, values[2::3])), _joined(a), _joined(b), reads)

    def spoilt(self, a: bytes | None, b: bytes | None) -> list[list[dict[Spoilt, None]]]:
        """For each warp and wgmma, given which chunks of the operands were never written."""
        rows, columns = self._blank_rows(a, self._a), self._blank_rows(b, self._b)
        return [
            [
                wgmma.spoilt_by(None if of_a is None else of_a[first : first + ROWS], of_b)
                for of_a, of_b in zip(rows, columns, strict=True)
            ]
            for first in range(0, WARPS * ROWS, ROWS)
        ]

    def _blank_rows(self, blanks: bytes | None, side: Side) -> Sequence[Origins | None]:
        """For each wgmma, its line in each row that is not all written, if there is one."""
        if blanks is None:
            return [None] * len(self.steps)
        of_bytes = np.frombuffer(blanks, np.bool_).repeat(CHUNK_BYTES).reshape(len(self.steps), -1)
        return [
            matrices.origins_of_rows(each * np.int32(line), side.rows, side.transposed)
            if each.any()
            else None
            for each, line in zip(of_bytes, self._lines, strict=True)
        ]


_cached_plan = lru_cache(1024)(Chain.plan)
_cached_spoilt = lru_cache(256)(Chain.spoilt)


def _stack(shared: SharedMemory, footprint: Footprint, side: Side, count: int) -> matrices.Floats:
    """A matrix [rows, k] for each wgmma."""
    values = matrices.decode(shared.peek(footprint), side.kind)
    if side.transposed:
        return values.reshape(count, -1, side.rows).swapaxes(1, 2)
    return values.reshape(count, side.rows, -1)


def _blanks(shared: SharedMemory, footprint: Footprint) -> bytes | None:
    return None if (flags := shared.blanks(footprint)) is None else flags.tobytes()


def _joined(footprints: Sequence[Footprint]) -> Footprint:
    return Footprint(np.concatenate([each.addresses for each in footprints]), CHUNK_BYTES)


def _by_range(footprints: Sequence[Footprint]) -> list[Reads]:
    """Gather the reads of successive wgmmas where they overlap or touch."""
    found: list[Reads] = []
    for age, footprint in sorted(enumerate(reversed(footprints)), key=lambda it: it[1].start):
        start, stop, parts = footprint.start, footprint.stop, ((footprint, age * STAMP_STEP),)
        if found and start <= found[-1].stop:
            before = found.pop()
            found.append(Reads(before.start, max(stop, before.stop), before.parts + parts))
        else:
            found.append(Reads(start, stop, parts))
    return found
