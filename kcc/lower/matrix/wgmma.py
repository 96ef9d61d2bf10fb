"""Hopper's matrix instructions, which read both operands from shared memory and finish later.

This is their planning. `wgmma_code` has the main loops, and says what a *round* is.
"""

from collections.abc import Iterator
from itertools import product

from kcc.lower.interfaces import RingMatrix, RingMultiplier
from kcc.lower.kernel import Context, Ring
from kcc.lower.kernel.trip_scales import scale_registers
from kcc.lower.matrix.common import multiply_cycles, read_cycles, width_rules
from kcc.lower.matrix.wgmma_code import Multiplier, round_depth
from kcc.lower.plan import (
    Budget,
    Constants,
    Cycles,
    Family,
    Memory,
    Options,
    Pins,
    Plan,
    Rules,
    Schedule,
    Tiling,
)
from kcc.lower.plan.registers import registers_at_launch
from kcc.lower.problem import Problem, Shape
from kcc.targets.occupancy import occupancy

_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_FINE_WIDTHS = tuple(range(16, 257, 16))
"""One of these may just fill the last wave."""
_NARROW_HEIGHTS = (8, 16, 32, 64, 128)
_TALL_HEIGHTS = (96, 160, 192, 256)
"""With one accumulator there is room for these, over which widening is spread further."""
_WIDENED_DEPTHS = (128, 256)
_REGISTERS_BESIDE_SUMS = 26
"""ptxas 13.0 stops with C7602 without these, whatever `setmaxnreg` would grant later."""
_LENT_TO_THE_EPILOGUE = 8
"""Of a partial sum's registers, which are idle by then."""
_REGISTERS_OF_A_CARRIER = 56
"""With fewer, the warps that carry scales spill if there are groups, or if K is open."""
_MOST_RESIDENT = 4
_MOST_ROWS_TO_SWAP = 256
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
            tiles = list(_swapped_tiles(problem))
            warps = [(1, 8), (1, 4)]
            one_team = (1, 4)
        else:
            tiles = list(_usual_tiles(problem, fine))
            warps = [(8, 1), (12, 1), (4, 1), (4, 2), (8, 2), (16, 1)]
            one_team = (4, 1)
        return {**keys, "tile": tiles, "warps": [one_team] if pins.get("ping_pong") else warps}

    def families(self, problem: Problem) -> Iterator[Family]:
        sides = [(128, 128), (128, 176), (128, 192), (256, 96)]
        sides += [(192, 128)] * (not problem.epilogue.is_copy)  # It may need whole heads.
        yield Family({"ping_pong": True}, {"tile": [(*it, problem.line_depth) for it in sides]})

    def families_for_few_tiles(self, problem: Problem) -> Iterator[Family]:
        line = problem.line_depth
        if problem.operands[1].widened:  # These are swapped already.
            tiles = list(product(_NARROW_HEIGHTS, (64, 128), _WIDENED_DEPTHS))
            yield Family({}, {"tile": tiles, "cluster": ((1, 1),)}, sharing=(1, 2, 4))
            return
        tiles = list(product((64, 128), (32, 64, 128, 256), (line, 2 * line)))
        yield Family({}, {"tile": tiles, "cluster": ((1, 1), (2, 1))}, is_usual=True)
        tiles = list(product((8, 16, 32), (64, 128), (line, 2 * line)))
        yield Family({"swap": True}, {"tile": tiles, "cluster": ((1, 1),)}, sharing=(2,))

    def pointless_keys(self, plan: Plan, shape: Shape, tiles: int) -> Iterator[str]:
        is_chosen = plan.schedule.swap and not plan.problem.operands[1].widened
        if is_chosen and shape[0] > _MOST_ROWS_TO_SWAP:
            yield "swap"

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
        swapped tiles, which are small enough to share a unit."""
        if not tiling.schedule.swap:
            return 1
        gathering = budget.service * tiling.problem.operands[0].gathered
        fewest = max(budget.sums + budget.working + _REGISTERS_BESIDE_SUMS, gathering)
        found = occupancy(tiling.target, threads, min(budget.at_launch, fewest), memory.size_bytes)
        return min(found.workgroups, _MOST_RESIDENT)

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        tiling, depth = plan.tiling, plan.schedule.tile[2]
        multiplying, reading = multiply_cycles(tiling), read_cycles(tiling, constants)
        issuing = tiling.bands * depth // tiling.step_depth * constants.issue_cycles
        widened, per_round = plan.problem.operands[1].widened, round_depth(tiling)
        if not per_round:
            return Cycles((multiplying, reading), (issuing,))

        def widening(cycles_for_128: int) -> int:
            return widened * cycles_for_128 * per_round // 128

        teams = tiling.tile_warps // plan.problem.instruction.warps
        rounds = tiling.bands * depth // per_round
        alone = teams * rounds * widening(constants.widening_alone_cycles)
        round_cycles = widening(constants.widening_cycles)
        if tiling.promotion_depth:
            round_cycles += constants.promotion_cycles
            round_cycles += _scale_products(tiling) * constants.scale_product_cycles
        carried = sum(each.scale_count for each in plan.streams if each.path == "register")
        opening = carried * constants.carried_scale_percent // 100 + constants.opening_cycles
        pauses = rounds * widening(constants.widening_pause_cycles) + constants.opening_pause_cycles
        work = multiplying + teams * rounds * round_cycles + opening, alone, reading
        return Cycles(work, (max(issuing, multiplying // teams) + pauses,))

    def code(self, context: Context, ring: Ring) -> RingMultiplier:
        return Multiplier(context, ring)


def _swapped_tiles(problem: Problem) -> Iterator[tuple[int, int, int]]:
    line, widened = problem.line_depth, problem.operands[1].widened
    depths = _WIDENED_DEPTHS if widened else (line, 2 * line, 4 * line)
    yield from product(_NARROW_HEIGHTS, (64, 128, 256), depths)
    if widened and not problem.promotion_depth:
        yield from product(_TALL_HEIGHTS, (128, 256), sorted({line, depths[0]}))


def _usual_tiles(problem: Problem, fine: bool) -> Iterator[tuple[int, int, int]]:
    line = problem.line_depth
    heights = (64, 128) if problem.operands[0].gathered else (64, 128, 192, 256)  # For registers.
    # Few large tiles fit a ring at twice the depth. It pays only to spare a promoted sum's pauses.
    deep_sides = 256 if problem.promotion_depth else 128
    for m, n, k in product(heights, _FINE_WIDTHS if fine else _WIDTHS, (line, 2 * line)):
        if k == line or m + n <= deep_sides:
            yield m, n, k


def _scale_products(tiling: Tiling) -> int:
    """How many scales a lane applies in a round, along the second operand."""
    for operand, _ in tiling.problem.scaled("by promotion"):
        if operand.axis != tiling.swapped:
            return tiling.loads_of(tiling.problem.tensors[operand.scale_name])
    return 0
