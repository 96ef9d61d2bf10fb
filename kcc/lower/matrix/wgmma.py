"""Hopper's matrix instructions, which read both operands from shared memory and finish later.

This is their planning. `wgmma_tiles` lists the tiles, and `wgmma_code` has the main loops and says
what a *round* is.
"""

from collections.abc import Iterator
from math import gcd

from kcc.lower.interfaces import RingMatrix, RingMultiplier
from kcc.lower.kernel import Context, Ring
from kcc.lower.kernel.trip_scales import scale_registers
from kcc.lower.matrix import wgmma_tiles
from kcc.lower.matrix.common import multiply_cycles, read_cycles, width_rules
from kcc.lower.matrix.wgmma_code import Multiplier, round_depth, skips_empty_bands
from kcc.lower.plan import (
    Budget,
    Constants,
    Cycles,
    Family,
    LaunchCycles,
    Memory,
    Options,
    Pins,
    Plan,
    Rules,
    Schedule,
    Tiling,
    Workload,
)
from kcc.lower.plan.registers import registers_at_launch
from kcc.lower.problem import Problem
from kcc.lower.symbolic import Number, blend, maximum
from kcc.targets.occupancy import occupancy

_REGISTERS_BESIDE_SUMS = 26
"""ptxas 13.0 stops with C7602 without these, whatever `setmaxnreg` would grant later."""
_LENT_TO_THE_EPILOGUE = 8
"""Of a partial sum's registers, which are idle by then."""
_REGISTERS_OF_A_CARRIER = 56
"""With fewer, the warps that carry scales spill if there are groups, or if K is open."""
_LANES_ALONG_A_ROW = 4
_MOST_RESIDENT = 4
_TRIPS_DURING_A_PROLOGUE = 8


class Wgmma(RingMatrix):
    name = "wgmma"
    # Loading them itself would cost a sixth of an H100's speed.
    from_ring = "by promotion", "by widening"

    def options(self, problem: Problem, pins: Pins, fine: bool) -> Options:
        widened = problem.operands[1].widened
        # While a kernel of kcc's own prepares A, memory has time to spare for B.
        early_trips = _TRIPS_DURING_A_PROLOGUE * bool(
            problem.preparation and not problem.grouping.count
        )
        keys = {"swap": (widened,), "ping_pong": (False,), "early_trips": (early_trips,)}
        if pins.get("swap", widened):
            tiles = list(wgmma_tiles.swapped_tiles(problem))
            warps = [(1, 8), (1, 12), (1, 4)]
            one_team = (1, 4)
        else:
            tiles = list(wgmma_tiles.usual_tiles(problem, fine))
            warps = [(8, 1), (12, 1), (4, 1), (4, 2), (8, 2), (16, 1)]
            one_team = (4, 1)
        return {**keys, "tile": tiles, "warps": [one_team] if pins.get("ping_pong") else warps}

    def families(self, problem: Problem) -> Iterator[Family]:
        return wgmma_tiles.families(problem)

    def families_for_few_tiles(self, problem: Problem) -> Iterator[Family]:
        return wgmma_tiles.families_for_few_tiles(problem)

    def key_rules(self, problem: Problem, schedule: Schedule) -> Rules:
        yield (
            bool(schedule.swap) or not problem.operands[1].widened,
            "swap",
            "narrow weights are widened in registers, which only wgmma's tall side can be in",
        )

    def tile_rules(self, tiling: Tiling) -> Rules:
        yield from width_rules(tiling)
        width = tiling.warp_tile[not tiling.swapped]
        yield (
            tiling.problem.instruction.sums == "f32" or width <= 32 or width % 16 == 0,
            "warps tile",
            "with int8, a warp's tile that is over 32 wide must be a multiple of 16",
        )
        needed = self.sum_registers(tiling) // tiling.bands + _REGISTERS_BESIDE_SUMS
        at_launch = registers_at_launch(tiling)
        yield (
            needed <= at_launch,
            "warps tile",
            f"one wgmma needs {needed} registers, and {tiling.math_warps} warps start with "
            f"{at_launch} each",
        )

    def registers(self, tiling: Tiling, memory: Memory) -> int:
        """Operands stay in shared memory unless they are widened. A partial sum is a whole band."""
        total = sum(
            scale_registers(tiling, it, tiling.footprint, from_ring=True) for it in self.from_ring
        )
        if tiling.problem.operands[1].widened:  # Four for each step, and one for its codes.
            total += round_depth(tiling) * 5 // tiling.step_depth
        if tiling.promotion_depth:
            total += max(0, self.sum_registers(tiling) // tiling.bands - _LENT_TO_THE_EPILOGUE)
        return total

    def service_registers(self, tiling: Tiling, memory: Memory) -> int:
        return _REGISTERS_OF_A_CARRIER * any(it.path == "register" for it in memory.streams[2:])

    def resident_workgroups(
        self, tiling: Tiling, memory: Memory, budget: Budget, threads: int
    ) -> int:
        """Left free, ptxas takes up to twice the registers that it needs. That matters only to
        tiles that are small enough to share a unit."""
        if tiling.turns > 1:
            return 1
        gathering = budget.service * tiling.problem.operands[0].gathered
        fewest = max(budget.sums + budget.working + _REGISTERS_BESIDE_SUMS, gathering)
        found = occupancy(tiling.target, threads, min(budget.at_launch, fewest), memory.size_bytes)
        return min(found.workgroups, _MOST_RESIDENT)

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        tiling, depth = plan.tiling, plan.schedule.tile[2]
        teams = tiling.tile_warps // plan.problem.instruction.warps
        carried = sum(each.scale_count for each in plan.streams if each.path == "register")
        beside = read_cycles(tiling, constants) * constants.read_percent
        beside += carried * constants.carried_scale_percent
        issuing = tiling.bands * depth // tiling.step_depth * constants.issue_cycles
        multiplying = multiply_cycles(tiling)
        chain = blend(multiplying // teams, issuing)
        if not round_depth(tiling):
            return Cycles((multiplying + beside // 100,), (chain,))
        rounds = tiling.bands * depth // round_depth(tiling)
        promoting, widening = (rounds * each for each in _round_cycles(tiling, constants))
        arithmetic = teams * (promoting + widening)
        beside += arithmetic * constants.arithmetic_percent
        pauses = promoting * constants.promotion_pause_percent
        pauses += widening * constants.widening_pause_percent
        return Cycles((blend(multiplying, arithmetic) + beside // 100,), (chain + pauses // 100,))

    def launch_cycles(self, plan: Plan, constants: Constants, workload: Workload) -> LaunchCycles:
        grouping, height = plan.problem.grouping, plan.schedule.tile[0]
        if not (skips_empty_bands(plan.tiling) and grouping.is_uneven):
            return LaunchCycles()
        # An empty tile that only fills up a cluster saves nothing, since it waits for the others.
        whole, halves = (grouping.usual_tile_rows(workload.m, height // it, 1) for it in (1, 2))
        each = multiply_cycles(plan.tiling) * constants.skipped_percent // 200
        empty_halves = maximum(2 * whole - halves, 0) * workload.tile_columns
        return LaunchCycles(skipped=empty_halves * workload.trips * each // workload.units)

    def code(self, context: Context, ring: Ring) -> RingMultiplier:
        return Multiplier(context, ring)


def _round_cycles(tiling: Tiling, constants: Constants) -> tuple[Number, Number]:
    """To promote one round's sums, and to widen its weights."""
    problem = tiling.problem
    promoting: Number = 0
    widening: Number = 0
    if tiling.promotion_depth:
        width = tiling.warp_tile[not tiling.swapped]
        each_lane = width * constants.promotion_percent
        each_lane += _scale_products(tiling) * constants.scale_product_percent
        promoting = constants.promotion_cycles + each_lane // 100
    if problem.operands[1].widened:
        for_128 = constants.widening_cycles
        for_128 += constants.folding_cycles * len(problem.scaled("by widening"))
        widening = for_128 * round_depth(tiling) // 128
    return promoting, widening


def _scale_products(tiling: Tiling) -> int:
    """How many scales a lane applies in a round, along the second operand."""
    for operand, _ in tiling.problem.scaled("by promotion"):
        if operand.axis != tiling.swapped:
            _, sharing = tiling.problem.sharing(tiling.problem.tensors[operand.scale_name])
            width = tiling.warp_tile[operand.axis]
            return min(width // gcd(width, sharing), width // _LANES_ALONG_A_ROW)
    return 0
