"""The two `Store` parts that copy staged values to `out`. They differ in where their buffers lie.

A buffer holds as much of a warp's tile as is contiguous in `out`, and is at most a line wide.
"""

from abc import abstractmethod
from collections.abc import Iterator
from math import prod

from kcc.dtypes import ROW_ALIGNMENT_BYTES
from kcc.ir.nodes import Box
from kcc.ir.tensor_copies import MIN_INDEXED_ROW_BYTES
from kcc.ir.types import I32
from kcc.lower.interfaces import Locate, Store, Storer
from kcc.lower.kernel import Context
from kcc.lower.layouts import LINE_BYTES, SharedTile, bit_count, largest_power_of_two_in
from kcc.lower.output.evaluate import first_phase_cycles, first_phase_registers
from kcc.lower.output.staging import Stager
from kcc.lower.output.stores import map_name
from kcc.lower.plan import Arena, Array, Constants, Cycles, Memory, Parameter, Plan, Staging, Tiling
from kcc.lower.plan.parameters import array_of, input_parameters, parameters_of, scalar, tensor_map
from kcc.lower.problem import Epilogue
from kcc.lower.symbolic import Number, equal, minimum

_TALLEST_BUFFER_ROWS = 32
_BUFFER_BYTES = 2048
_REGISTERS_FOR_A_MATRIX = 16
_REGISTERS_FOR_INDICES = 4
"""For each band that is scattered."""
_STORE_BYTES_PER_CYCLE = 96
"""An estimate."""


class _StagedStore(Store):
    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        finishing = first_phase_cycles(plan.tiling, constants) // plan.tiling.cluster_chunks
        return Cycles(store=self._copy_cycles(plan, constants) + finishing)

    @abstractmethod
    def _copy_cycles(self, plan: Plan, constants: Constants) -> Number: ...

    def parameters(self, plan: Plan, destination: Array) -> Iterator[Parameter]:
        epilogue = plan.tiling.epilogue
        yield from input_parameters(epilogue)
        yield from parameters_of(epilogue.tensor, destination)
        yield scalar("out_aligned", I32, _is_aligned(epilogue, destination))

    def code(self, context: Context, locate: Locate) -> Storer:
        return Stager(context, locate)


class StoreThroughRing(_StagedStore):
    """For a kernel that ends after one tile, and so has no more use for its ring."""

    name = "store_through_ring"

    def staging(self, tiling: Tiling, arena: Arena) -> Staging:
        rows, band, width_bytes = tiling.warp_tile[0], tiling.atom[0], _width_bytes(tiling)
        room = arena.ring_bytes // (tiling.math_warps * width_bytes)
        heights = (each for each in range(band, min(rows, room) + 1, band) if rows % each == 0)
        tile = SharedTile(max(heights, default=band), width_bytes, width_bytes, swizzled=True)
        return Staging(tile, buffers=1, in_ring=True)

    def _copy_cycles(self, plan: Plan, constants: Constants) -> Number:
        tile_bytes = prod(plan.tiling.out_tile) * plan.tiling.epilogue.tensor.element_bytes
        return tile_bytes // _STORE_BYTES_PER_CYCLE


class StoreThroughBuffers(_StagedStore):
    """For a kernel whose ring is by then filling for the next tile. It stores by TMA if it can."""

    name = "store_through_buffers"

    def staging(self, tiling: Tiling, arena: Arena) -> Staging:
        # A second buffer is worth less than another stage, so it gets only what those leave.
        room_bytes = arena.room_bytes(tiling.target.shared_bytes) // tiling.math_warps
        epilogue, (tile, rest) = tiling.epilogue, _piece_tiles(tiling, room_bytes)
        buffers = min(2, _buffer_fills(tiling, tile), max(1, room_bytes // tile.size_bytes))
        can_scatter = tiling.target.row_copies and tile.row_bytes >= MIN_INDEXED_ROW_BYTES
        is_plain_copy = epilogue.store != "add" and not epilogue.late_loads
        by_tma = is_plain_copy and (can_scatter or not epilogue.is_scattered)
        fills, is_hidden = _buffer_fills(tiling, tile), tiling.turns > 1 or not tiling.is_persistent
        if (
            by_tma
            and _has_wide_pieces(tiling)
            and not is_hidden
            and 2 < fills <= room_bytes // tile.size_bytes
        ):
            return Staging(tile, 1, by_tma=True, rest=rest, pieces=fills)
        return Staging(tile, buffers, by_tma=by_tma, rest=rest)

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        usual, pieces = super().cycles(plan, constants), plan.memory.staging.pieces
        if pieces == 1:
            return usual
        staging = pieces * plan.tiling.tile_warps * constants.staged_piece_cycles
        return Cycles(
            store=staging + first_phase_cycles(plan.tiling, constants),
            drain=_write_cycles(plan, constants),
        )

    def registers(self, tiling: Tiling, memory: Memory) -> int:
        epilogue = tiling.epilogue
        indices = _REGISTERS_FOR_INDICES * tiling.bands * epilogue.is_scattered
        matrices = _REGISTERS_FOR_A_MATRIX * len(epilogue.late_loads)
        return first_phase_registers(tiling) + indices + matrices

    def _copy_cycles(self, plan: Plan, constants: Constants) -> Number:
        tile, buffers, *_ = plan.memory.staging
        fills, each = _buffer_fills(plan.tiling, tile), constants.piece_cycles
        if buffers == 1 and fills > 1:
            each += constants.lone_buffer_cycles
        return fills * each + _write_cycles(plan, constants)

    def tensor_maps(self, plan: Plan, destination: Array) -> Iterator[Parameter]:
        epilogue, staging = plan.tiling.epilogue, plan.memory.staging
        for tile in filter(None, (staging.tile, staging.rest) if staging.by_tma else ()):
            rows = 1 if epilogue.is_scattered else tile.rows
            box = Box(rows, tile.row_bytes, tile.swizzle_bytes, epilogue.tensor.dtype.bits)
            name, when = (
                map_name(epilogue.tensor, staging, tile),
                _is_aligned(epilogue, destination),
            )
            yield tensor_map(name, destination, box, plan.problem.grouping.count, when)


def _write_cycles(plan: Plan, constants: Constants) -> Number:
    """From the buffers to L2."""
    tiling = plan.tiling
    size_bytes = prod(tiling.stored_warp_tile) * tiling.epilogue.staged.bits // 8
    each_warp = size_bytes // LINE_BYTES * constants.stored_line_percent
    each_warp += size_bytes // plan.memory.staging.tile.row_bytes * constants.stored_row_percent
    return each_warp * tiling.tile_warps // (100 * tiling.cluster_chunks)


def _has_wide_pieces(tiling: Tiling) -> bool:
    """Only a warpgroup's stores have been timed in pieces that do not divide the tile."""
    return tiling.team != (1, 1) and not (tiling.target.row_copies or tiling.epilogue.is_scattered)


def _width_bytes(tiling: Tiling) -> int:
    contiguous_bytes = tiling.alignments[1] * tiling.epilogue.staged.bits // 8
    return largest_power_of_two_in(contiguous_bytes, LINE_BYTES)


def _piece_tiles(tiling: Tiling, room_bytes: int) -> tuple[SharedTile, SharedTile | None]:
    """The usual piece, and the rest. A warpgroup's tile may have any multiple of 8 on one side, and
    pieces that divided it would often be tiny."""
    (height, width), narrow_bytes = tiling.alignments, _width_bytes(tiling)
    rows = largest_power_of_two_in(height, _TALLEST_BUFFER_ROWS)

    def tile(rows: int, row_bytes: int) -> SharedTile:
        return SharedTile(rows, row_bytes, row_bytes, swizzled=row_bytes.bit_count() == 1)

    if not _has_wide_pieces(tiling):
        return tile(rows, narrow_bytes), None
    # Where the ring leaves little room, pieces shrink towards those that would divide the tile.
    fitting_bytes = 1 << bit_count(max(room_bytes, 1))
    size_bytes = max(min(_BUFFER_BYTES, fitting_bytes), rows * narrow_bytes)
    if tiling.swapped:  # Its rows are short, so a buffer takes many.
        rows = min(height, size_bytes // narrow_bytes)
        rest_rows = height % rows
        return tile(rows, narrow_bytes), tile(rest_rows, narrow_bytes) if rest_rows else None
    run_bytes = width * tiling.epilogue.staged.bits // 8
    row_bytes = min(size_bytes // rows, 1 << bit_count(run_bytes))
    rest_bytes = run_bytes % row_bytes
    return tile(rows, row_bytes), tile(rows, rest_bytes) if rest_bytes else None


def _buffer_fills(tiling: Tiling, buffer: SharedTile) -> int:
    """For one warp's tile."""
    (rows, columns), (height, width) = tiling.stored_warp_tile, tiling.alignments
    down, across = (
        -(-height // buffer.rows),
        -(-width * tiling.epilogue.staged.bits // 8 // buffer.row_bytes),
    )
    return rows // height * down * (columns // width) * across


def _is_aligned(epilogue: Epilogue, destination: Array) -> Number:
    """A vector or TMA store writes whole 16-byte chunks, which must all lie inside the view."""
    row_bytes = destination.columns * epilogue.tensor.element_bytes
    edges = [destination.address, destination.pitch_bytes, row_bytes]
    arrays = [array_of(each.tensor) for each in epilogue.late_loads]
    edges += (edge for array in arrays for edge in (array.address, array.pitch_bytes))
    edges += filter(None, (array.group_pitch_bytes for array in (destination, *arrays)))
    return minimum(*(equal(edge % ROW_ALIGNMENT_BYTES, 0) for edge in edges))
