"""The `Store` part that runs an epilogue's second phase on the sums where they lie.

Four lanes hold all of a warp's columns of one row. If a window lies within those, and the program
moves no column to another lane, each needs nothing but its own sums and its neighbours' block
totals. So `out` is finished before it is staged, and leaves as a plain result does.

That takes a fraction of the time of `rows`, but the code is repeated for every window, and what it
loads must stay in registers. So it is for short programs, whose inputs are the same in each window.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from itertools import product

from kcc.dtypes import DType
from kcc.errors import SpecError
from kcc.frontend.program.nodes import Node
from kcc.ir import Value
from kcc.lower.interfaces import Locate, Storer, Stores
from kcc.lower.kernel import Context, Item, WarpTile
from kcc.lower.layouts import CHUNK_BYTES
from kcc.lower.output.buffers import StoreThroughBuffers
from kcc.lower.output.row_program import RowProgram, Window, aligned_parameter, instructions
from kcc.lower.output.staging import Stager
from kcc.lower.plan import Array, Constants, Cycles, Memory, Parameter, Pins, Plan, Tiling
from kcc.lower.plan.parameters import parameters_of
from kcc.lower.problem import Epilogue, Problem
from kcc.lower.problem.epilogue import Staged, loads_in
from kcc.lower.problem.expansion import QUAD_LANES, Edge, Expansion, Read, Wanted, expand_in_quads
from kcc.targets.facts import SCHEDULERS_PER_UNIT

_MOST_TERMS_PER_SUM = 12
_MOST_LOADED_VALUES = 32
"""For one row."""
_ROWS_IN_A_BAND = 2
"""Of one lane."""
_REGISTERS_FOR_THE_REST = 40


def fits_registers(problem: Problem, keys: Pins) -> bool:
    """Whether this part can serve those keys. Without a tile and its warps, it cannot tell."""
    if keys.get("swap") or not (keys.get("tile") and keys.get("warps")):
        return False
    expansion, (m, n, _), (down, across) = _expansion(problem), keys["tile"], keys["warps"]
    chunk_columns = CHUNK_BYTES * 8 // problem.epilogue.tensor.dtype.bits
    if not expansion or n % (across * problem.halves * max(expansion.window, chunk_columns)):
        return False
    rows = m // (down * problem.instruction.rows) * _ROWS_IN_A_BAND
    lanes = problem.target.warp_lanes
    loaded, sums = _loaded_values(expansion, rows), m * n // (down * across * lanes)
    # The service warps keep some, and the tile's other work needs more.
    teams = down * across * (1 + bool(keys.get("ping_pong"))) // SCHEDULERS_PER_UNIT
    room = problem.target.registers.per_scheduler // max(2, teams) - _REGISTERS_FOR_THE_REST
    return loaded <= min(_ROWS_IN_A_BAND * _MOST_LOADED_VALUES, room - sums)


@lru_cache(maxsize=16)
def _expansion(problem: Problem) -> Expansion | None:
    epilogue, widths = problem.epilogue, problem.epilogue.widths
    if (
        epilogue.is_scattered
        or epilogue.tensor.dtype.bits < 8
        or epilogue.merged_halves < problem.halves
    ):
        return None
    if any(each.block == 1 for each in epilogue.outputs[1:]):
        return None
    if any(each.by_runs or widths.halves(each) > 1 for each in widths.of_results):
        return None
    pairs = zip(epilogue.second_phase, epilogue.outputs, strict=True)
    try:
        found = expand_in_quads([Wanted(value, it.block) for value, it in pairs], widths)
    except SpecError:  # It is too long.
        return None
    is_short = len(found.terms) * found.lanes <= _MOST_TERMS_PER_SUM * found.window
    return found if is_short and all(_is_at_hand(it, found.window) for it in found.reads) else None


def _is_at_hand(read: Read, window: int) -> bool:
    """A lane's own sums, or an input that repeats in every window."""
    tensor, site = read.tensor, read.site
    if not (tensor and site):
        return not site or (site.lanes, site.by_runs, site.half) == (QUAD_LANES, 0, 0)
    period = tensor.columns and tensor.columns.size
    return isinstance(period, int) and window / 2**site.by_runs % period == 0


def _loaded_values(expansion: Expansion, rows: int) -> int:
    reads = (
        (it.length, it.tensor.rows.size == "m")
        for it in expansion.reads
        if it.tensor and it.tensor.inner_axes
    )
    return sum(length * (rows if by_rows else 1) for length, by_rows in reads)


@dataclass(frozen=True, eq=False)
class _Finished(Epilogue):
    """An epilogue as the code that stages and copies sees it: with nothing left to do."""

    @cached_property
    def second_phase(self) -> tuple[Node, ...]:
        return (Staged(),)

    @cached_property
    def is_copy(self) -> bool:
        return True

    @property
    def loads_rows_ahead(self) -> bool:
        loads = loads_in(each.value for each in self.outputs)
        return any(it.tensor.is_matrix and it.tensor.rows.size == "m" for it in loads)

    @property
    def staged(self) -> DType:
        return self.tensor.dtype


@lru_cache(maxsize=16)
def _finished(epilogue: Epilogue) -> Epilogue:
    return _Finished(epilogue.outputs, epilogue.store, epilogue.ends_early)


class StoreFromRegisters(StoreThroughBuffers):
    name = "store_from_registers"
    spare_registers = 32  # A row's terms are live beside the other rows' sums.

    def epilogue(self, stored: Epilogue) -> Epilogue:
        return _finished(stored)

    def registers(self, tiling: Tiling, memory: Memory) -> int:
        loaded = _loaded_values(_program(tiling), len(tiling.footprint.offsets[0]))
        return super().registers(tiling, memory) + loaded

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        tiling, usual = plan.tiling, super().cycles(plan, constants)
        expansion = _program(tiling)
        windows = len(tiling.footprint.offsets[0]) * tiling.stored_warp_tile[1] // expansion.window
        each = instructions(expansion, tiling.epilogue.outputs, plan.target) // 2  # No addresses.
        return usual._replace(
            store=usual.store + windows * each * tiling.tile_warps // SCHEDULERS_PER_UNIT
        )

    def parameters(self, plan: Plan, destination: Array) -> Iterator[Parameter]:
        epilogue = plan.problem.epilogue
        early = {it.tensor for it in epilogue.early_loads}
        yield from super().parameters(plan, destination)
        late = (each.tensor for each in epilogue.late_loads if each.tensor not in early)
        for tensor in *late, *(each.tensor for each in epilogue.outputs[1:]):
            yield from parameters_of(tensor)
        yield aligned_parameter(_program(plan.tiling), (), plan.problem.half_columns)

    def code(self, context: Context, locate: Locate) -> Storer:
        return _Finisher(context, locate)


def _program(tiling: Tiling) -> Expansion:
    expansion = _expansion(tiling.problem)
    assert expansion
    return expansion


def _lies_between_tiles(edge: Edge, tiling: Tiling) -> bool:
    """Whether no warp's tile lies across it. A split's sums would not all fit in registers."""
    is_plain = tiling.problem.halves == tiling.cluster_chunks == 1
    return is_plain and edge.column % tiling.warp_tile[1] == 0


class _Finisher(Stager):
    def __init__(self, context: Context, locate: Locate) -> None:
        super().__init__(context, locate)
        self._expansion = _program(context.tiling)
        self._program = RowProgram(context, self._expansion, context.half_columns)
        self._loaded: dict[int, dict[Read, list[Value]]] = {}

    def load(self, corner: Item) -> None:
        """The inputs of each row's first window serve all its windows."""
        rows, first = self._tiling.footprint.offsets[0], self._build.constant(0)
        windows = [self._window(corner, row, first) for row in rows]
        self._loaded = dict(zip(rows, self._program.load(windows), strict=True))

    def store(self, corner: Item, values: WarpTile, stores: Stores) -> Stores:
        """If the program treats whole tiles in two ways, each way gets code of its own."""
        tiling = self._tiling
        edge = next((it for it in self._expansion.edges() if _lies_between_tiles(it, tiling)), None)
        if not edge:
            return self._store_knowing({}, corner, values, stores)
        sums = {each: values(*each) for each in product(*tiling.footprint.offsets)}

        def store(holds: bool) -> Callable[[], Stores]:
            known = {edge.term: holds}
            return partial(self._store_knowing, known, corner, lambda *at: sums[at], stores)

        is_before = corner.column < int(edge.column)
        return self._build.branch(is_before, store(edge.holds_before), store(not edge.holds_before))

    def _store_knowing(
        self, known: Mapping[int, bool], corner: Item, values: WarpTile, stores: Stores
    ) -> Stores:
        width, outputs = self._expansion.window, self._context.plan.problem.epilogue.outputs
        terms = {
            it.site.offset + at: term
            for it in self._expansion.results[0]
            for at, term in enumerate(it.terms)
        }

        @cache
        def finished(row: int, start: int) -> Callable[[int], Value]:
            def own(site_offset: int, length: int) -> list[Value]:
                return [values(row, start + site_offset + each) for each in range(length)]

            window = self._window(corner, row, corner.column + start)._replace(own=own)
            return self._program.finish(window, self._loaded[row], outputs, known)

        def value(row: int, column: int) -> Value:
            return finished(row, column - column % width)(terms[column % width])

        return super().store(corner, value, stores)

    def _window(self, corner: Item, row: int, column: Value) -> Window:
        context, build, width = self._context, self._build, self._expansion.window
        position = corner.row + self._tiling.footprint.lanes(context.lane)[0] + row
        last_column = (context.half_columns - 1) // width * width
        return Window(
            build.value("min", position, corner.row_end - 1),
            build.value("min", column, last_column),
            corner.group,
            (position < corner.row_end) & (column <= last_column),
        )
