"""A split whose chunks leave 32-bit partial sums in the workspace, for a second kernel to add up.

That kernel always adds them first to last, and then runs the epilogue. It reads only what the first
has just written, and only the order of launches joins the two. So there is no counter to reset, and
nothing depends on what the workspace held.

In the workspace, each chunk's rows follow those of the chunk before, and each matrix of a batch
those of the last. A gated row has both halves.
"""

from collections.abc import Iterator
from functools import cache, partial

from kcc.dtypes import DTYPES, MAX_SIZE
from kcc.frontend.program.nodes import Sum
from kcc.ir import Index, Kernel, Type, Value
from kcc.lower.interfaces import LaunchStage
from kcc.lower.kernel import Context, Item
from kcc.lower.kernel.groups import groups_of
from kcc.lower.layouts import Footprint, Spread
from kcc.lower.output.evaluate import FirstPhase
from kcc.lower.output.row_program import RowProgram, Window, aligned_parameter
from kcc.lower.plan import Array, Constants, Family, LaunchCycles, Parameter, Pins, Plan, Workload
from kcc.lower.plan.parameters import epilogue_parameters, parameters_of, require, shape_parameters
from kcc.lower.plan.tiling import Count
from kcc.lower.problem import Axis, Epilogue, Output, Problem, Tensor
from kcc.lower.split_k.grid import GridSplit, chunk_of
from kcc.lower.symbolic import M, Symbolic, at_most, ceil_div, maximum

_THREADS = 256
_RUN = 4
"""The most sums, side by side, that a thread of the second kernel reads at once."""
_PARTIALS = Tensor("partials", DTYPES["f32"], (Axis("m"), Axis("n")), alignment_bytes=16)


class OrderedSplit(GridSplit):
    name = "ordered"

    def families(self, problem: Problem, unsplit: Family) -> Iterator[Family]:
        for count in 2, 4, 8, 3, 6, 12, 16:
            yield unsplit._replace(keys={**unsplit.keys, "split_k": count})

    def fallback(self, plan: Plan, alone: bool) -> Pins:
        """A caller in C may have no workspace to give."""
        return {"split_k": 1}

    def epilogue(self, problem: Problem) -> Epilogue:
        # A chunk's rows end where the next one's start, and so does a gated row's first half.
        tensor = _PARTIALS._replace(name="out", written=True)
        return Epilogue((Output(tensor, Sum()),), ends_early=(True, problem.halves > 1))

    def launch_cycles(self, plan: Plan, constants: Constants, workload: Workload) -> LaunchCycles:
        matrices = plan.schedule.split_k * plan.problem.grouping.planes
        partial_bytes = workload.m * workload.n * (_PARTIALS.element_bytes * matrices)
        bytes_per_cycle = plan.target.card.cache_bytes_per_cycle * workload.units
        return LaunchCycles(added=partial_bytes // bytes_per_cycle + constants.reduction_cycles)

    def destination(self, plan: Plan) -> Array:
        problem = plan.problem
        columns = _padded(problem.half_columns) * problem.halves
        rows = self.grid_chunks(plan) * M * problem.grouping.planes
        pitch_bytes = columns * _PARTIALS.element_bytes
        address = Symbolic("workspace.address") + problem.workspace_bytes
        return Array(address, rows, columns, pitch_bytes)

    def later_stages(self, plan: Plan) -> Iterator[LaunchStage]:
        problem, partials, expansion = plan.problem, self.destination(plan), plan.problem.expansion
        parameters = (
            *parameters_of(_PARTIALS, partials),
            *epilogue_parameters(problem.epilogue),
            aligned_parameter(expansion, problem.epilogue.outputs, problem.half_columns),
            *shape_parameters(problem),
        )
        threads = M * ceil_div(problem.half_columns, expansion.window) * expansion.lanes
        planes = problem.grouping.planes
        fits = at_most(maximum(threads, M * self.grid_chunks(plan) * planes), MAX_SIZE)
        yield LaunchStage(
            symbol=lambda matmul: f"{matmul}_reduce",
            build=partial(_reduction_kernel, plan, parameters),
            parameters=parameters,
            grid=(ceil_div(threads, _THREADS), planes),
            requirements=(require(fits, "out is too large for split_k"),),
            workspace_bytes=partials.rows * partials.pitch_bytes,
        )

    def locate(
        self, context: Context, item: Item, row: Value, column: Value, half: int
    ) -> tuple[Value, Value]:
        row += context.sizes["m"] * _matrix(context, item.k.chunk, item.group)
        return row, column + (_padded(context.half_columns) if half else 0)


def _matrix(context: Context, chunk: Index, group: Index) -> Index:
    """Of those with M rows, in the workspace."""
    grouping = context.plan.problem.grouping
    return chunk * grouping.planes + group if grouping.is_batch else chunk


def _padded(half_columns: Count) -> Count:
    """Each half of a row is a whole number of runs."""
    return ceil_div(half_columns, _RUN) * _RUN


def _reduction_kernel(plan: Plan, parameters: tuple[Parameter, ...], symbol: str) -> Kernel:
    """Its threads take the windows of the epilogue's second phase, row by row."""
    context, epilogue, expansion = (
        Context(plan, parameters),
        plan.problem.epilogue,
        plan.problem.expansion,
    )
    build, (k, chunks) = context.build, chunk_of(context)
    context.start_after_previous_kernel()
    index = (context.workgroup * _THREADS + context.thread) // expansion.lanes
    windows = ceil_div(context.half_columns, expansion.window)
    position, column = index // windows, (index % windows * expansion.window).named("column")
    groups = groups_of(context)
    group, row_end = groups.of_row(position) if groups else (0, context.sizes["m"])
    # Lanes past the last row repeat it, since a shuffle needs every lane.
    row = build.value("min", position, row_end - 1).named("row")
    group = build.value("min", group, plan.problem.grouping.count - 1) if groups else 0

    def staged(half: int, within: Index, length: int) -> list[Value]:
        start = build.value("min", column + within, _padded(context.half_columns) - length)

        @cache
        def total(half: int) -> Value:
            first = start + _padded(context.half_columns) * half
            return _total(context, build.lift(chunks), group, row, first, length)

        offsets = tuple(range(length * plan.problem.halves))
        gate_columns = length * (plan.problem.halves - 1)
        footprint = Footprint(((0,), offsets), Spread(()), (1, 1), (1, length), 0, gate_columns)
        first_phase = FirstPhase(context, epilogue, footprint, Item(row, start, group, row_end, k))
        first_phase.load()
        finished = first_phase.applied_to(lambda _, at: total(at // length)[at % length])
        return [finished(0, half * length + each) for each in range(length)]

    with build.when(build.value("first_lane", position) < row_end):
        window = Window(row, column, group, position < row_end, staged)
        RowProgram(context, expansion, context.half_columns).run([window], epilogue.outputs)
    return build.finish(symbol, _THREADS, shared_bytes=0)


def _total(
    context: Context, chunks: Value, group: Index, row: Value, column: Value, length: int
) -> Value:
    """A short K has fewer chunks. Reading the last again lets all the loads go out at once."""
    build, type = context.build, Type("f32", length)

    def load(chunk: int) -> Value:
        matrix = _matrix(context, build.value("min", chunk, chunks - 1), group)
        first_row = matrix * context.sizes["m"]
        address = context.address_of(_PARTIALS, first_row + row, column)
        return build.value("global.load", address, result=type)

    total, *others = [load(chunk) for chunk in range(context.plan.schedule.split_k)]
    for chunk, other in enumerate(others, start=1):
        total = build.select(chunks > chunk, context.add_sums(total, other), total)
    return total
