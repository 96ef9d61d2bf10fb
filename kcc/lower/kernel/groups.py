"""Where the groups lie (see `kcc.lower.problem.grouping`), which only the device knows.

Whatever its index tensor holds, a group's rows lie inside M and its matrix inside B.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kcc.ir import Index, Value
from kcc.ir.types import I32
from kcc.lower.kernel.context import Context
from kcc.lower.kernel.indices import ExpertIds, IndexVector
from kcc.lower.problem.grouping import Batch, Offsets, Slots, SortedSlots

_FEW_GROUPS, _STEPS_AT_ONCE = 8, 4
"""A step to the next group is mostly waiting, for a load and a branch. Several can share that."""


class Cursor(NamedTuple):
    """A group, and the number of its first tile. Each group's tiles follow those of the last."""

    group: Index
    first_row: Index
    row_end: Value
    first_tile: Index


class Groups(ABC):
    def __init__(self, context: Context) -> None:
        self._context, self._build = context, context.build
        self._m, self._count = context.sizes["m"], context.plan.problem.grouping.count

    def before_first(self) -> Cursor:
        return Cursor(-1, 0, self._build.constant(0), 0)

    def is_live(self, cursor: Cursor) -> Value:
        """False after the last group."""
        return self._build.lift(cursor.group) < self._count

    def seek(self, cursor: Cursor, tile: Value, tiles_of: Callable[[Cursor], Value]) -> Cursor:
        """Walk forward to the group that has this tile."""

        def tile_end(cursor: Cursor) -> Value:
            return tiles_of(cursor) + cursor.first_tile

        def falls_short(cursor: Cursor) -> Value:
            return self.is_live(cursor) & (tile_end(cursor) <= tile)

        def advance(cursor: Cursor, steps: int) -> Cursor:
            """To the first of the next few groups that does not fall short, or else the last."""
            near = Cursor(*self._following(cursor), tile_end(cursor))
            if steps == 1:
                return near
            choose = partial(self._build.select, falls_short(near))
            return Cursor(*map(choose, advance(near, steps - 1), near))

        steps = _STEPS_AT_ONCE if self._count > _FEW_GROUPS else 1
        return self._build.repeat(falls_short, partial(advance, steps=steps), cursor)

    @abstractmethod
    def of_row(self, row: Value) -> tuple[Index, Value]:
        """In a kernel that goes by rows: a row's group, and where the rows that have one end.

        A row beyond those may get the number after the last group's.
        """

    @abstractmethod
    def _following(self, cursor: Cursor) -> tuple[Index, Index, Value]:
        """The next group, its first row and its end."""


class _ByOffsets(Groups):
    def of_row(self, row: Value) -> tuple[Index, Value]:
        build, zero = self._build, self._build.constant(0)

        def visit(group: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
            end = self._end(group, state[1])
            return state[0] + (end <= row).to(I32), end

        return build.loop(0, self._count, 1, visit, (zero, zero), never_empty=True)

    def _following(self, cursor: Cursor) -> tuple[Index, Index, Value]:
        group = self._build.lift(cursor.group + 1).named("group")
        return group, cursor.row_end, self._end(group, cursor.row_end)

    def _end(self, group: Value, start: Value) -> Value:
        build, offsets = self._build, IndexVector(self._context, Offsets.indices)
        given = offsets.load_clamped(build.value("min", group, self._count - 1))
        return build.value("min", build.value("max", given, start), self._m)


class _InBatch(Groups):
    def seek(self, cursor: Cursor, tile: Value, tiles_of: Callable[[Cursor], Value]) -> Cursor:
        """With no counts, all groups have as many tiles, so one division finds it."""

        def jump() -> Cursor:
            each = tiles_of(Cursor(0, 0, self._m, 0))
            return Cursor(tile // each, 0, self._m, tile // each * each)

        walk = super().seek
        return self._build.branch(self._has_no_counts(), jump, lambda: walk(cursor, tile, tiles_of))

    def of_row(self, row: Value) -> tuple[Index, Value]:
        group = self._context.plane()
        return group, self._build.branch(
            self._has_no_counts(), lambda: self._m, lambda: self._rows(self._build.lift(group))
        )

    def _following(self, cursor: Cursor) -> tuple[Index, Index, Value]:
        group = self._build.lift(cursor.group + 1).named("group")
        return group, 0, self._rows(self._build.value("min", group, self._count - 1))

    def _rows(self, group: Value) -> Value:
        given = IndexVector(self._context, Batch.indices).load_clamped(group)
        return self._build.value("min", given, self._m)

    def _has_no_counts(self) -> Value:
        return self._build.value("address", self._context.parameters[Batch.indices]).equals(0)


class _BySlots(Groups):
    def before_first(self) -> Cursor:
        return Cursor(0, -1, self._build.constant(-1), 0)

    def is_live(self, cursor: Cursor) -> Value:
        return self._m > cursor.first_row

    def of_row(self, row: Value) -> tuple[Index, Value]:
        return self._expert(row)[0], self._m

    def _following(self, cursor: Cursor) -> tuple[Index, Index, Value]:
        slot = self._build.lift(cursor.first_row + 1).named("slot")
        expert, is_held = self._expert(slot)
        return expert, slot, slot + is_held.to(I32)

    def _expert(self, slot: Value) -> tuple[Value, Value]:
        build, grouping = self._build, self._context.plan.problem.grouping
        ids = ExpertIds(self._context, self._count, grouping.choices)
        key = ids.key(build.value("min", slot, self._m - 1))
        return build.value("min", key, self._count - 1), key < self._count


_CODE: dict[type, Callable[[Context], Groups]] = {
    Offsets: _ByOffsets,
    SortedSlots: _ByOffsets,
    Batch: _InBatch,
    Slots: _BySlots,
}


def groups_of(context: Context) -> Groups | None:
    """None where B is one matrix."""
    code = _CODE.get(type(context.plan.problem.grouping))
    return code(context) if code else None
