"""Which rows meet which of B's matrices. `kcc.lower.kernel.groups` has the code for each way.

Rows that share a matrix are a *group*. No tile has rows of two groups, so the grouping decides how
many tiles there are.
"""

from dataclasses import dataclass
from typing import ClassVar

from kcc.frontend import Spec
from kcc.lower.symbolic import Number, ceil_div, maximum, minimum


@dataclass(frozen=True)
class Grouping:
    """B is one matrix, which all rows meet."""

    count: int = 0
    """The length of B's leading axis, or 0 if it has none."""
    choices: int = 1
    """If it `implies_rows`, how many of the M rows each row of A gives."""

    indices: ClassVar[str] = ""
    """The tensor that says where the groups are."""
    is_batch: ClassVar[bool] = False
    """Whether each group has M rows of its own, so that A and the results have that axis too."""
    is_uneven: ClassVar[bool] = False
    """Whether M says only roughly how many tiles there are."""
    implies_rows: ClassVar[bool] = False
    """Whether it says which rows of A are gathered, in place of `a_rows`."""

    @property
    def planes(self) -> int:
        """How many matrices of M rows A has."""
        return self.count if self.is_batch else 1

    def used(self, m: Number) -> Number:
        """How many of B's matrices a call reads, at most."""
        return 1

    def most_tile_rows(self, m: Number, span: int, each: int) -> Number:
        """Where `span` rows count as `each` rows of tiles."""
        return ceil_div(m, span) * each

    def usual_tile_rows(self, m: Number, span: int, each: int) -> Number:
        return self.most_tile_rows(m, span, each)


@dataclass(frozen=True)
class Offsets(Grouping):
    """The groups share out the M rows, one after another."""

    indices = "offsets"
    is_uneven = True

    def used(self, m: Number) -> Number:
        return minimum(m, self.count) if self.count > 1 else 1

    def most_tile_rows(self, m: Number, span: int, each: int) -> Number:
        """Each group after the first may add a row that is partly empty, if M has a row for it."""
        ragged = minimum((m - 1) * each, (self.count - 1) * each) if self.count > 1 else 0
        return ceil_div(m, span) * each + ragged

    def usual_tile_rows(self, m: Number, span: int, each: int) -> Number:
        """A group's last row of tiles is half empty on average, and a group has at least one."""
        rows = ceil_div(m, span) * each
        if self.count == 1:
            return rows
        return maximum(rows + ((self.count - 1) * each + 1) // 2, self.used(m) * each)


@dataclass(frozen=True)
class Batch(Grouping):
    indices = "counts"
    is_batch = True

    def used(self, m: Number) -> Number:
        return self.count

    def most_tile_rows(self, m: Number, span: int, each: int) -> Number:
        return ceil_div(m, span) * (each * self.count)


@dataclass(frozen=True)
class Slots(Grouping):
    """Each row is a group of its own: one choice of one token, in an expert layer.

    That needs no sorting, but an expert's weights are read again for each token that chose it.
    """

    indices = "expert_ids"
    implies_rows = True

    def used(self, m: Number) -> Number:
        return m

    def most_tile_rows(self, m: Number, span: int, each: int) -> Number:
        return m * each


@dataclass(frozen=True)
class SortedSlots(Offsets):
    """Likewise sorted by expert, where A is prepared: once for a token, and put in all its rows."""

    implies_rows = True
    positions: ClassVar[str] = "positions"
    """The array that has each slot's row, or -1 if its expert is not held."""


def grouping_of(spec: Spec) -> Grouping:
    if spec.shape.batch:
        return Batch(spec.shape.batch)
    return Offsets(spec.shape.groups) if spec.shape.groups else Grouping()
