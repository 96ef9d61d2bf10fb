"""How many cycles a plan takes on a shape.

A trip round the K loop takes as long as its slowest resource: the matrix units, shared memory, the
copies, or the latency that the ring must cover. A tile adds its epilogue, and the busiest unit runs
a whole number of tiles. Beside that run the limits that all units share: L2 and memory.

The shape may be symbolic, in which case the result is the expression that the loader ranks by.
"""

from functools import cached_property

from kcc.lower.plan import Plan
from kcc.lower.problem import Operand, Shape
from kcc.lower.symbolic import Number, ceil_div, maximum, minimum
from kcc.targets.facts import SCHEDULERS_PER_UNIT

# Fitted to an H100's times for 131 schedules on 20 shapes. No AMD card has been timed.
_LATENCY_CYCLES = 1400
"""From issuing a copy until its stage can be refilled, with memory under load."""
_LOAD_CYCLES = 400
_COPY_BYTES_PER_CYCLE = 64
_TRIP_CYCLES = 16
_TILE_CYCLES = 300
_STORE_BYTES_PER_CYCLE = 96
_CLUSTER_CYCLES = 1200
_EMPTY_ROW_CYCLES = 4
"""TMA takes longer to make a row of zeros beyond the tensor's edge than to load a real one."""
_HIDDEN_PARTS = 12
"""A resource that is not the limit still delays by one part in this many of its own time."""
_SECTOR_BYTES = 32
"""Rows that start in the middle of an L2 sector take twice as long to load."""

# Estimates, not yet fitted. Only the tuner's choice of contenders turns on them.
_PEER_BYTES_PER_CYCLE = 16
_REDUCTION_CYCLES = 2 * _LATENCY_CYCLES


class Cost:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def most_tiles(self, m: Number, n: Number) -> Number:
        """Counting those that only fill up a cluster, and a ragged end to every group."""
        return (self._tiles_along(0, m) + self._ragged_ends) * self._tiles_along(1, n)

    @property
    def _ragged_ends(self) -> int:
        return max(0, self.plan.problem.groups - 1) * self.plan.schedule.cluster[0]

    def cycles(self, m: Number, n: Number, k: Number, units: Number) -> Number:
        plan, card, (a, b) = self.plan, self.plan.target.card, self.plan.problem.operands
        groups = max(1, plan.problem.groups)
        if plan.cluster_size > 2:
            units = ceil_div(units * (card.units - card.stranded_units), card.units)
        # A group's last row of tiles is half empty on average, and a group has at least one.
        tile_rows = self._tiles_along(0, m) + self._ragged_ends // 2
        if groups > 1:
            tile_rows = maximum(tile_rows, minimum(m, groups) * plan.schedule.cluster[0])
        tiles = tile_rows * self._tiles_along(1, n) * plan.schedule.split_k
        trips = ceil_div(k, plan.schedule.tile[2] * plan.schedule.split_k)
        busiest = ceil_div(tiles, units) * (trips * self._trip_cycles + self._tile_cycles)
        row_bytes = k // 8 * a.dtype.bits
        cache_rate = (
            card.cache_bytes_per_cycle * units // (1 + minimum(row_bytes % _SECTOR_BYTES, 1))
        )
        cache = tiles * trips * self._cache_bytes // cache_rate
        bits = (m * a.dtype.bits + n * (groups * b.dtype.bits)) * k + m * n * plan.problem.out.bits
        limits = [busiest, cache, bits // (8000 * card.memory_gb_per_s // card.clock_mhz)]
        if plan.specialised:
            columns = self._tiles_along(1, n) * plan.schedule.split_k
            limits.append(ceil_div(columns, units) * trips * self._edge_cycles(m))
        start: Number = _CLUSTER_CYCLES * (plan.cluster_size > 1)
        if plan.reduces_later:
            partial_bytes = m * n * (4 * plan.schedule.split_k)
            start += partial_bytes // (card.cache_bytes_per_cycle * units) + _REDUCTION_CYCLES
        return maximum(*limits) + (busiest + cache) // _HIDDEN_PARTS + start

    def cycles_at(self, shape: Shape, units: int) -> int:
        cycles = self.cycles(*shape, units)
        assert isinstance(cycles, int)
        return cycles

    def _tiles_along(self, axis: int, size: Number) -> Number:
        schedule = self.plan.schedule
        return ceil_div(size, schedule.tile[axis] * schedule.cluster[axis]) * schedule.cluster[axis]

    def _edge_cycles(self, m: Number) -> Number:
        """For the copies of one trip in the last row of tiles."""
        rows = self.plan.schedule.tile[0]
        empty_rows = minimum(self._tiles_along(0, m) * rows - m, rows)
        b_cycles = self._tile_bytes(self.plan.problem.operands[1]) // _COPY_BYTES_PER_CYCLE
        return empty_rows * (self.plan.layers * _EMPTY_ROW_CYCLES) + b_cycles

    def _tile_bytes(self, operand: Operand) -> int:
        """That one workgroup holds."""
        schedule = self.plan.schedule
        halved = schedule.pair and operand.axis == 1
        return (
            schedule.tile[operand.axis] * operand.bytes_of(schedule.tile[2]) // (2 if halved else 1)
        )

    @cached_property
    def _cache_bytes(self) -> int:
        operands = self.plan.streams[:2]
        return sum(self._tile_bytes(each.operand) // each.cluster.copies for each in operands)

    @cached_property
    def _trip_cycles(self) -> int:
        plan, operands = self.plan, self.plan.problem.operands
        m, n, k = plan.schedule.tile
        busy_schedulers = min(SCHEDULERS_PER_UNIT, plan.tile_warps)
        rate = plan.problem.instruction.products_per_cycle * busy_schedulers // SCHEDULERS_PER_UNIT
        read_bytes = sum(self._tile_bytes(each) * self._readers(each) for each in operands)
        in_flight = (
            plan.schedule.stages - 1 if plan.specialised else plan.reach * bool(plan.prefetch)
        )
        times = [
            m * n * k // rate,
            read_bytes // plan.target.shared_bytes_per_cycle + _TRIP_CYCLES,
            sum(map(self._tile_bytes, operands)) // _COPY_BYTES_PER_CYCLE,
            _LATENCY_CYCLES // max(1, in_flight),
        ]
        if plan.scale_warps:
            in_a_batch = plan.registers.scales_in_flight * plan.target.warp_lanes
            times.append(
                -(-plan.arena.carried_scales // in_a_batch) * _LOAD_CYCLES // plan.scale_warps
            )
        exposed = _LATENCY_CYCLES * (in_flight == 0)
        return max(times) + (sum(times) - max(times)) // _HIDDEN_PARTS + exposed

    def _readers(self, operand: Operand) -> int:
        """How often each byte of its tile is read from shared memory."""
        instruction, schedule = self.plan.problem.instruction, self.plan.schedule
        if instruction.operands == "shared" and operand.axis != self.plan.swapped:
            return schedule.tile[self.plan.swapped] // (instruction.rows * instruction.warps)
        return schedule.warps[1 - operand.axis]

    @cached_property
    def _tile_cycles(self) -> int:
        plan, (m, n, _) = self.plan, self.plan.schedule.tile
        store = m * n * plan.stored.bits // 8 // _STORE_BYTES_PER_CYCLE
        if plan.sum_stages > 1 or plan.turns > 1:  # It overlaps the next tile.
            store //= _HIDDEN_PARTS
        sent_bytes = (plan.math_warps - plan.owned_warps) * plan.warp_sum_bytes
        start = 0 if plan.is_persistent else _LATENCY_CYCLES
        return _TILE_CYCLES + store + sent_bytes // _PEER_BYTES_PER_CYCLE + start
