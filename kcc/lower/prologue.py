"""The part that prepares A (see `kcc.lower.problem.preparation`), in a kernel before the matmul.

A workgroup takes one row. If the graph needs statistics of the whole row, it reads the row twice,
the second time from the cache. The kernel is the same for every plan of a problem.

Where an expert layer's slots are sorted, a workgroup takes one token, and stores to all its slots.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import TypeVar

from kcc.frontend.program.nodes import Node, Reduce
from kcc.frontend.program.widths import measure
from kcc.ir import Kernel, Value
from kcc.ir.types import F32, POINTER
from kcc.lower.interfaces import LaunchStage, Prologue
from kcc.lower.kernel import Context, RowMap
from kcc.lower.kernel.indices import sorted_row
from kcc.lower.kernel.row_map import NO_ROW
from kcc.lower.layouts import bit_count, round_up
from kcc.lower.output.functions import FUNCTIONS
from kcc.lower.output.row_program import RowProgram, Window, aligned_parameter
from kcc.lower.plan import Constants, LaunchCycles, Parameter, Plan, Workload
from kcc.lower.plan.parameters import (
    index_parameters,
    parameters_of,
    require,
    scalar,
    size_parameters,
)
from kcc.lower.problem import Problem
from kcc.lower.problem.epilogue import loads_in
from kcc.lower.problem.expansion import LANE_COLUMNS, Expansion, Wanted, expand
from kcc.lower.problem.grouping import SortedSlots
from kcc.lower.problem.preparation import EXISTS, LENGTH, Preparation
from kcc.lower.symbolic import K, M, Symbolic, at_most

State = TypeVar("State")

_MOST_THREADS = 256
_MOST_WINDOWS_AT_ONCE = 4
_F32_BYTES = 4
_START_CYCLES = 2500
"""An estimate. It is the same for every plan, and so changes no choice."""


class PrepareA(Prologue):
    name = "prepare_a"

    def launch_cycles(self, plan: Plan, constants: Constants, workload: Workload) -> LaunchCycles:
        card, bits = plan.target.card, 16 + plan.problem.operands[0].dtype.bits
        row_bits = workload.trips * (plan.schedule.tile[2] * plan.schedule.split_k * bits)
        rows = workload.m * plan.problem.grouping.planes
        bits_per_cycle = 8000 * card.memory_gb_per_s // card.clock_mhz
        return LaunchCycles(added=rows * row_bits // bits_per_cycle + _START_CYCLES)

    def earlier_stages(self, plan: Plan) -> Iterator[LaunchStage]:
        problem, preparation = plan.problem, plan.problem.preparation
        assert preparation
        expansion = _expanded([(each.value, each.block) for each in preparation.outputs])
        parameters = tuple(_parameters(problem, preparation, expansion))
        rows, requirements = M // _copies(problem), []
        if plan.target.max_grid_threads:
            most = plan.target.max_grid_threads // _threads(problem)
            requirements.append(require(at_most(rows, most), f"at most {most:,} rows fit a grid"))
        yield LaunchStage(
            symbol=lambda _: f"kcc_{preparation.source.dtype.name}_prepare",
            build=lambda symbol: _Writer(plan, preparation, parameters).kernel(expansion, symbol),
            parameters=parameters,
            grid=(rows, problem.grouping.planes),
            requirements=requirements,
            workspace_bytes=preparation.workspace_bytes,
        )


def _expanded(values: Sequence[tuple[Node, int]]) -> Expansion:
    return expand([Wanted(*each) for each in values], measure([value for value, _ in values]))


def _copies(problem: Problem) -> int:
    """How many rows a workgroup stores to."""
    return problem.grouping.choices if isinstance(problem.grouping, SortedSlots) else 1


def _threads(problem: Problem) -> int:
    """Few, each with several windows, so that a unit has more rows on their way at once."""
    wanted = -(-problem.extents["k"].maximum // (LANE_COLUMNS * _MOST_WINDOWS_AT_ONCE))
    most = _MOST_THREADS * (1 + bool(problem.extents["k"].fixed))
    return min(most, round_up(wanted, problem.target.warp_lanes))


def _parameters(
    problem: Problem, preparation: Preparation, expansion: Expansion
) -> Iterator[Parameter]:
    for load in loads_in(each.value for each in preparation.outputs):
        yield from parameters_of(load.tensor)
    for tensor in preparation.placed.values():
        yield from parameters_of(tensor)
    yield aligned_parameter(expansion, preparation.outputs, K)
    yield from index_parameters(problem, [preparation.source])
    if isinstance(problem.grouping, SortedSlots):
        yield scalar(SortedSlots.positions, POINTER, Symbolic(f"{SortedSlots.positions}.address"))
    yield from size_parameters(problem)


class _Writer:
    def __init__(
        self, plan: Plan, preparation: Preparation, parameters: Sequence[Parameter]
    ) -> None:
        self._context, self._preparation = Context(plan, parameters), preparation
        self._build, self._threads = self._context.build, _threads(plan.problem)
        self._length, self._plane = self._context.sizes["k"], self._context.plane()
        self._warps = self._threads // plan.target.warp_lanes
        self._row = self._context.workgroup * _copies(plan.problem)

    def kernel(self, expansion: Expansion, symbol: str) -> Kernel:
        context, build, preparation = self._context, self._build, self._preparation
        context.start_between_kernels()
        given = {LENGTH.name: self._length.to(F32)}
        if indexed := preparation.source.rows.indexed:
            exists = RowMap(context, indexed).row(self._row).exists
            given[EXISTS.name] = build.select(exists, build.constant(1.0, F32), 0.0)
        if preparation.statistics:
            given |= self._statistics(given)

        program = RowProgram(context, expansion, self._length)
        run = partial(program.run, outputs=preparation.outputs, given=given)
        self._along_row(expansion, lambda at, _: run(at, destinations=self._destinations), None)
        if scale := preparation.row_scale:
            program = RowProgram(context, _expanded([(scale.value, 1)]), self._length)
            ((value,),) = program.values([self._window(build.constant(0), LANE_COLUMNS)], given)
            address = partial(context.address_of, scale.tensor, group=self._plane)
            with build.when(context.thread.equals(0)):
                self._destinations(lambda row: build.emit("global.store", address(row), value))
        shared_bytes = len(preparation.statistics) * self._warps * _F32_BYTES * (self._warps > 1)
        return build.finish(symbol, self._threads, shared_bytes)

    def _destinations(self, visit: Callable[[Value], object]) -> None:
        build, problem = self._build, self._context.plan.problem
        if not isinstance(problem.grouping, SortedSlots):
            visit(self._row)
            return

        def of_slot(slot: Value, _: None) -> None:
            row = sorted_row(self._context, slot)
            with build.when(row > NO_ROW):
                visit(row)

        build.loop(self._row, self._row + _copies(problem), 1, of_slot, None, never_empty=True)

    def _statistics(self, given: Mapping[str, Value]) -> dict[str, Value]:
        """Each is of values that are not negative, so it starts from 0."""
        build, statistics = self._build, self._preparation.statistics
        combine = [FUNCTIONS[each.function].emit for each in statistics.values()]
        runs = [Reduce((it.value,), it.function, LANE_COLUMNS, True) for it in statistics.values()]
        expansion = _expanded([(each, LANE_COLUMNS) for each in runs])

        def add(windows: Sequence[Window], totals: list[Value]) -> list[Value]:
            found = RowProgram(self._context, expansion, self._length).values(windows, given)
            for window, values in zip(windows, found, strict=True):
                totals = [
                    function(total, build.select(window.live, value, 0.0))
                    for function, total, value in zip(combine, totals, values, strict=True)
                ]
            return totals

        totals = self._along_row(expansion, add, [build.constant(0.0, F32)] * len(runs))
        return dict(zip(statistics, self._over_threads(totals, combine), strict=True))

    def _over_threads(
        self, totals: list[Value], combine: Sequence[Callable[..., Value]]
    ) -> list[Value]:
        context, build = self._context, self._build
        for bit in range(bit_count(context.plan.target.warp_lanes)):
            others = [build.value("shuffle", each, context.lane ^ 1 << bit) for each in totals]
            totals = [it(*pair) for it, *pair in zip(combine, totals, others, strict=True)]
        if self._warps == 1:
            return totals
        starts = [number * self._warps * _F32_BYTES for number in range(len(totals))]
        with build.when(context.lane.equals(0)):
            for start, total in zip(starts, totals, strict=True):
                build.emit("shared.store", context.warp * _F32_BYTES + start, total)
        build.emit("warps.sync", 0, threads=self._threads)
        load = partial(build.value, "shared.load", result=F32)
        return [
            reduce(function, [load(start + warp * _F32_BYTES) for warp in range(self._warps)])
            for function, start in zip(combine, starts, strict=True)
        ]

    def _along_row(
        self, expansion: Expansion, visit: Callable[[Sequence[Window], State], State], state: State
    ) -> State:
        """Threads take several windows at once, so that their loads overlap."""
        context, step = self._context, self._threads * LANE_COLUMNS
        at_once = min(_MOST_WINDOWS_AT_ONCE, -(-context.plan.problem.extents["k"].maximum // step))
        own = context.thread // expansion.lanes * expansion.window

        def body(first: Value, state: State) -> State:
            starts = (first + own + each * step for each in range(at_once))
            return visit([self._window(each, expansion.window) for each in starts], state)

        return self._build.loop(0, self._length, step * at_once, body, state, never_empty=True)

    def _window(self, column: Value, width: int) -> Window:
        last = (self._length - 1) // width * width
        start = self._build.value("min", column, last)
        return Window(self._row, start, self._plane, column <= last)
