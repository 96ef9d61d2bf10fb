"""Copy a warp's staging buffer to global memory, adding a residual on the way if there is one.

It goes by TMA or by full-width stores where the tensor's alignment allows, and otherwise by a
masked loop that touches nothing outside the view. An output that is added goes by atomics.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kcc.dtypes import DType
from kcc.frontend.program.nodes import Apply, Node
from kcc.ir import Type, Value
from kcc.ir.tensor_copies import ROWS_PER_MESSAGE
from kcc.ir.types import I32, words
from kcc.lower.copies.cluster_tile import ClusterTile
from kcc.lower.interfaces import Locate
from kcc.lower.kernel import Context, Item, RowMap
from kcc.lower.layouts import CHUNK_BYTES, ClusterLayout, SharedTile
from kcc.lower.output.functions import FUNCTIONS
from kcc.lower.plan import Staging
from kcc.lower.problem import Tensor
from kcc.lower.problem.epilogue import Chunk, Load


class _Staged(NamedTuple):
    item: Item
    buffer: Value
    row: Value
    column: Value
    rows: Value
    """How many of the buffer's rows exist in `out`."""
    room: Value
    """How many columns there are from its first on."""
    indices: Sequence[tuple[Value, Value]]
    """Under a scatter, the positions that this lane stores, each with the index that is there."""


class _Piece(NamedTuple):
    item: Item
    values: Value
    row: Value
    column: Value
    room: Value


def _type_of(dtype: DType, length: int) -> Type:
    """8-bit results are only moved."""
    return Type("i8" if dtype.bits == 8 else dtype.name, length)


def map_name(tensor: Tensor, staging: Staging, tile: SharedTile) -> str:
    """Each shape of piece has a tensor map of its own."""
    return tensor.name if tile == staging.tile else f"{tensor.name}_rest"


class GlobalStores:
    def __init__(self, context: Context, locate: Locate, tile: SharedTile) -> None:
        self._context, self._build, self._locate = context, context.build, locate
        self._epilogue, staging = context.tiling.epilogue, context.plan.memory.staging
        self._tensor, self._tile, self._by_tma = self._epilogue.tensor, tile, staging.by_tma
        self._map_name = map_name(self._tensor, staging, tile)
        self._lanes, self._staged_bytes = (
            context.plan.target.warp_lanes,
            self._epilogue.staged.bits // 8,
        )
        self._columns = self._tile.row_bytes // self._staged_bytes
        self._per_chunk = CHUNK_BYTES // self._staged_bytes
        chunks = self._tile.size_bytes // CHUNK_BYTES
        self._whole_pieces = range(0, 0 if chunks % self._lanes else chunks, self._lanes)
        """Where each store of a whole warp starts. Empty if those do not cover a buffer exactly."""
        self._rows = RowMap(context, self._tensor.name) if self._epilogue.is_scattered else None
        self._indices: dict[int, list[tuple[Value, Value]]] = {}

    def load_indices(self, band: int, row: Value) -> None:
        """Start reading those that the fast ways to scatter need, for a band of a warp's rows."""
        lane, per_row = self._context.lane, self._tile.row_bytes // CHUNK_BYTES
        if not self._rows or self._epilogue.store == "add":
            return
        if self._by_tma:
            downs = [lane * ROWS_PER_MESSAGE + each for each in range(ROWS_PER_MESSAGE)]
        else:
            downs = [(lane + index) // per_row for index in self._whole_pieces]
        positions = [row + down for down in downs]
        self._indices[band] = list(zip(positions, self._rows.load_ahead(positions), strict=True))

    def store(self, buffer: Value, corner: Item, band: int, across: int) -> None:
        """`band` and `across` place the buffer from the warp's corner."""
        context, epilogue, build = self._context, self._epilogue, self._build
        staged = self._place(buffer, corner, band, across)
        fits, masked = context.parameters["out_aligned"] > 0, partial(self._store_masked, staged)
        is_whole = staged.rows.equals(self._tile.rows)
        has_room = staged.room >= self._columns
        if self._by_tma:
            # TMA stops only at the tensor's edges.
            for ends_early, is_full in zip(epilogue.ends_early, (is_whole, has_room), strict=True):
                if ends_early:
                    fits &= is_full
            build.branch(fits, partial(self._store_by_tma, staged), masked)
        elif epilogue.store == "add":
            columns = self._tensor.alignment_bytes // self._tensor.element_bytes
            self._for_each_piece(staged, columns, self._add)
        elif self._whole_pieces:
            build.branch(fits & is_whole & has_room, partial(self._store_whole, staged), masked)
        else:
            masked()

    def _place(self, buffer: Value, corner: Item, band: int, across: int) -> _Staged:
        context, build, gate_columns = self._context, self._build, self._context.tiling.gate_columns
        half, across = divmod(across, gate_columns) if gate_columns else (0, across)
        row, column = corner.row + band, corner.column + across
        rows = build.value("min", build.value("max", corner.row_end - row, 0), self._tile.rows)
        room = context.half_columns - column
        row, column = self._locate(corner, row, column, half)
        return _Staged(corner, buffer, row, column, rows, room, self._indices.get(band, ()))

    def _store_by_tma(self, staged: _Staged) -> None:
        context, build = self._context, self._build
        out_map = context.parameters[f"{self._map_name}_map"]
        tile = ClusterTile(build, context.rank, out_map, self._tile, ClusterLayout(()))
        if not self._rows:
            group = [staged.item.group] * self._tensor.is_grouped
            with build.when(build.value("elect")):
                tile.store(staged.row, staged.column, staged.buffer, *group)
            return
        rows = [self._rows.index(*each) for each in staged.indices]
        with build.when(context.lane < self._tile.rows // ROWS_PER_MESSAGE):
            tile.scatter(rows, self._rows.row_count, context.lane, staged.column, staged.buffer)

    def _store_whole(self, staged: _Staged) -> None:
        """All loads go before the first store, since LLVM must assume that it changes them."""
        build, results = self._build, []
        for number, index in enumerate(self._whole_pieces):
            piece, exists = self._piece(staged, self._context.lane + index, self._per_chunk), None
            if self._rows:
                row, exists = self._rows.resolve(staged.indices[number][1])
                piece = piece._replace(row=row)
            if exists is None or not self._epilogue.late_loads:
                result = self._result(piece)
            else:
                unused = build.constant(0, Type(self._tensor.dtype.name, self._per_chunk))
                result = build.branch(
                    exists, partial(self._result, piece), partial(build.lift, unused)
                )
            results.append((piece, result, exists))
        for piece, result, exists in results:
            with build.when(exists):
                build.emit("global.store", self._address(self._tensor, piece), result)

    def _store_masked(self, staged: _Staged) -> None:
        build = self._build

        def store(piece: _Piece) -> None:
            build.emit("global.store", self._address(self._tensor, piece), self._result(piece))

        def by_elements(piece: _Piece) -> None:
            for each in range(self._per_chunk):
                with build.when(piece.room > each):
                    store(piece._replace(values=piece.values[each], column=piece.column + each))

        def visit(piece: _Piece) -> None:
            whole = piece.room >= self._per_chunk
            for tensor in self._tensor, *(each.tensor for each in self._epilogue.late_loads):
                address = build.value("address", self._address(tensor, piece)).to(I32)
                whole &= (address % (self._per_chunk * tensor.element_bytes)).equals(0)
            build.branch(whole, partial(store, piece), partial(by_elements, piece))

        self._for_each_piece(staged, self._per_chunk, visit)

    def _add(self, piece: _Piece) -> None:
        with self._build.when(piece.room > 0):
            self._build.emit("global.add", self._address(self._tensor, piece), self._result(piece))

    def _for_each_piece(
        self, staged: _Staged, columns: int, visit: Callable[[_Piece], None]
    ) -> None:
        def body(index: Value, _: None) -> None:
            piece = self._piece(staged, index, columns)
            if self._rows:
                row, exists = self._rows.row(piece.row)
                piece = piece._replace(row=row, room=self._build.select(exists, piece.room, 0))
            visit(piece)

        count = staged.rows * (self._columns // columns)
        self._build.loop(self._context.lane, count, self._lanes, body, None, name="piece")

    def _piece(self, staged: _Staged, index: Value, columns: int) -> _Piece:
        """Pieces are counted row by row."""
        per_row = self._columns // columns
        down, across = index // per_row, index % per_row * columns
        source = staged.buffer + self._tile.offset(down, across * self._staged_bytes)
        bits = self._build.value("shared.load", source, result=words(columns * self._staged_bytes))
        values = bits.view(_type_of(self._epilogue.staged, columns))
        row, column = staged.row + down, staged.column + across
        return _Piece(staged.item, values, row, column, staged.room - across)

    def _result(self, piece: _Piece) -> Value:
        """The second phase only adds, so it can work on whole vectors."""
        build, type = self._build, piece.values.type

        def value(node: Node) -> Value:
            match node:
                case Apply(arguments, function):
                    return FUNCTIONS[function].emit(*map(value, arguments))
                case Load(tensor=tensor):
                    address, stored = self._address(tensor, piece), tensor.dtype.name
                    return build.value("global.load", address, result=Type(stored, type.length)).to(
                        type
                    )
                case Chunk():
                    return build.lift(piece.item.k.chunk)
            return piece.values

        return value(self._epilogue.second_phase[0]).to(_type_of(self._tensor.dtype, type.length))

    def _address(self, tensor: Tensor, piece: _Piece) -> Value:
        return self._context.address_of(tensor, piece.row, piece.column, piece.item.group)
