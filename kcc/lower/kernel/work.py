"""Work iterators, or tile schedulers: which tiles of `out` a workgroup computes, in what order.

Tiles that run at the same time should form a square, so that they share the most rows of A and B in
L2. So they are numbered down a band of rows and then across it, and every other band runs
backwards, starting on the rows of B that the last one left in the cache.

With groups, each group's tiles follow those of the one before. Only the device knows how many tiles
a group has, so a cursor walks forward through them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import log2, sqrt
from typing import TypeVar

from kcc.ir import Index, Value
from kcc.lower.kernel.context import Context, Item, KRange
from kcc.lower.kernel.groups import Cursor, Groups, groups_of

State = TypeVar("State")

_RUN_TILES = 8


class Work(ABC):
    def __init__(self, context: Context, k: KRange) -> None:
        self._context, self._build, self.k = context, context.build, k
        self._grid, self._groups = context.tiling.cluster_grid, groups_of(context)
        self._columns = self._grid.along(1, context.half_columns).named("tile_columns")
        self._whole = Cursor(0, 0, context.sizes["m"], 0)
        self._count = (self._tile_rows(self._whole) * self._columns).named("tiles")
        """If there are no groups."""

    @abstractmethod
    def for_each(
        self, body: Callable[[Item, State], State], state: State, in_turns: bool = False
    ) -> State:
        """Visit the workgroup's items, or `in_turns` only those of this set of warps."""

    def for_each_alone(self, body: Callable[[Item, State], State], state: State) -> State:
        """Likewise, where only one lane of a warp runs it."""
        return self.for_each(body, state)

    def for_each_to_load(
        self, body: Callable[[Item, State], State], state: State, leader: Value | None
    ) -> State:
        """Likewise for the one role that is first to need each item.

        `leader` picks one of its threads, or is None if it has only one.
        """
        return self.for_each(body, state)

    def initialise(self) -> None:  # noqa: B027
        """One thread runs this at the kernel's start."""

    def look_ahead(self, loads: Value) -> None:  # noqa: B027
        """All threads run this at the kernel's start. `loads` picks those of `for_each_to_load`."""

    def first_item(self) -> Item:
        """Only where there are no groups, so that no memory is read to find it."""
        return self._item(self._cluster(), self._whole)

    def _cluster(self) -> Value:
        return self._context.workgroup // self._context.tiling.cluster_size

    def _seek(self, groups: Groups, cursor: Cursor, tile: Value) -> Cursor:
        return groups.seek(cursor, tile, lambda each: self._tile_rows(each) * self._columns)

    def _tile_rows(self, cursor: Cursor) -> Value:
        return self._grid.along(0, cursor.row_end - cursor.first_row)

    def _item(self, tile: Value, cursor: Cursor) -> Item:
        context, build, span = self._context, self._build, self._grid.span
        (m, n, _), card = context.plan.schedule.tile, context.plan.target.card
        square_side = sqrt(card.units / card.cache_domains * m * n)
        band_rows = 2 ** max(0, round(log2(square_side / span[0])))
        index, band_tiles = tile - cursor.first_tile, self._columns * band_rows
        band, within = index // band_tiles, index % band_tiles
        height = build.value("min", self._tile_rows(cursor) - band * band_rows, band_rows)
        row, across = band * band_rows + within % height, within // height
        column = build.select((band % 2).equals(0), across, self._columns - 1 - across)
        down, along = context.tiling.cluster.origin(context.rank)
        return Item(
            (row * span[0] + down + cursor.first_row).named("row"),
            (column * span[1] + along).named("column"),
            cursor.group,
            cursor.row_end,
            self.k,
        )


class SingleTile(Work):
    """The grid has a workgroup for each tile, so there is no state to hand on."""

    def for_each(
        self, body: Callable[[Item, State], State], state: State, in_turns: bool = False
    ) -> State:
        tile, groups = self._undo_round_robin(self._cluster()), self._groups
        cursor = self._seek(groups, groups.before_first(), tile) if groups else self._whole
        with self._build.when(groups.is_live(cursor) if groups else None):
            body(self._item(tile, cursor), state)
        return state

    def _undo_round_robin(self, workgroup: Value) -> Value:
        """Undo the dealing of workgroups to dies, so that each L2 serves consecutive tiles."""
        domains = self._context.plan.target.card.cache_domains
        domain, turn = workgroup % domains, workgroup // domains
        if self._groups:  # Any number of the last tiles may be spare, so dies take short runs.
            lap = domains * _RUN_TILES
            tile = workgroup // lap * lap + domain * _RUN_TILES + turn % _RUN_TILES
            surely_launched = self._count * self._context.plan.problem.grouping.planes
            return self._build.select(workgroup < surely_launched // lap * lap, tile, workgroup)
        longer_before = self._build.value("min", domain, self._count % domains)
        return domain * (self._count // domains) + longer_before + turn


class Persistent(Work):
    """Each cluster strides through the tiles, however small the grid is."""

    _first_corner: tuple[Index, Index] | None = None

    def look_ahead(self, loads: Value) -> None:
        """Finding a tile takes divisions, for which the first load need not wait."""
        if not self._groups:
            find = self._corner_of
            self._first_corner = self._build.branch(
                loads, lambda: find(self._cluster()), lambda: (0, 0)
            )

    def for_each_to_load(
        self, body: Callable[[Item, State], State], state: State, leader: Value | None
    ) -> State:
        if not (known := self._first_corner):
            return self.for_each(body, state)
        build, first = self._build, self._cluster()

        def visit(tile: Value, state: State) -> State:
            corner = build.branch(tile.equals(first), lambda: known, lambda: self._corner_of(tile))
            row, column = map(build.lift, corner)
            return body(Item(row, column, 0, self._whole.row_end, self.k), state)

        return build.loop(
            first, self._count, self._stride(), visit, state, name="tile", never_empty=True
        )

    def for_each(
        self, body: Callable[[Item, State], State], state: State, in_turns: bool = False
    ) -> State:
        context, tiling, build = self._context, self._context.tiling, self._build
        first, stride = self._cluster(), self._stride()
        in_turns &= tiling.turns > 1
        if in_turns:
            first, stride = first + context.turn * stride, stride * tiling.turns
        if not (groups := self._groups):

            def visit(tile: Value, state: State) -> State:
                return body(self._item(tile, self._whole), state)

            return build.loop(
                first, self._count, stride, visit, state, name="tile", never_empty=not in_turns
            )

        def visit_and_seek(progress: tuple[Value, Cursor, State]) -> tuple[Value, Cursor, State]:
            tile, cursor, state = progress
            state, tile = body(self._item(tile, cursor), state), tile + stride
            return tile, self._seek(groups, cursor, tile), state

        start = first, self._seek(groups, groups.before_first(), first), state
        return build.repeat(lambda progress: groups.is_live(progress[1]), visit_and_seek, start)[2]

    def _stride(self) -> Value:
        return self._build.value("workgroups") // self._context.tiling.cluster_size

    def _corner_of(self, tile: Value) -> tuple[Index, Index]:
        return self._item(tile, self._whole)[:2]
