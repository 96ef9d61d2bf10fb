"""Run part of a large problem: a few tiles of `out`, with all the workgroups that add to them."""

import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from math import lcm

import numpy as np

from kcc.manifest import Route
from kcc.verification.cases import Case, Tiling
from kcc.verification.formats import Spec
from kcc.verification.intervals import Array
from kcc.verification.judging import Judge, Window
from kcc.verification.kinds import Kinds
from kcc.verification.operands import Operands
from kcc.verification.program import program_of

_DIES = 8
"""AMD's cards deal workgroups to this many, so the last tile may go to the end of a full round."""
_LOWEST_BAND = 2
"""Tiles are numbered down a band of rows and then across it. No band has fewer rows of tiles."""
_ROW_EFFORT = 2**23
"""To prepare one row of A, or to finish its split, in the units of `Tiling.effort`."""


def has_dies(target: str) -> bool:
    return not target.startswith("sm_")


def dealt_to(tile: int) -> int:
    """With groups on AMD's cards, each die in turn takes as many tiles as there are dies."""
    lap, within = divmod(tile, _DIES**2)
    return lap * _DIES**2 + within % _DIES * _DIES + within // _DIES


def dealt_evenly_to(tile: int, tiles: int) -> int:
    """Without groups, each die takes one stretch of all the tiles."""
    each, longer = divmod(tiles, _DIES)
    starts = [die * each + min(die, longer) for die in range(_DIES)]
    die = bisect_right(starts, tile) - 1
    return (tile - starts[die]) * _DIES + die


def run_tiles(operands: Operands, spec: Spec, tiling: Tiling) -> int:
    """How many tiles along N hold whole runs of the program, and whole blocks of each result."""
    results = operands.results.values()
    blocks = (int(max(it.block, it.recipe.run) / it.fraction) for it in results)
    return lcm(tiling.span[1], program_of(spec).multiple, *blocks) // tiling.span[1]


class AstrayError(Exception):
    """The clusters that were chosen for their tiles did not write those."""


class ScatteredRunsError(Exception):
    """A sample needed neighbouring tiles, and could not tell which clusters have those."""


@dataclass
class Sample:
    """As `SimulatedDriver`'s `sample`. Launches before and after the matmul run whole.

    The chunks of one tile's K lie along the grid's y. In those other launches the planes of a batch
    do, and only the planes that the sampled tiles lie in are run.
    """

    case: Case
    tiling: Tiling
    route: Route
    takeovers: int = 0
    """How many sampled clusters one of them should be able to cancel."""
    has_dies: bool = False
    kinds: Kinds | None = None
    """If one tile of each is enough."""
    run_tiles: int = 1
    """Above 1, the kernel that finishes a split reads so many neighbours for one result."""
    matmul_clusters: int = 0
    """How many its grid has. A batch must know that before the first launch."""
    tiles: int = 0
    """How many the matmul must at least have finished."""
    launches: int = 0
    corners: set[tuple[int, int]] = field(default_factory=set)
    """Of any tiles that its clusters were chosen for: the first position, and the column."""

    @property
    def is_needed(self) -> bool:
        case, tiling = self.case, self.tiling
        effort = tiling.effort(case) + tiling.batch * self._plane_effort
        is_narrowed = 0 < case.columns < tiling.columns(case) - 1
        return effort > case.most_effort or is_narrowed or case.few_idle

    def __call__(self, clusters: int) -> Iterable[int]:
        self.launches += 1
        if self.launches == self.route.matmul + 1:
            teams, chosen = self._choose(clusters)
            chunks = range(self.tiling.chunks(self.case.shape))
            return [chunk * teams + self._dealt(team) for team in chosen for chunk in chunks]
        if not self.tiling.batch:
            return range(clusters)
        size = clusters // self.tiling.batch
        return [plane * size + each for plane in self._planes() for each in range(size)]

    def _dealt(self, tile: int) -> int:
        """Its team. With groups, only whole laps of the tiles that every call launches are dealt.

        Without them it matters only to runs, since any other tile does as well as the one meant.
        """
        tiling, rows = self.tiling, -(-self.case.shape[0] // self.tiling.span[0])
        if self.has_dies and self.run_tiles > 1 and not (tiling.groups or tiling.batch):
            return dealt_evenly_to(tile, tiling.spans(self.case))
        launched = rows * tiling.columns(self.case) * (tiling.batch or bool(tiling.groups))
        return dealt_to(tile) if self.has_dies and tile < launched - launched % _DIES**2 else tile

    @property
    def _plane_effort(self) -> int:
        """Of the launches before and after the matmul, for one plane of a batch."""
        others = len(self.route.launches) - 1 if self.tiling.batch else 0
        return others * self.case.shape[0] * _ROW_EFFORT

    def _planes(self) -> list[int]:
        """Each team strides through the tiles, and each plane's tiles follow those of the last.

        One plane that has no rows is run too, since nothing may be written there.
        """
        teams, chosen = self._choose(self.matmul_clusters)
        spans = np.array(self.tiling.spans_by_group(self.case))
        tiles = [tile for team in chosen for tile in range(team, spans.sum(), teams)]
        planes = np.searchsorted(spans.cumsum(), tiles, "right")
        return sorted({*planes.tolist(), *np.flatnonzero(spans == 0)[:1].tolist()})

    def _choose(self, clusters: int) -> tuple[int, list[int]]:
        """How many *teams* of clusters there are, each of which shares a K; and those that run."""
        shape, chunks = self.case.shape, self.tiling.chunks(self.case.shape)
        teams, spans = max(1, clusters // chunks), self.tiling.spans(self.case)
        busy = min(teams, spans)  # With groups, the grid's last workgroups may have no tile.
        tile_effort = self.tiling.span_effort(shape) + self._plane_effort
        team_effort = max(1, -(-spans // teams)) * tile_effort
        wanted = max(1, self.case.most_effort // (team_effort * self.run_tiles))
        if teams >= spans:
            wanted = max(wanted, 1 + self.takeovers)
        others = random.Random(str(shape)).sample(range(busy), min(wanted, busy))
        edges = (busy - 1, (busy // _DIES * _DIES - 1) % busy, 0) if busy else ()
        chosen = list(dict.fromkeys([*edges, *others]))[: max(wanted, len(set(edges[:2])))]
        chosen = chosen if self.case.most_effort else chosen[:1]
        if self.case.columns and not self.takeovers:
            needed = sorted({tile % teams for tile in self._tiles_of_columns()})
            has_groups = self.tiling.groups or self.tiling.batch  # Chance might leave one out.
            if has_groups or len(needed) <= len(chosen):
                chosen, self.corners = needed, self._corners_of_columns()
        elif self.kinds and not self.takeovers:
            # The first and the last have the most traits of their own.
            thinned = self.kinds.thinned(sorted(chosen, key=lambda it: 0 < it < busy - 1), teams)
            if len(thinned) < len(chosen):
                chosen, self.corners = thinned, self.kinds.places(thinned, teams)
        if self.run_tiles > 1:
            chosen = self._in_whole_runs(chosen, teams)
        self.tiles = len(chosen)
        idle = range(busy, teams)
        return teams, [*chosen, *idle[:1], *(idle[1:][-1:] if self.case.few_idle else ())]

    def _in_whole_runs(self, chosen: list[int], teams: int) -> list[int]:
        """With every team that has a tile in the same run as one of theirs."""
        first, across, whole = 0, self.tiling.columns(self.case), set(chosen)
        runs: list[set[int]] = []
        for count in self.tiling.spans_by_group(self.case):
            tiles, down = range(first, first := first + count), count // across
            for row, start in product(range(down), range(0, across, self.run_tiles)):
                runs.append({it % teams for it in tiles[row::down][start : start + self.run_tiles]})
        while more := {team for run in runs if run & whole for team in run - whole}:
            whole |= more
        return sorted(whole)

    def _tiles_of_columns(self) -> Iterator[int]:
        """Their numbers, if tiles go down each column in turn. `finished` checks that."""
        first, across = 0, self.tiling.columns(self.case)
        for count in self.tiling.spans_by_group(self.case):
            tiles, down = range(first, first := first + count), count // across
            yield from (*tiles[: self.case.columns * down], *tiles[count - down :])

    def _corners_of_columns(self) -> set[tuple[int, int]]:
        tiling, columns = self.tiling, range(self.tiling.columns(self.case))
        rows = (row for group in tiling.rows(self.case) for row in group[:: tiling.span[0]])
        wanted = [*columns[: self.case.columns], columns[-1]]
        return {(row, each) for row in rows for each in wanted}

    def finished(
        self, operands: Operands, judge: Judge, written: Array
    ) -> tuple[list[Window], list[str]]:
        """Every result's part of the tiles that ran, and a fault if they are too few.

        `written` says which elements of `out` are. But a reduction writes them all, from sums that
        are NaN where the matmul did not run. If the program hides those, a tile may run unseen.
        """
        reduces, tile_n = self.route.matmul + 1 < len(self.route.launches), self._judged_columns
        windows: list[Window] = []
        seen, hidden = set(), 0
        for positions, tile in self._written_tiles(operands, written):
            parts = [
                Window(result, positions, columns)
                for result in operands.results.values()
                for columns in result.tile_columns(tile, tile_n)
            ]
            if reduces and all(map(judge.is_from_nan, parts)):
                hidden += not any(map(judge.passes_nan_on, parts))
            else:
                windows += parts
                seen.add((positions.start, tile))
        if not {(row, at * self.tiling.span[1] // tile_n) for row, at in self.corners} <= seen:
            raise AstrayError
        found, hidden = len(seen) * self.run_tiles, hidden * self.run_tiles
        if found + hidden < self.tiles and self.run_tiles > 1 and self._may_have_bands:
            raise ScatteredRunsError(
                "its results need several tiles each, which a sample of so many rows cannot find; "
                f"verify it with M of at most {_LOWEST_BAND * self.tiling.span[0]}"
            )
        shortfall = f"the sample should have written {self.tiles} tiles, not {found}"
        return windows, [shortfall] * (found + hidden < self.tiles)

    @property
    def _may_have_bands(self) -> bool:
        return max(map(len, self.tiling.rows(self.case))) > _LOWEST_BAND * self.tiling.span[0]

    @property
    def _judged_columns(self) -> int:
        """A whole run is judged as one tile."""
        return self.tiling.span[1] * self.run_tiles if self.run_tiles > 1 else self.tiling.tile[1]

    def _written_tiles(self, operands: Operands, written: Array) -> Iterator[tuple[slice, int]]:
        """The positions of each, and its number along N."""
        height, width = self.tiling.tile[0], self._judged_columns
        written = written.reshape(-1, written.shape[-1])
        for span in operands.spans:
            for row in span[::height]:
                positions = slice(row, min(row + height, span.stop))
                places = np.flatnonzero(written[operands.destinations.within(positions)[1]].any(0))
                for tile in operands.results["out"].tiles_of(places, width):
                    yield positions, tile
