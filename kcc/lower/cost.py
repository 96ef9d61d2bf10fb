"""How many cycles a plan takes on a shape.

A kernel is as slow as the worst of its limits, and each of them also adds a small share:

work      the busiest unit's tiles, at the pace of its slowest resource
waiting   one workgroup's trips, each as long as the latency that nothing else of its own can hide
cache     every tile's copies, through L2
memory    each tensor once

A card at its power limit also slows its clock in step with what the average unit does.

The shape may be symbolic, in which case the result is the expression that the loader ranks by.
"""

from functools import cached_property
from math import prod
from typing import NamedTuple

from kcc.lower.plan import Plan
from kcc.lower.problem import Operand, Shape
from kcc.lower.symbolic import Number, at_most, ceil_div, maximum, minimum
from kcc.targets.facts import SCHEDULERS_PER_UNIT

_SECTOR_BYTES = 32
"""Rows that start in the middle of an L2 sector take twice as long to load."""
_LOAD_CYCLES = 400


class Constants(NamedTuple):
    """Fitted to an H100 by `python -m bench.fit`. No other card has been timed."""

    # Shares, in percent.
    unthrottled: int = 85
    power: int = 10
    work_share: int = 4
    waiting_share: int = 4
    cache_share: int = 10
    memory_share: int = 4
    idle_resource_share: int = 8
    cache_limit: int = 100
    memory_limit: int = 100
    shared_a: int = 80
    shared_b: int = 60
    """What is left of an operand's traffic when neighbours ask for the same rows unprompted."""

    # A trip.
    latency_cycles: int = 2000
    """From issuing a copy until its stage can be refilled, with memory under load."""
    copy_bytes_per_cycle: int = 64
    trip_cycles: int = 16
    trip_wait_cycles: int = 100
    step_wait_cycles: int = 25
    promotion_cycles: int = 30
    promotion_wait_cycles: int = 200
    widening_cycles: int = 130
    widening_wait_cycles: int = 100
    empty_row_percent: int = 400
    """Of a cycle. TMA takes longer to make a row of zeros beyond the edge than to load one."""

    # A tile.
    tile_cycles: int = 300
    store_bytes_per_cycle: int = 96
    activations_per_cycle: int = 12
    peer_bytes_per_cycle: int = 16
    exchange_cycles: int = 400
    refill_cycles: int = 1400

    # A launch.
    start_cycles: int = 2000
    launch_cycles: int = 2500
    """These pass during the previous kernel, if there is room beside it."""
    cluster_cycles: int = 300
    early_gain_cycles: int = 1000
    early_loss_cycles: int = 1000
    reduction_cycles: int = 3000


FITTED = Constants()


class Cost:
    def __init__(self, plan: Plan, constants: Constants = FITTED) -> None:
        self.plan, self._fit = plan, constants

    def most_tiles(self, m: Number, n: Number) -> Number:
        """Counting those that only fill up a cluster, and a ragged end to every group."""
        return (self._tiles_along(0, m) + self._ragged_ends) * self._tiles_along(1, n)

    def cycles_at(self, shape: Shape, units: int) -> int:
        cycles = self.cycles(*shape, units)
        assert isinstance(cycles, int)
        return cycles

    def cycles(self, m: Number, n: Number, k: Number, units: Number) -> Number:
        plan, fit, card = self.plan, self._fit, self.plan.target.card
        if plan.cluster_size > 2:
            units = ceil_div(units * (card.units - card.stranded_units), card.units)
        rows, columns = self._tile_rows(m), self._tiles_along(1, n) * plan.schedule.split_k
        tiles, trips = rows * columns, ceil_div(k, plan.schedule.tile[2] * plan.schedule.split_k)
        tile_work = trips * self._trip_work_cycles + self._tile_cycles
        work = ceil_div(tiles, units) * (tile_work * fit.unthrottled // 100)
        tile_wait = trips * self._trip_wait_cycles + self._tile_wait_cycles
        waiting = ceil_div(tiles, units * plan.resident_workgroups) * tile_wait
        cache = tiles * self._tile_cache_cycles(k, trips) // units
        memory = self._memory_cycles(m, n, k)
        limits = [work, waiting, cache, memory]
        if plan.specialised:
            limits.append(ceil_div(columns, units) * trips * self._edge_cycles(m))
        shares = work * fit.work_share + waiting * fit.waiting_share + cache * fit.cache_share
        shares += memory * fit.memory_share + tiles * (tile_work * fit.power) // units
        cycles = maximum(*limits) + shares // 100 + self._launch_cycles(tiles, units)
        if plan.reduces_later:
            partial_bytes = m * n * (4 * plan.schedule.split_k)
            cycles += partial_bytes // (card.cache_bytes_per_cycle * units) + fit.reduction_cycles
        return cycles

    # The whole kernel.

    @property
    def _ragged_ends(self) -> int:
        return max(0, self.plan.problem.groups - 1) * self.plan.schedule.cluster[0]

    def _tiles_along(self, axis: int, size: Number) -> Number:
        schedule = self.plan.schedule
        return ceil_div(size, schedule.tile[axis] * schedule.cluster[axis]) * schedule.cluster[axis]

    def _tile_rows(self, m: Number) -> Number:
        """A group's last row of tiles is half empty on average, and a group has at least one."""
        groups, rows = self.plan.problem.groups, self._tiles_along(0, m)
        if groups <= 1:
            return rows
        fewest = minimum(m, groups) * self.plan.schedule.cluster[0]
        return maximum(rows + (self._ragged_ends + 1) // 2, fewest)

    def _memory_cycles(self, m: Number, n: Number, k: Number) -> Number:
        problem, card = self.plan.problem, self.plan.target.card
        a, b = (operand.dtype.bits for operand in problem.operands)
        groups = minimum(m, problem.groups) if problem.groups > 1 else 1
        bits = m * (k * a + n * problem.out.bits) + groups * (n * k * b)
        return bits // (800_000 * card.memory_gb_per_s // card.clock_mhz // self._fit.memory_limit)

    def _launch_cycles(self, tiles: Number, units: Number) -> Number:
        plan, fit = self.plan, self._fit
        fill = sum(map(self._tile_bytes, plan.problem.operands)) // fit.copy_bytes_per_cycle
        last_store = self._store_cycles * self._overlaps_stores
        cycles: Number = fit.start_cycles + fit.launch_cycles + fill + last_store
        cycles += fit.cluster_cycles * (plan.cluster_size > 1)
        if plan.resident_workgroups > 1:
            room = minimum(maximum(units * plan.resident_workgroups - tiles, 0), tiles)
            cycles -= room * fit.launch_cycles // maximum(tiles, 1)
        if plan.schedule.early_trips:  # Coming late, workgroups crowd the first units to be free.
            swing = fit.early_gain_cycles + fit.early_loss_cycles
            cycles += fit.early_loss_cycles - at_most(tiles, units) * swing
        return cycles

    # A tile.

    def _tile_cache_cycles(self, k: Number, trips: Number) -> Number:
        plan, fit = self.plan, self._fit
        size_bytes = 0
        for stream, unprompted in zip(plan.streams, (fit.shared_a, fit.shared_b), strict=False):
            # Only neighbours in the order of tiles share B, and a cluster along n parts them.
            parted = stream.operand.axis and plan.schedule.cluster[1] > 1
            percent = 100 if parted or not plan.specialised else unprompted
            percent = min(percent, 100 // stream.cluster.copies)
            size_bytes += self._tile_bytes(stream.operand) * percent // 100
        passes = 1 + minimum(k // 8 * plan.problem.operands[0].dtype.bits % _SECTOR_BYTES, 1)
        rate = 100 * plan.target.card.cache_bytes_per_cycle
        return passes * trips * (size_bytes * fit.cache_limit // rate)

    @property
    def _overlaps_stores(self) -> bool:
        return self.plan.sum_stages > 1 or self.plan.turns > 1

    @cached_property
    def _store_cycles(self) -> int:
        plan, fit, elements = self.plan, self._fit, prod(self.plan.out_tile)
        cycles = elements * plan.stored.bits // 8 // fit.store_bytes_per_cycle
        if plan.problem.epilogue.activation not in (None, "relu"):
            cycles += elements // fit.activations_per_cycle
        return cycles // plan.cluster_chunks

    @cached_property
    def _tile_cycles(self) -> int:
        plan, fit = self.plan, self._fit
        sent_bytes = (plan.math_warps - plan.owned_warps) * plan.warp_sum_bytes
        store = 0 if self._overlaps_stores else self._store_cycles
        return fit.tile_cycles + store + sent_bytes // fit.peer_bytes_per_cycle

    @cached_property
    def _tile_wait_cycles(self) -> int:
        plan, fit = self.plan, self._fit
        cycles = self._tile_cycles + fit.refill_cycles * (not plan.is_persistent)
        return cycles + fit.exchange_cycles * (plan.cluster_chunks - 1)

    # A trip.

    def _tile_bytes(self, operand: Operand) -> int:
        """That one workgroup holds."""
        schedule = self.plan.schedule
        halved = schedule.pair and operand.axis == 1
        return (
            schedule.tile[operand.axis] * operand.bytes_of(schedule.tile[2]) // (2 if halved else 1)
        )

    def _edge_cycles(self, m: Number) -> Number:
        """For the copies of one trip in the last row of tiles."""
        plan, fit, rows = self.plan, self._fit, self.plan.schedule.tile[0]
        empty_rows = minimum(self._tiles_along(0, m) * rows - m, rows)
        b_cycles = self._tile_bytes(plan.problem.operands[1]) // fit.copy_bytes_per_cycle
        return empty_rows * (plan.layers * fit.empty_row_percent) // 100 + b_cycles

    @cached_property
    def _matrix_cycles(self) -> int:
        plan = self.plan
        busy_schedulers = min(SCHEDULERS_PER_UNIT, plan.tile_warps)
        rate = plan.problem.instruction.products_per_cycle * busy_schedulers // SCHEDULERS_PER_UNIT
        return prod(plan.schedule.tile) // rate

    @cached_property
    def _teams(self) -> int:
        return self.plan.tile_warps // self.plan.problem.instruction.warps

    @cached_property
    def _rounds(self) -> int:
        """How often each team waits for a partial sum of wgmma's."""
        plan = self.plan
        promotes = plan.promotion_depth and plan.target.has_wgmma
        return plan.bands * plan.schedule.tile[2] // plan.promotion_depth if promotes else 0

    @cached_property
    def _trip_work_cycles(self) -> int:
        plan, fit, operands = self.plan, self._fit, self.plan.problem.operands
        read_bytes = sum(self._tile_bytes(each) * self._readers(each) for each in operands)
        beside = fit.promotion_cycles + self._widening(fit.widening_cycles)
        times = [
            self._matrix_cycles + self._teams * self._rounds * beside,
            read_bytes // plan.target.shared_bytes_per_cycle + fit.trip_cycles,
            sum(map(self._tile_bytes, operands)) // fit.copy_bytes_per_cycle,
        ]
        return max(times) + (sum(times) - max(times)) * fit.idle_resource_share // 100

    @cached_property
    def _trip_wait_cycles(self) -> int:
        plan, fit = self.plan, self._fit
        ahead = plan.schedule.stages - 1 if plan.specialised else plan.reach * bool(plan.prefetch)
        if not ahead:
            return fit.latency_cycles + self._trip_work_cycles
        times = [fit.latency_cycles // ahead]
        if plan.target.has_wgmma:
            steps = plan.bands * plan.schedule.tile[2] // plan.step_depth
            issuing = max(self._matrix_cycles // self._teams, steps * fit.step_wait_cycles)
            pause = fit.promotion_wait_cycles + self._widening(fit.widening_wait_cycles)
            times.append(issuing + self._rounds * pause + fit.trip_wait_cycles)
        if plan.scale_warps:
            at_once = plan.registers.scales_in_flight * plan.target.warp_lanes * plan.scale_warps
            batches = -(-plan.arena.span_scales // at_once)
            times.append(batches * _LOAD_CYCLES // plan.arena.span_trips)
        return max(times)

    def _widening(self, cycles_for_128: int) -> int:
        plan = self.plan
        return plan.problem.operands[1].widened * cycles_for_128 * plan.promotion_depth // 128

    def _readers(self, operand: Operand) -> int:
        """How often each byte of its tile is read from shared memory."""
        instruction, schedule = self.plan.problem.instruction, self.plan.schedule
        if instruction.operands == "shared" and operand.axis != self.plan.swapped:
            return schedule.tile[self.plan.swapped] // (instruction.rows * instruction.warps)
        return schedule.warps[1 - operand.axis]
