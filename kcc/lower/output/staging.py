"""Staging: turn a warp's results into whole rows in shared memory, ready to be stored.

Matrix instructions leave each row scattered over lanes. So every warp passes its results through
buffers of its own, which needs no barrier with other warps. Where there is room, one buffer takes
the warp's whole tile, and the warp goes on to its next while the copy engine stores this one.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from kcc.ir import Type, Value
from kcc.ir.types import SOURCE_READ, words
from kcc.lower.interfaces import Locate, Stores
from kcc.lower.kernel import Context, Item, WarpTile
from kcc.lower.layouts import CHUNK_BYTES, SharedTile, Spread
from kcc.lower.output.encoding import encoded_words
from kcc.lower.output.stores import GlobalStores
from kcc.lower.plan import Staging, Tiling

_MATRIX_SIDE = 8
"""`stmatrix` stores four 8×8 matrices of 16-bit values, and lane l addresses row l of the 32."""
_MATRIX_ROW_OF_LANE = Spread(((1, 0), (2, 0), (4, 0), (8, 0), (0, 8)))
_MATRIX_CORNERS = (0, 0), (8, 0), (0, 8), (8, 8)
_MATRIX_STORES = {(0, 1): "shared.store_matrices", (1, 0): "shared.store_transposed"}
"""By the way from the first of a lane's pair of results to the second."""


class Piece(NamedTuple):
    """What fills a buffer once, and where it starts from the warp's corner."""

    tile: SharedTile
    band: int
    across: int


def pieces_of(tiling: Tiling, staging: Staging) -> Iterator[Piece]:
    """Down first, so that what the epilogue has fetched for some columns is soon finished with."""
    sides = staging.tile.rows, staging.tile.row_bytes * 8 // tiling.epilogue.staged.bits

    def starts(axis: int) -> Iterator[tuple[int, bool]]:
        run, team, side = tiling.alignments[axis], tiling.team[axis], sides[axis]
        for first in range(0, tiling.stored_warp_tile[axis] * team, run * team):
            yield from ((first + each, each + side <= run) for each in range(0, run, side))

    for (across, is_wide), (band, is_tall) in product(starts(1), starts(0)):
        tile = staging.tile if is_wide and is_tall else staging.rest
        assert tile
        yield Piece(tile, band, across)


class Stager:
    def __init__(self, context: Context, locate: Locate) -> None:
        self._context, self._tiling, self._build = context, context.tiling, context.build
        self._staging, self._dtype = context.plan.memory.staging, self._tiling.epilogue.staged
        self._element_bytes = self._dtype.bits // 8
        self._pieces = list(pieces_of(self._tiling, self._staging))
        tiles = filter(None, (self._staging.tile, self._staging.rest))
        self._stores = {each: GlobalStores(context, locate, each) for each in tiles}

    def no_stores(self) -> Stores:
        return [self._build.constant(0, SOURCE_READ)] * self._staging.buffers

    def load(self, corner: Item) -> None:
        for tile, band in dict.fromkeys(each[:2] for each in self._pieces):
            self._stores[tile].load_indices(band, corner.row + band)

    def store(self, corner: Item, values: WarpTile, stores: Stores) -> Stores:
        context, staging, stores = self._context, self._staging, list(stores)
        first_buffer = context.warp * staging.warp_bytes + staging.start_bytes
        size_bytes = staging.tile.size_bytes
        for count, first in enumerate(range(0, len(self._pieces), staging.pieces)):
            slot, pieces = count % staging.buffers, self._pieces[first : first + staging.pieces]
            places = {it: first_buffer + (slot + at) * size_bytes for at, it in enumerate(pieces)}
            # A cluster that shares K has one tile, so each buffer starts out free.
            if self._tiling.cluster_chunks == 1 or count >= staging.buffers:
                self._build.emit("wait", stores[slot])
                self._build.emit("warp.sync")
            for piece, buffer in places.items():
                self._stage(values, piece, buffer)
            if staging.by_tma:
                self._build.emit("proxy.fence")
            self._build.emit("warp.sync")
            for (tile, band, across), buffer in places.items():
                self._stores[tile].store(buffer, corner, band, across)
            if staging.by_tma:
                stores[slot], _ = self._build.emit("tensor.commit")
        return stores

    def _stage(self, values: WarpTile, piece: Piece, buffer: Value) -> None:
        """By squares of four matrices as far as those go, and the rest by each lane's runs."""
        tiling, build, tile = self._tiling, self._build, piece.tile
        rows, columns = tile.rows, tile.row_bytes // self._element_bytes
        pair = tiling.result.element[0]

        def rounded(row: int, column: int, length: int, step: tuple[int, int]) -> Value:
            row, column = row + piece.band, column + piece.across
            run = [values(row + each * step[0], column + each * step[1]) for each in range(length)]
            if self._element_bytes == 1:
                return encoded_words(run, self._dtype, tiling.target)[0].to(words(length))
            result = build.vector(run).to(Type(self._dtype.name, length))
            return result.view(words(length * self._element_bytes))

        def addresses(lanes: Spread, row: int, column: int, tops: range) -> dict[int, Value]:
            down, across = lanes(self._context.lane)
            first = buffer + tile.offset(down + row, (across + column) * self._element_bytes)
            return {top: first + top * tile.row_bytes for top in tops}

        side, done_rows, done_columns = 2 * _MATRIX_SIDE, 0, 0
        if tiling.target.matrix_stores and self._element_bytes == 2 and pair in _MATRIX_STORES:
            done_rows, done_columns = rows - rows % side, columns - columns % side
        for left in range(0, done_columns * bool(done_rows), side):
            tops = range(0, done_rows, side)
            for top, address in addresses(_MATRIX_ROW_OF_LANE, 0, left, tops).items():
                pairs = (rounded(top + down, left + on, 2, pair) for down, on in _MATRIX_CORNERS)
                build.emit(_MATRIX_STORES[pair], address, *pairs)

        (height, width), element = tiling.atom, Spread(tiling.result.element)
        length, lanes = (
            min(element.run, CHUNK_BYTES // self._element_bytes),
            Spread(tiling.result.lane),
        )
        for left, (row, column) in product(range(0, columns, width), element.positions[::length]):
            if tops := range(done_rows * (left < done_columns), rows, height):
                for top, address in addresses(lanes, row, left + column, tops).items():
                    run = rounded(top + row, left + column, length, (0, 1))
                    build.emit("shared.store", address, run)
