"""Rows that are read or written through an index vector."""

from collections.abc import Sequence
from typing import NamedTuple

from kcc.ir import Index, Value
from kcc.lower.kernel.context import Context
from kcc.lower.kernel.indices import IndexVector, Tokens

NO_ROW = -1


class Row(NamedTuple):
    number: Value
    """Always inside the tensor, so it is safe to read."""
    exists: Value


class RowMap:
    def __init__(self, context: Context, tensor: str) -> None:
        self._build, self._positions = context.build, context.sizes["m"]
        grouping = context.plan.problem.grouping
        self._indices = (
            Tokens(grouping.choices)
            if grouping.implies_rows
            else IndexVector(context, f"{tensor}_rows")
        )
        self.row_count = context.parameters[f"{tensor}_row_count"]

    def load_ahead(self, positions: Sequence[Index]) -> list[Value]:
        """The index at each position, or the last one if there is none."""
        return self._indices.load_ahead([self._inside(each) for each in positions])

    def index(self, position: Index, loaded: Value) -> Value:
        return self._build.select(self._positions > position, loaded, NO_ROW)

    def resolve(self, index: Value) -> Row:
        """Seen as unsigned, a negative index is too large."""
        number = self._build.value("umin", index, self.row_count - 1)
        return Row(number, number.equals(index))

    def row(self, position: Index) -> Row:
        return self.resolve(self.index(position, self._indices.load(self._inside(position))))

    def _inside(self, position: Index) -> Value:
        return self._build.value("min", position, self._positions - 1)
