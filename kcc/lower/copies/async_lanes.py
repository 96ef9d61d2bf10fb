"""Copies by `cp.async`: every lane moves 16 bytes at a time, from any address to any address.

So gathered rows and the halves of a gate need nothing special. Whatever part of a chunk lies
beyond K is not read, and becomes zeros. A row beyond M or N repeats the tile's first, unless the
tile is low. A stream's copies for a layer form one group.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kcc.ir import Index, Value
from kcc.ir.types import I64, LOADED
from kcc.lower.copies.lane_tiles import lane_position, lane_stream
from kcc.lower.copies.view import View, is_first, k_tile
from kcc.lower.interfaces import StepCopier, StepCopy
from kcc.lower.kernel import Context, Item
from kcc.lower.kernel.steps import Move
from kcc.lower.layouts import CHUNK_BYTES, TRANSPOSED_BYTES
from kcc.lower.plan import (
    Constants,
    Feed,
    LaunchCycles,
    Memory,
    Options,
    Pins,
    Plan,
    Rules,
    Stream,
    Tiling,
    Workload,
)
from kcc.lower.plan.parameters import require
from kcc.lower.problem import Problem
from kcc.lower.symbolic import K, at_most, ceil_div
from kcc.manifest import Requirement

_LOW_ROWS = 64
"""Nearly all of such a tile may be missing. Repeating one row that often costs an H100 a tenth."""
_REPEATED_LINE_CYCLES = 4
"""That is what it comes to for each line, since every unit asks L2 for the same one."""


class AsyncLanes(StepCopy):
    name = "async_lanes"

    def options(self, problem: Problem, pins: Pins, fine: bool) -> Options:
        return {"prefetch": (1,), "load": ("dma",), "stages": (4, 3, 2), "swizzle": (True,)}

    def tile_rules(self, tiling: Tiling) -> Rules:
        yield tiling.schedule.load == "dma", "load", f"{tiling.target.name} loads with cp.async"

    def streams(self, tiling: Tiling, feeds: Sequence[Feed]) -> Iterator[Stream]:
        for operand, _ in feeds:
            yield lane_stream(tiling, operand, self.name, "dma", CHUNK_BYTES)

    def fallback(self, plan: Plan, alone: bool) -> Pins:
        """A later card may run this code with less shared memory."""
        limit_bytes = plan.target.portable_shared_bytes
        is_too_large = limit_bytes and plan.memory.size_bytes > limit_bytes
        return {"stages": 3} if is_too_large and not alone else {}

    def requirements(self, plan: Plan) -> Iterator[Requirement]:
        most = 2**30 // plan.problem.tensors["a"].element_bytes  # Bytes along K are counted in i32.
        yield require(at_most(K, most), f"k must be at most {most:,}")

    def registers(self, tiling: Tiling, memory: Memory) -> int:
        """Each piece has an address. The first of each stream is among the spare registers."""
        return sum(2 * (stream.pieces - 1) for stream in memory.streams)

    def launch_cycles(self, plan: Plan, constants: Constants, workload: Workload) -> LaunchCycles:
        stream, height = plan.streams[0], plan.schedule.tile[0]
        if _skips_rows(stream) or plan.problem.grouping.is_uneven:
            return LaunchCycles()
        lines = (ceil_div(workload.m, height) * height - workload.m) * stream.tile.panels
        return LaunchCycles(added=workload.trips * lines * _REPEATED_LINE_CYCLES)

    def code(self, context: Context, item: Item) -> StepCopier:
        return _Copier(context, item)


def _skips_rows(stream: Stream) -> bool:
    """Other missing rows reach only sums that are never stored, and need no predicate each."""
    is_low = not stream.operand.axis and stream.tile.rows <= _LOW_ROWS
    return is_low or stream.operand.gathered or stream.is_transposed


class _Piece(NamedTuple):
    address: Value
    """In the first panel of K's first tile. If its row does not exist, in one that does."""
    exists: Value
    size_bytes: Index
    """Unless K ends there."""
    byte: Index
    """Its place along K, as if the row lay that way."""
    destination: Value


class _Copier:
    def __init__(self, context: Context, item: Item) -> None:
        self._context, self._build, self._k = context, context.build, item.k
        self._streams = {each.tensor: each for each in context.plan.streams}
        self._views = {name: View(context, each, item) for name, each in self._streams.items()}
        self._pieces = {name: list(self._cut(each)) for name, each in self._streams.items()}
        self.no_copy = context.build.constant(0, LOADED)

    def _cut(self, stream: Stream) -> Iterator[_Piece]:
        context, build, view = self._context, self._build, self._views[stream.tensor]
        for number in range(stream.pieces):
            spot = (context.thread + number * context.tiling.math_threads) * CHUNK_BYTES
            row, byte = lane_position(stream, spot)
            source_row, exists = view.row(row)
            source_row = build.select(exists, source_row, 0)
            size: Index = CHUNK_BYTES
            if stream.is_transposed:
                start = view.row_address(byte // TRANSPOSED_BYTES)
                further = source_row * TRANSPOSED_BYTES
                if not stream.operand.interleaved:  # N may end within a chunk.
                    size = build.value("min", (view.rows - row) * TRANSPOSED_BYTES, size)
            else:
                start, further = view.row_address(source_row), build.lift(byte)
            address = build.value("offset", start, further.to(I64))
            yield _Piece(address, exists, size, byte, spot)

    def k_tile(self, trip: Index) -> Value:
        return k_tile(self._k, trip)

    def source(self, tensor: str, trip: Index) -> Any:
        return trip, self.k_tile(trip) * self._streams[tensor].tile.row_bytes

    def copy(self, move: Move, source: Any, stage: Index) -> Value:
        build, stream, view = self._build, self._streams[move.tensor], self._views[move.tensor]
        piece, (trip, first_byte) = self._pieces[move.tensor][move.piece], source
        first_byte += move.panel * stream.tile.panel_width_bytes
        size, is_inside = piece.size_bytes, self._k.trips > trip
        if is_first(trip):  # Only K's last tile, which goes first, can be ragged.
            left_bytes = view.row_bytes - first_byte - piece.byte
            is_inside = left_bytes > 0
            size = size if stream.is_transposed else build.value("min", left_bytes, size)
        size = build.select(piece.exists & is_inside if _skips_rows(stream) else is_inside, size, 0)
        address = build.value("offset", piece.address, view.distance_bytes(first_byte))
        start = (
            stage * stream.stage_bytes + stream.start_bytes + move.panel * stream.tile.panel_bytes
        )
        build.emit("chunk.copy", piece.destination + start, address, size)
        return build.value("chunk.commit") if move.piece == stream.pieces - 1 else self.no_copy

    def fetch(self, move: Move, source: Any) -> Value:
        raise AssertionError("nothing goes through registers")

    def write(self, move: Move, data: Value, source: Any, stage: Index) -> None:
        raise AssertionError("nothing goes through registers")
