"""The `Store` part for an epilogue that does more after staging than round and copy.

Warps stage a few whole rows at a time as f32, and then share out their windows, on which they run
the second phase. If one warp's columns do not make whole windows, the warps that lie side by side
in the tile pool theirs, and meet at a barrier.

Both steps are loops, so the program's code appears once in the kernel, however large the tile.
"""

from collections.abc import Iterator
from functools import partial
from math import prod

from kcc.ir import Index, Type, Value
from kcc.ir.types import SOURCE_READ
from kcc.lower.interfaces import Locate, Store, Storer, Stores
from kcc.lower.kernel import Context, Item, WarpTile
from kcc.lower.layouts import CHUNK_BYTES, SharedTile, Spread, bit_count, largest_power_of_two_in
from kcc.lower.output.evaluate import first_phase_cycles, first_phase_registers
from kcc.lower.output.row_program import RowProgram, Window, aligned_parameter, instructions
from kcc.lower.plan import (
    Arena,
    Array,
    Constants,
    Cycles,
    LaunchCycles,
    Memory,
    Parameter,
    Plan,
    Rules,
    Staging,
    Tiling,
    Workload,
)
from kcc.lower.plan.parameters import epilogue_parameters
from kcc.lower.symbolic import Number, ceil_div
from kcc.targets.facts import SCHEDULERS_PER_UNIT

_F32_BYTES = 4
_WARP_BUFFER_BYTES = 4096
_FEWEST_ROWS = 2
"""A lane may hold two neighbouring rows."""
_FEW_LOADED_VALUES, _FEW_TERMS = 16, 256
"""A lane with no more than these takes two windows at once, so that their waits overlap."""
_REGISTERS_FOR_TWO_WINDOWS = 80
# Estimates. No constant here has been fitted to a card.
_LOAD_CYCLES, _ROUND_CYCLES = 600, 120


class StoreByRows(Store):
    name = "store_by_rows"

    def tile_rules(self, tiling: Tiling) -> Rules:
        problem = tiling.problem
        columns = problem.expansion.window * problem.halves
        yield (
            tiling.schedule.tile[1] % columns == 0,
            "tile",
            f"the epilogue works on {columns} columns at once, so n must be a multiple of that",
        )

    def staging(self, tiling: Tiling, arena: Arena) -> Staging:
        sharers, in_ring = tiling.row_sharers, not tiling.loops_over_tiles
        row_bytes = tiling.stored_warp_tile[1] * sharers * _F32_BYTES
        # Lanes that write 8 bytes each go four to a row, so their rows must lie 32 bytes apart.
        padding_bytes = CHUNK_BYTES * (1 + (Spread(tiling.result.element).run == 2))

        def buffer(warp_bytes: int) -> SharedTile:
            most = max(_FEWEST_ROWS, warp_bytes * sharers // row_bytes)
            rows = largest_power_of_two_in(tiling.warp_tile[0], 1 << bit_count(most))
            return SharedTile(rows, row_bytes, row_bytes, padding_bytes=padding_bytes)

        tile = buffer(_WARP_BUFFER_BYTES)
        total_bytes = tile.size_bytes * tiling.math_warps // sharers
        if not in_ring and total_bytes > arena.room_bytes(tiling.target.shared_bytes):
            tile = buffer(_WARP_BUFFER_BYTES // 2)  # That costs less than a stage of the ring.
        return Staging(tile, buffers=1, in_ring=in_ring, sharers=sharers)

    def registers(self, tiling: Tiling, memory: Memory) -> int:
        return first_phase_registers(tiling) if tiling.loops_over_tiles else 0

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        return Cycles(store=_tile_cycles(plan, constants))

    def launch_cycles(self, plan: Plan, constants: Constants, workload: Workload) -> LaunchCycles:
        """Even where other multiplies hide it, each set of warps stores one tile after another."""
        waves = ceil_div(workload.tiles, workload.units * plan.warps.resident_workgroups)
        return LaunchCycles((waves * (_tile_cycles(plan, constants) // plan.tiling.turns),))

    def parameters(self, plan: Plan, destination: Array) -> Iterator[Parameter]:
        problem = plan.problem
        yield from epilogue_parameters(problem.epilogue)
        yield aligned_parameter(problem.expansion, problem.epilogue.outputs, problem.half_columns)

    def code(self, context: Context, locate: Locate) -> Storer:
        return _RowStorer(context)


def _row_windows(tiling: Tiling) -> int:
    """In one row of a buffer."""
    problem = tiling.problem
    return tiling.warp_tile[1] * tiling.row_sharers // problem.halves // problem.expansion.window


def _round_windows(tiling: Tiling) -> int:
    """How many the warps that share a buffer take, if each lane works on one."""
    return tiling.row_sharers * tiling.target.warp_lanes // tiling.problem.expansion.lanes


def _windows_at_once(plan: Plan) -> int:
    tiling, expansion = plan.tiling, plan.problem.expansion
    is_light = expansion.loaded_values <= _FEW_LOADED_VALUES and len(expansion.terms) <= _FEW_TERMS
    has_more = plan.memory.staging.tile.rows * _row_windows(tiling) > _round_windows(tiling)
    budget = plan.registers
    has_room = budget.limit - budget.sums - budget.working >= _REGISTERS_FOR_TWO_WINDOWS
    return 2 if is_light and has_more and has_room else 1


def _tile_cycles(plan: Plan, constants: Constants) -> Number:
    problem, tiling, at_once = plan.problem, plan.tiling, _windows_at_once(plan)
    rows, expansion = plan.memory.staging.tile.rows, problem.expansion
    rounds = -(-rows * _row_windows(tiling) // (_round_windows(tiling) * at_once))
    rounds *= tiling.warp_tile[0] // rows
    issued = at_once * instructions(expansion, problem.epilogue.outputs, plan.target)
    issued *= -(-tiling.tile_warps // SCHEDULERS_PER_UNIT)
    waited = _ROUND_CYCLES + _LOAD_CYCLES * bool(expansion.loaded_values)
    staged_bytes = 2 * prod(tiling.stored_warp_tile) * tiling.tile_warps * _F32_BYTES
    staging = staged_bytes // plan.target.shared_bytes_per_cycle
    return rounds * (issued + waited) + staging + first_phase_cycles(tiling, constants)


class _RowStorer:
    def __init__(self, context: Context) -> None:
        self._context, self._tiling, self._build = context, context.tiling, context.build
        self._problem, self._staging = context.plan.problem, context.plan.memory.staging
        self._tile, self._sharers = self._staging.tile, self._staging.sharers
        self._half_columns = _row_windows(self._tiling) * self._problem.expansion.window
        """In a row of the buffer."""

    def no_stores(self) -> Stores:
        return [self._build.constant(0, SOURCE_READ)]

    def load(self, corner: Item) -> None:
        """The second phase loads as it goes."""

    def store(self, corner: Item, values: WarpTile, stores: Stores) -> Stores:
        context, tiling, build = self._context, self._tiling, self._build
        (down, across), number, start = context.warp_place(), context.warp, build.constant(0)
        if self._sharers > 1:
            number = build.lift(context.turn * tiling.schedule.warps[0] + down)
            start = build.lift(context.warp_origin(self._problem.halves)[1])
        buffer = number * self._tile.size_bytes + self._staging.start_bytes
        runs = self._runs(values)

        def some_rows(top: Value, _: None) -> None:
            self._meet()
            self._stage(runs, buffer + start * _F32_BYTES, top)
            self._meet()
            item = corner._replace(column=corner.column - start)
            self._finish(item, buffer, top, across if self._sharers > 1 else 0)

        rows = tiling.warp_tile[0]
        build.loop(0, rows, self._tile.rows, some_rows, None, name="top", never_empty=True)
        return stores

    def _meet(self) -> None:
        if self._sharers == 1:
            self._build.emit("warp.sync")
            return
        threads = self._tiling.tile_warps * self._tiling.target.warp_lanes
        self._build.emit("warps.sync", self._context.turn + 1, threads=threads)

    def _runs(self, values: WarpTile) -> dict[int, dict[int, Value]]:
        """By their row among the warp's own, and their column in the buffer."""
        tiling, build = self._tiling, self._build
        length = min(Spread(tiling.result.element).run, CHUNK_BYTES // _F32_BYTES)
        (rows, columns), gate = tiling.footprint.offsets, tiling.gate_columns
        height, team = tiling.atom[0], tiling.team[0]
        found: dict[int, dict[int, Value]] = {}
        for column in columns[: len(columns) // tiling.epilogue.merged_halves : length]:
            half, within = divmod(column, gate) if gate else (0, column)
            for row in rows:
                run = build.vector([values(row, column + each) for each in range(length)])
                own_row = row // (height * team) * height + row % height
                found.setdefault(own_row, {})[half * self._half_columns + within] = run
        return found

    def _stage(self, runs: dict[int, dict[int, Value]], start: Value, top: Value) -> None:
        build, tile = self._build, self._tile
        lane_row, lane_column = self._tiling.footprint.lanes(self._context.lane)
        for own_row, columns in runs.items():
            row = lane_row + own_row - top
            with build.when((row >= 0) & (row < tile.rows)):
                address = start + tile.offset(row, lane_column * _F32_BYTES)
                for column, run in columns.items():
                    build.emit("shared.store", address + column * _F32_BYTES, run)

    def _finish(self, item: Item, buffer: Value, top: Value, member: Index) -> None:
        """Windows are counted row by row. Those that do not exist repeat one that does."""
        context, tiling, build = self._context, self._tiling, self._build
        expansion, across = self._problem.expansion, _row_windows(tiling)
        height, stride = tiling.atom[0], tiling.atom[0] * tiling.team[0]
        step, at_once = _round_windows(tiling), _windows_at_once(context.plan)
        last_column = (context.half_columns - 1) // expansion.window * expansion.window

        def rows_before(end: Value) -> Value:
            """How many of the warp's own."""
            return end // stride * height + build.value("min", end % stride, height)

        rows = rows_before(build.value("max", item.row_end - item.row, 0)) - top
        count = build.value("min", rows, self._tile.rows) * across

        def window(index: Value) -> Window:
            own = build.value("min", index, count - 1)
            down, within = own // across, own % across * expansion.window
            row, column = top + down, item.column + within
            return Window(
                item.row + (row // height * stride + row % height if stride > height else row),
                build.value("min", column, last_column),
                item.group,
                (index < count) & (column <= last_column),
                partial(self._read, buffer + self._tile.offset(down, within * _F32_BYTES)),
            )

        def one_round(first: Value, _: None) -> None:
            own = first + context.lane // expansion.lanes
            windows = [window(own + each * step) for each in range(at_once)]
            program = RowProgram(context, expansion, context.half_columns)
            program.run(windows, self._problem.epilogue.outputs)

        first = member * (step // self._sharers)
        build.loop(first, count, step * at_once, one_round, None, name="window")

    def _read(self, start: Value, half: int, column: Index, length: int) -> list[Value]:
        address = start + (column + half * self._half_columns) * _F32_BYTES
        found = self._build.value("shared.load", address, result=Type("f32", length))
        return [found[each] for each in range(length)]
