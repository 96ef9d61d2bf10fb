"""Fragments from a ring that other warps fill.

Each warp waits for a stage, reads and multiplies it step by step, and hands it back. The order
within a trip is left to the assembler, since these warps have no copies to fit between multiplies.
"""

from functools import cache, partial
from itertools import product
from typing import NamedTuple

from kcc.ir import Value
from kcc.lower.interfaces import RingMatrix, RingMultiplier, SumHooks, Sums
from kcc.lower.kernel import Context, Item, Place, Promotion, Ring, WarpTile, Work
from kcc.lower.kernel.steps import Multiply
from kcc.lower.kernel.trip_scales import Found
from kcc.lower.matrix.fragments import FragmentMultiplier, FragmentsInRegisters, fragments_of
from kcc.lower.plan import Schedule, Tiling


class RingFragments(FragmentsInRegisters, RingMatrix):
    name = "ring_fragments"

    def step_rows(self, schedule: Schedule) -> int:
        return schedule.tile[1] // schedule.warps[1] + 32

    def operand_registers(self, tiling: Tiling) -> int:
        """A step's B, and two bands of A."""
        a, b = (each.multiplied for each in tiling.problem.operands)
        size_bytes = 2 * tiling.atom[0] * a.bytes_of(tiling.step_depth)
        size_bytes += tiling.warp_tile[1] * b.bytes_of(tiling.step_depth)
        return size_bytes // (4 * tiling.target.warp_lanes)

    def code(self, context: Context, ring: Ring) -> RingMultiplier:
        return _Multiplier(context, ring)


class _State(NamedTuple):
    sums: dict[tuple[int, int], list[Value]]
    """Apart, or LLVM carries them round the loop in pairs, and ptxas then copies them."""
    place: Place
    scales: Found


def _apart(sums: Sums) -> dict[tuple[int, int], list[Value]]:
    return {block: [it[at] for at in range(it.type.length)] for block, it in sums.items()}


class _Multiplier:
    def __init__(self, context: Context, ring: Ring) -> None:
        self._context, self._build, self._ring = context, context.build, ring

    def initialise(self, writers: int) -> None:
        self._ring.initialise(writers, readers=self._context.tiling.tile_warps)

    def open(self) -> None:
        self._build.emit("workgroup.sync")

    def serve(self, work: Work, warp: Value) -> None:
        """It has no service warps."""

    def close(self) -> None:
        """Nothing outlives its warps."""

    def sum_tile(self, item: Item, place: Place, hooks: SumHooks) -> tuple[WarpTile, Place]:
        hooks.load_ahead()
        context, build, ring = self._context, self._build, self._ring
        matrix, promotion = FragmentMultiplier(context, item), Promotion(context)
        corner = context.warp_corner(item)

        def load_scales(trip: Value | int) -> Found:
            k_tile = item.k.tile(trip)
            return promotion.load(corner, k_tile) | matrix.load_scales(corner, k_tile)

        def trip(index: Value, state: _State) -> _State:
            next_scales = load_scales(index + 1)
            ring.wait_until_full(state.place)
            sums = self._multiply_stage(matrix, promotion, state)
            # An arrive does not wait for reads in flight, which TMA could then overtake.
            build.emit("proxy.fence")
            build.emit("warp.sync")
            ring.release(state.place.stage)
            return _State(_apart(sums), ring.advance(state.place), next_scales)

        first = _State(_apart(matrix.zeros()), place, load_scales(0))
        last = build.loop(0, item.k.trips, 1, trip, first, name="trip", never_empty=True)
        hooks.after_last_stage()
        return matrix.collect(self._joined(last)), last.place

    def _joined(self, state: _State) -> Sums:
        return {block: self._build.vector(each) for block, each in state.sums.items()}

    def _multiply_stage(
        self, matrix: FragmentMultiplier, promotion: Promotion, state: _State
    ) -> Sums:
        plan, tiling, sums = self._context.plan, self._context.tiling, self._joined(state)
        read = cache(partial(matrix.read, stage=state.place.stage))
        add_product = matrix.multiplier(state.scales)
        parts = range(tiling.step_depth // plan.problem.instruction.depth)
        for step in range(plan.schedule.tile[2] // tiling.step_depth):
            add = promotion.adder(state.scales, step * tiling.step_depth)
            for block in product(range(tiling.atoms[0]), range(tiling.atoms[1])):
                whole = Multiply(*block, step, 0)
                held = {each: read(each) for each in fragments_of(plan, whole)}
                total = matrix.zero if tiling.promotion_depth else sums[block]
                for part in parts:
                    total = add_product(whole._replace(part=part), held, total)
                if tiling.promotion_depth:
                    total = matrix.promote(add, whole, sums[block], total)
                sums[block] = total
        return sums
