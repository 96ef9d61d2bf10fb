"""Thin a sample of a large problem, until each cluster in it has a tile of a new kind.

A kernel tells its tiles apart by little but their places. So the *traits* of a tile are:

    its row of tiles          which also settles its group
    its height and width      which say what edges cut it short
    its column's side         the first, the last or one between
    its column's phase        within a block of B's scales, and within a run of the program
    its column's thresholds   how many of the program's numbers lie below it, if that reads `column`

If a sample's earlier clusters have shown all those of another, it would only repeat them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from math import lcm

from kcc.verification.cases import Case, Tiling
from kcc.verification.formats import Spec, block_of
from kcc.verification.program import program_of


class Kinds:
    """It takes tiles to go down each column in turn, and each team to stride through them."""

    def __init__(self, spec: Spec, tiling: Tiling, case: Case) -> None:
        program, (height, self._width, _) = program_of(spec), tiling.span
        self._n, self._columns = case.shape[1], tiling.columns(case)
        self._period = lcm(block_of(spec["b"])[0] or 1, program.multiple)
        self._thresholds = program.thresholds
        self._tiles = [
            (group[first : first + height], column)
            for group in tiling.rows(case)
            for column in range(self._columns)
            for first in range(0, len(group), height)
        ]

    def thinned(self, chosen: Iterable[int], teams: int) -> list[int]:
        kept, seen = [], set[object]()
        for team in chosen:
            traits = {each for tile in self._tiles[team::teams] for each in self._traits(*tile)}
            if not traits <= seen:
                kept.append(team)
                seen |= traits
        return kept

    def places(self, chosen: Iterable[int], teams: int) -> set[tuple[int, int]]:
        """Of their tiles: each one's first position, and its column."""
        return {(rows.start, at) for team in chosen for rows, at in self._tiles[team::teams]}

    def _traits(self, rows: range, column: int) -> Sequence[object]:
        first = column * self._width
        last = min(first + self._width, self._n) - 1
        return (
            ("row", rows.start),
            ("size", len(rows), last - first),
            ("side", column == 0, column == self._columns - 1),
            ("phase", first % self._period),
            ("thresholds", *(bisect_left(self._thresholds, each) for each in (first, last))),
        )
