"""The cost formula for a card that nobody has timed: the worst limit, and a share of the others.

work      the busiest unit's tiles, at the pace of its slowest resource
waiting   the tiles that must follow one another, at the pace of one workgroup
cache     every tile's copies, through L2
memory    each tensor once

Parts may add limits of their own.
"""

from kcc.lower.parts import parts_of
from kcc.lower.plan import Constants, Plan, Workload
from kcc.lower.search.tile_cycles import tile_cycles
from kcc.lower.symbolic import Number, at_most, ceil_div, maximum, minimum

_SECTOR_BYTES = 32
"""Rows that start in the middle of an L2 sector take twice as long to load."""
_LEAST_SHARE_OF_B = 32 * 256
"""The fewest weights that are worth a unit of their own."""

ASSUMED = Constants(
    work_percent=81,
    memory_percent=85,
    uneven_percent=24,
    work_share_percent=10,
    waiting_share_percent=19,
    cache_share_percent=8,
    idle_share_percent=4,
    latency_cycles=1455,
    copy_bytes_per_cycle=80,
    empty_row_percent=514,
    trip_cycles=130,
    widening_alone_cycles=250,
    tile_cycles=1167,
    overlapped_tile_cycles=53,
    piece_cycles=321,
    activation_percent=5,
    refill_cycles=652,
    start_cycles=412,
    launch_cycles=1032,
    cluster_cycles=575,
    early_gain_cycles=1325,
    reduction_cycles=3000,
    promotion_percent=100,
)
"""Most are what suited an H100 under this formula. Each card's record overrides some."""


class Estimate:
    def __init__(self, plan: Plan, constants: Constants) -> None:
        self.plan, self._constants, self._parts = plan, constants, parts_of(plan)
        self._pace, self._grid = tile_cycles(plan, self._parts, constants), plan.tiling.tile_grid
        self._operand_bytes = tuple(map(plan.tiling.held_bytes, plan.problem.operands))

    def cycles(self, m: Number, n: Number, k: Number, units: Number) -> Number:
        plan, pace, constants, card = self.plan, self._pace, self._constants, self.plan.target.card
        if plan.tiling.cluster_size > 2:
            units = ceil_div(units * card.slots_for_clusters(plan.tiling.cluster_size), card.units)
        rows, columns = (
            self._tile_rows(m),
            self._grid.along(1, n) * self._parts.split.chunks(plan, k),
        )
        tiles, trips = rows * columns, ceil_div(k, plan.schedule.tile[2] * plan.schedule.split_k)
        workload, waves = Workload(m, n, units, tiles, columns, trips), ceil_div(tiles, units)
        of_parts = [part.launch_cycles(plan, constants, workload) for part in self._parts.all]

        work = waves * ((trips * pace.trip_work + pace.tile_work) * constants.work_percent // 100)
        tile_wait = trips * pace.trip_wait + pace.tile_wait
        waiting = ceil_div(waves, plan.warps.resident_workgroups) * tile_wait
        cache = tiles * trips * self._trip_cache_cycles(k) // units
        memory = self._memory_cycles(m, n, k)
        worst = maximum(work, waiting, cache, memory, *(it for at in of_parts for it in at.limits))

        shares = work * constants.work_share_percent + waiting * constants.waiting_share_percent
        shares += cache * constants.cache_share_percent
        # Units share memory equally, so those with the most tiles finish late.
        uneven = memory * (waves * units - tiles) // tiles * constants.uneven_percent // 100
        gap = (uneven + constants.launch_cycles) * self._crowding_percent(tiles, units)
        start = self._start_cycles() - sum((each.saved for each in of_parts), 0)
        if constants.underfilled_cycles:
            could_fill = at_most(units * _LEAST_SHARE_OF_B, n * k)
            # No kernel was chosen to fill a larger card, and one that does so may be a bad one.
            is_underfilled = at_most(4 * tiles + 1, 3 * minimum(units, card.units)) * could_fill
            start += is_underfilled * (constants.underfilled_cycles + worst // 2)
        return worst + (shares + gap) // 100 + start + sum((each.added for each in of_parts), 0)

    def _tile_rows(self, m: Number) -> Number:
        grid = self._grid
        return self.plan.problem.grouping.usual_tile_rows(m, grid.span[0], grid.counts_as[0])

    def _trip_cache_cycles(self, k: Number) -> Number:
        plan, sizes = self.plan, self._operand_bytes
        copies = [stream.cluster.copies for stream in plan.streams[:2]]
        asked_bytes = sizes[0] // copies[0] + sizes[1] // copies[1]
        straddles = minimum(k // 8 * plan.problem.operands[0].dtype.bits % _SECTOR_BYTES, 1)
        return (1 + straddles) * asked_bytes // plan.target.card.cache_bytes_per_cycle

    def _memory_cycles(self, m: Number, n: Number, k: Number) -> Number:
        problem, card = self.plan.problem, self.plan.target.card
        a, b = (operand.dtype.bits for operand in problem.operands)
        rows, groups = m * problem.grouping.planes, problem.grouping.used(m)
        bits = rows * (k * a + n * problem.epilogue.tensor.dtype.bits) + groups * (n * k * b)
        bits_per_cycle = 8000 * card.memory_gb_per_s // card.clock_mhz
        return bits // (bits_per_cycle * 100 // self._constants.memory_percent)

    def _crowding_percent(self, tiles: Number, units: Number) -> Number:
        """How much of a next kernel like this one finds no room to wait beside it."""
        resident = self.plan.warps.resident_workgroups
        if resident == 1 or not self.plan.target.dependent_launch:
            return 100
        return 200 - minimum(maximum(units * (resident * 100) // tiles, 100), 200)

    def _start_cycles(self) -> Number:
        cycles = self._constants.start_cycles + self._pace.trip_copy + self._pace.last_store
        return cycles + self._constants.cluster_cycles * (self.plan.tiling.cluster_size > 1)
