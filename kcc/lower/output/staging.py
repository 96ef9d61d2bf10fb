"""Staging: turn a warp's results into whole rows in shared memory, ready to be stored.

Matrix instructions leave each row scattered over lanes. So every warp passes its results through
buffers of its own, which needs no barrier with other warps.
"""

from collections.abc import Callable, Sequence
from itertools import product

from kcc.ir import Type, Value
from kcc.ir.types import SOURCE_READ, words
from kcc.lower.interfaces import Locate, Stores
from kcc.lower.kernel import Context, Item, WarpTile
from kcc.lower.layouts import CHUNK_BYTES, SharedTile, Spread
from kcc.lower.output.stores import GlobalStores
from kcc.lower.plan import Tiling

_MATRIX_SIDE = 8
"""`stmatrix` stores four 8×8 matrices of 16-bit values, and lane l addresses row l of the 32."""
_MATRIX_ROW_OF_LANE = Spread(((1, 0), (2, 0), (4, 0), (8, 0), (0, 8)))
_MATRIX_CORNERS = (0, 0), (8, 0), (0, 8), (8, 8)
_MATRIX_STORES = {(0, 1): "shared.store_matrices", (1, 0): "shared.store_transposed"}
"""By the way from the first of a lane's pair of results to the second."""

_Rounded = Callable[[int, int], Value]
"""The run of rounded results that starts at a position of a buffer."""


def _matrix_store(tiling: Tiling, buffer: SharedTile) -> str | None:
    """The operation that takes 16×16 results from a warp, each lane's in pairs, if there is one."""
    element_bytes, side = tiling.epilogue.staged.bits // 8, 2 * _MATRIX_SIDE
    fits = (
        element_bytes == 2 and buffer.row_bytes >= side * element_bytes and not buffer.rows % side
    )
    return (
        _MATRIX_STORES.get(tiling.result.element[0])
        if tiling.target.matrix_stores and fits
        else None
    )


class Stager:
    def __init__(self, context: Context, locate: Locate) -> None:
        self._context, self._tiling, self._build = context, context.tiling, context.build
        tiling, self._staging = self._tiling, context.plan.memory.staging
        self._tile, self._dtype = self._staging.tile, tiling.epilogue.staged
        self._element_bytes = self._dtype.bits // 8
        self._columns = self._tile.row_bytes // self._element_bytes
        self._run = min(Spread(tiling.result.element).run, CHUNK_BYTES // self._element_bytes)
        self._matrix_store, self._run_step = _matrix_store(tiling, self._tile), (0, 1)
        if self._matrix_store:
            self._run, self._run_step = 2, tiling.result.element[0]
        (rows, columns), (down, across) = tiling.stored_warp_tile, tiling.team
        self._bands = range(0, rows * down, self._tile.rows * down)
        self._panels = range(0, columns * across, self._columns * across)
        self._stores = GlobalStores(context, locate)

    def no_stores(self) -> Stores:
        return [self._build.constant(0, SOURCE_READ)] * self._staging.buffers

    def load(self, corner: Item) -> None:
        for band in self._bands:
            self._stores.load_indices(band, corner.row + band)

    def store(self, corner: Item, values: WarpTile, stores: Stores) -> Stores:
        context, staging, stores = self._context, self._staging, list(stores)
        first_buffer = context.warp * staging.warp_bytes + staging.start_bytes
        # Down first, so that what the epilogue has fetched for some columns is soon finished with.
        for count, (across, band) in enumerate(product(self._panels, self._bands)):
            slot = count % staging.buffers
            buffer = first_buffer + slot * self._tile.size_bytes
            # A cluster that shares K has one tile, so each buffer starts out free.
            if self._tiling.cluster_chunks == 1 or count >= staging.buffers:
                self._build.emit("wait", stores[slot])
                self._build.emit("warp.sync")
            self._stage(self._rounder(values, (band, across)), buffer)
            stores[slot] = self._stores.store(buffer, corner, band, across)
        return stores

    def _rounder(self, sums: WarpTile, corner: tuple[int, int]) -> _Rounded:
        def rounded(row: int, column: int) -> Value:
            row, column = row + corner[0], column + corner[1]
            down, across = self._run_step
            places = ((row + each * down, column + each * across) for each in range(self._run))
            run = self._build.vector([sums(*place) for place in places])
            result = run.to(Type(self._dtype.name, self._run))
            return result.view(words(self._run * self._element_bytes))

        return rounded

    def _stage(self, rounded: _Rounded, buffer: Value) -> None:
        tiling, build, tile = self._tiling, self._build, self._tile
        (height, width), lanes = tiling.atom, Spread(tiling.result.lane)
        starts: Sequence[tuple[int, int]] = Spread(tiling.result.element).positions[:: self._run]
        if self._matrix_store:
            lanes, starts = _MATRIX_ROW_OF_LANE, ((0, 0),)
            height = width = 2 * _MATRIX_SIDE
        lane_row, lane_column = lanes(self._context.lane)
        for block, (start_row, start_column) in product(range(0, self._columns, width), starts):
            column = block + start_column
            byte = (lane_column + column) * self._element_bytes
            address = buffer + tile.offset(lane_row + start_row, byte)
            for first_row in range(0, tile.rows, height):
                target, row = address + first_row * tile.row_bytes, first_row + start_row
                if self._matrix_store:
                    corners = (rounded(row + down, column + on) for down, on in _MATRIX_CORNERS)
                    build.emit(self._matrix_store, target, *corners)
                else:
                    build.emit("shared.store", target, rounded(row, column))
