"""The cost formula for a card that has been timed. `python -m bench.fit` finds its constants.

    cycles = blend(the busiest unit's time, memory's time) + energy + the launch

Two limits that are nearly equal get in each other's way, so they are *blended*, which gives a
little more than the larger. *Energy* is there because the card slows its clock under load: whatever
any unit multiplies or loads costs every unit some time.

A constant may be symbolic too, which is how the fit tries many values at once.
"""

from kcc.lower.layouts import LINE_BYTES
from kcc.lower.parts import parts_of
from kcc.lower.plan import Constants, Plan, Workload
from kcc.lower.symbolic import Number, blend, ceil_div, maximum, minimum

_SECTOR_BYTES = 32
"""Rows that start in the middle of an L2 sector take twice as long to load."""


class Fitted:
    def __init__(self, plan: Plan, constants: Constants) -> None:
        self._plan, self._tiling, self._constants = plan, plan.tiling, constants
        self._parts, self._card = parts_of(plan), plan.target.card
        self._grouping, self._resident = plan.problem.grouping, plan.warps.resident_workgroups
        self._trip_bytes = tuple(map(plan.tiling.held_bytes, plan.problem.operands))
        costs = [part.cycles(plan, constants) for part in self._parts.all]

        self._copy = sum(self._trip_bytes) // constants.copy_bytes_per_cycle
        self._trip_work = blend(self._copy, *(it for each in costs for it in each.trip_work))
        self._chain = maximum(*(it for each in costs for it in each.trip_wait))
        latency = constants.latency_cycles
        if plan.tiling.ring_sharers > 1:
            latency += constants.multicast_latency_cycles * self._resident
            self._chain += constants.handshake_cycles
        ahead = self._parts.pipeline.trips_ahead(plan)
        self._trip_wait = blend(self._chain, latency // ahead)
        if ahead == 1 and not plan.tiling.promotion_depth and not plan.problem.operands[1].widened:
            self._trip_wait *= 2  # A stage is freed only once the next has come.

        store, is_hidden = sum(it.store for it in costs), any(it.hides_store for it in costs)
        self._last_store = store * constants.last_store_percent // 100 if is_hidden else 0
        self._least_tile = store * constants.hidden_store_percent // 100 if is_hidden else 0
        drain = sum(each.drain for each in costs)
        self._last_store += drain * constants.last_drain_percent // 100
        self._least_tile += drain
        self._stall = drain * constants.drain_stall_percent // 100
        self._tile = constants.overlapped_tile_cycles if is_hidden else store
        self._tile += sum(each.tile_work + each.tile_wait for each in costs)

    def cycles(self, m: Number, n: Number, k: Number, units: Number) -> Number:
        plan, grid, constants = self._plan, self._tiling.tile_grid, self._constants
        rows = self._grouping.usual_tile_rows(m, grid.span[0], grid.counts_as[0])
        columns = grid.along(1, n) * self._parts.split.chunks(plan, k)
        trips = ceil_div(k, plan.schedule.tile[2] * plan.schedule.split_k)
        workload = Workload(m, n, units, rows * columns, columns, trips)
        of_parts = [part.launch_cycles(plan, constants, workload) for part in self._parts.all]

        busy = self._busy_cycles(workload) - sum((each.skipped for each in of_parts), 0)
        busy = maximum(busy, *(it for each in of_parts for it in each.limits))
        loaded_bytes = self._loaded_bytes(workload, rows, k)
        busy = blend(busy, loaded_bytes // constants.cache_bytes_per_cycle)
        total = blend(busy, self._memory_cycles(workload, rows, k))
        total += self._energy_cycles(workload, loaded_bytes, k) + self._launch_cycles(workload)
        return total + sum((it.added for it in of_parts), 0) - sum((it.saved for it in of_parts), 0)

    def _slots(self, units: Number, resident: int) -> Number:
        """How many workgroups can run at once, with so many on a unit."""
        size, card = self._tiling.cluster_size, self._card
        if size <= 2:
            return units * resident
        return ceil_div(units * card.slots_for_clusters(size, resident), card.units)

    def _turns_percent(self, tiles: Number, takers: Number) -> Number:
        """The most tiles that any of them takes. Of groups, only the device knows the count."""
        if self._grouping.is_uneven:
            return maximum(tiles * 100 // takers + self._constants.last_wave_percent, 100)
        return ceil_div(tiles, takers) * 100

    def _busy_cycles(self, workload: Workload) -> Number:
        """The work of the workgroups that share a unit adds up, and their waits overlap."""
        constants, tiles, trips = self._constants, workload.tiles, workload.trips
        slots = self._slots(workload.units, self._resident)
        refill = 0 if self._tiling.is_persistent else constants.refill_cycles
        work = trips * (self._trip_work * constants.work_percent // 100)
        wait = trips * (self._trip_wait * constants.waiting_percent // 100)
        beside = self._tile + refill
        if self._resident == 1:
            each = maximum(blend(work, wait), self._least_tile) + beside + self._stall
            return self._turns_percent(tiles, slots) * each // 100 - refill - self._stall
        full_round = blend(self._resident * work, wait) + beside
        if self._grouping.is_uneven:
            full_rounds = (self._turns_percent(tiles, slots) - 100) * full_round // 100
            last_tiles = minimum(tiles, slots)
        else:
            full_rounds = (tiles - 1) // slots * full_round
            last_tiles = tiles - (tiles - 1) // slots * slots
            full_rounds += minimum((tiles - 1) // slots, 1) * wait * constants.tail_percent // 100
        # With room to spare, workgroups are not always dealt out evenly.
        sharers_percent = ceil_div(last_tiles, self._slots(workload.units, 1)) * 100
        sharers_percent = minimum(sharers_percent + self._crowding_percent(), 100 * self._resident)
        # If they start during another kernel, they fill up the units that it leaves first.
        spread, packed = blend(sharers_percent * work // 100, wait), full_round - beside
        last_round = spread * (100 - constants.packed_percent) + packed * constants.packed_percent
        return full_rounds + last_round // 100 + self._tile

    def _crowding_percent(self) -> Number:
        constants = self._constants
        return (
            constants.early_crowding_percent
            if any(part.fetches_early(self._plan) for part in self._parts.all)
            else constants.crowding_percent
        )

    def _crossing_percent(self) -> Number:
        if self._tiling.cluster_size > 1:
            return self._constants.crossing_percent
        if self._grouping.is_uneven:
            return self._constants.drifting_crossing_percent
        return self._constants.lone_crossing_percent

    def _memory_cycles(self, workload: Workload, rows: Number, k: Number) -> Number:
        problem, constants, (m, n, units, tiles, *_) = self._plan.problem, self._constants, workload
        a_bits, b_bits = (each.dtype.bits for each in problem.operands)
        out_percent, staging = constants.result_percent, self._plan.memory.staging
        if staging.rest or staging.tile.row_bytes < LINE_BYTES:
            out_percent += constants.ragged_result_percent
        out_bits = n * problem.epilogue.tensor.dtype.bits * out_percent // 100
        # L2 has two halves, and a line of B that both need must cross between them.
        readers = ceil_div(rows, self._grouping.used(m) * self._plan.schedule.cluster[0])
        crossing = self._crossing_percent()
        b_percent = 100 + crossing - crossing // readers
        bits = m * self._grouping.planes * (k * a_bits + out_bits)
        bits += self._grouping.used(m) * (n * k * b_bits // 100) * b_percent
        bits_per_cycle = 8000 * self._card.memory_gb_per_s // self._card.clock_mhz
        cycles = bits // (bits_per_cycle * 100 // constants.memory_percent)
        # Units share memory equally, so those with the most tiles finish late.
        idle_percent = 100 - tiles * 100 // (ceil_div(tiles, self._slots(units, 1)) * units)
        late = 0 if self._grouping.is_uneven else idle_percent * constants.uneven_percent // 100
        return cycles * (100 + late) // 100 + self._tile * constants.last_tile_percent // 100

    def _loaded_bytes(self, workload: Workload, rows: Number, k: Number) -> Number:
        """By an average unit. Neighbours that ask for the same line at once share one load."""
        plan, constants = self._plan, self._constants
        (a_bytes, b_bytes), (down, across) = self._trip_bytes, plan.schedule.cluster
        a_percent = constants.a_multicast_percent if across > 1 else constants.a_load_percent
        b_percent: Number = constants.multicast_percent if down > 1 else 100
        if self._tiling.cluster_size == 1 and not self._grouping.is_uneven:
            b_percent = 100 - rows // 2 * 2 * (100 - constants.paired_percent) // rows
        trip_bytes = a_bytes * a_percent + b_bytes * b_percent
        trip_bytes *= 1 + minimum(k // 8 * plan.problem.operands[0].dtype.bits % _SECTOR_BYTES, 1)
        return workload.tiles * workload.trips * (trip_bytes // 100) // workload.units

    def _energy_cycles(self, workload: Workload, loaded_bytes: Number, k: Number) -> Number:
        constants, instruction = self._constants, self._plan.problem.instruction
        products = workload.m * self._grouping.planes * workload.n * k
        multiplying = products // instruction.products_per_cycle * constants.product_percent
        return (
            multiplying // (100 * workload.units) + loaded_bytes // constants.loaded_bytes_per_cycle
        )

    def _launch_cycles(self, workload: Workload) -> Number:
        constants = self._constants
        hidden_percent: Number = 0
        cycles = constants.start_cycles + self._last_store
        cycles += self._chain * constants.last_trip_percent // 100
        first_trips = minimum(workload.trips, self._plan.schedule.stages)
        cycles += first_trips * (self._trip_bytes[1] // 1024) * constants.fill_percent // 100
        cycles += constants.cluster_cycles * (self._tiling.cluster_size - 1)
        if self._resident > 1:  # A next kernel like this one finds room to wait beside it.
            room_percent = self._slots(workload.units, self._resident) * 100 // workload.tiles
            hidden_percent = minimum(maximum(room_percent, 100), 200) - 100
        return cycles + (100 - hidden_percent) * constants.launch_cycles // 100
