"""Run part of a large expert layer: a few columns of tiles in each matmul, for a few experts.

The second matmul reads whole rows of the middle, most of which no workgroup of the sample writes.
So the workspace starts as zeros, and the second B is zero in the columns that were left out.

To know which those are, this leans on one fact about the kernels: where an expert has one row of
tiles, its clusters go along that row in order, after those of the experts before it, unless
AMD's dies share them out. If that did not hold, the results would be wrong, and the case
would fail.
"""

from collections.abc import Iterable, Iterator
from math import prod

import numpy as np

from kcc.manifest import Manifest, Route
from kcc.verification.cases import Case, Tiling
from kcc.verification.experts.cases import sorts
from kcc.verification.experts.operands import first_matmul
from kcc.verification.experts.routing import dropped, is_held
from kcc.verification.indices import Integers
from kcc.verification.judging import Window
from kcc.verification.results import Result
from kcc.verification.sampling import dealt_to, has_dies

_WARP_EFFORT = 2**20
"""For one warp of a kernel that multiplies nothing, in the units of `Tiling.effort`."""
_MOST_TOKENS, _MOST_GROUPS = 6, 3


class LayerSample:
    """As `SimulatedDriver`'s `sample`. `ids` are the case's, less those that cost too much."""

    def __init__(self, manifest: Manifest, route: Route, case: Case, ids: Integers) -> None:
        (_, n, k), experts = case.shape, manifest.spec["experts"]
        self._route, self._count, self._launches = route, experts["count"], 0
        self._has_dies = has_dies(manifest.target)
        self._places = route.matmul, route.second_matmul
        self._tilings = [Tiling.of(manifest, route, each) for each in self._places]
        self._shapes = (1, first_matmul(manifest.spec)[1], k), (1, n, experts["width"])
        self._columns = [
            -(-at[1] // it.span[1]) for it, at in zip(self._tilings, self._shapes, strict=True)
        ]
        self._tile_efforts = [
            it.span_effort(at) for it, at in zip(self._tilings, self._shapes, strict=True)
        ]
        self.is_needed = self._effort(manifest, ids) > case.most_effort
        affordable = case.most_effort // (2 * sum(self._tile_efforts))
        self._groups, self.ids = self._thinned(ids, min(max(affordable, 2), _MOST_GROUPS))
        # The last column is ragged. The first joins it if there is time.
        self._tiles = [
            sorted({each - 1, 0} if affordable else {each - 1}) for each in self._columns
        ]
        live = np.flatnonzero(is_held(self.ids, self._count).any(axis=1)).tolist()
        ends = live[: _MOST_TOKENS // 2] + live[-_MOST_TOKENS // 2 :]
        self._tokens = sorted({0, *ends, len(ids) - 1})

    @property
    def units(self) -> int:
        """Enough for each tile to have a cluster of its own."""
        pairs = zip(self._tilings, self._shapes, self._columns, strict=True)
        return max(
            self._groups * columns * it.cluster_size * it.chunks(at) for it, at, columns in pairs
        )

    def middle_columns(self, middle: Result) -> Integers:
        span = self._tilings[0].span[1]
        return np.sort(
            np.concatenate([it for at in self._tiles[0] for it in middle.tile_columns(at, span)])
        )

    def windows(self, out: Result) -> Iterator[Window]:
        for token in self._tokens:
            for tile in self._tiles[1]:
                for columns in out.tile_columns(tile, self._tilings[1].span[1]):
                    yield Window(out, slice(token, token + 1), columns)

    def __call__(self, clusters: int) -> Iterable[int]:
        place, route, self._launches = self._launches, self._route, self._launches + 1
        held = is_held(self.ids, self._count)
        if place in self._places:
            return self._of_matmul(self._places.index(place), clusters)
        if place == len(route.launches) - 1:
            across = clusters // len(self.ids)
            return [token * across + each for token in self._tokens for each in range(across)]
        if place >= route.matmul or not sorts(route):
            return range(clusters)
        if place:  # It prepares A. A workgroup has a token, or a row; those with experts are first.
            tokens = np.flatnonzero(held.any(axis=1)).tolist()
            return {*tokens, *range(min(clusters, held.sum() + 1))}
        # An offset that stays 0 leaves its group empty. The last workgroup takes the dropped slots.
        return {0, *self.ids[held].tolist(), clusters - 1}

    def _of_matmul(self, matmul: int, clusters: int) -> list[int]:
        chunks, columns = self._tilings[matmul].chunks(self._shapes[matmul]), self._columns[matmul]
        teams = clusters // chunks
        chosen = [
            group * columns + it for group in range(self._groups) for it in self._tiles[matmul]
        ]
        chosen += range(self._groups * columns, teams)[:1]  # One that has no tile.
        if self._has_dies:  # Either cluster may have the tile, and a further tile does no harm.
            dealt = (it for it in map(dealt_to, chosen) if it < teams)
            chosen = sorted({*chosen, *dealt})
        return [chunk * teams + team for team in chosen for chunk in range(chunks)]

    def _thinned(self, ids: Integers, most_groups: int) -> tuple[int, Integers]:
        """How many groups are left, each with one row of tiles; and the ids that leave those."""
        slots = np.flatnonzero(is_held(ids, self._count))
        groups = ids.flat[slots] if sorts(self._route) else slots
        names = np.unique(groups)
        places = np.linspace(len(names) - 1, 0, min(most_groups, len(names))).astype(int)
        rows, is_kept = min(each.span[0] for each in self._tilings), np.zeros(ids.shape, bool)
        for name in names[places]:
            is_kept.flat[slots[groups == name][-rows:]] = True
        return len(places), dropped(ids, is_held(ids, self._count) & ~is_kept, self._count)

    def _effort(self, manifest: Manifest, ids: Integers) -> int:
        """Of running it all."""
        held = ids[is_held(ids, self._count)]
        sizes = np.bincount(held) if sorts(self._route) else np.ones_like(held)
        effort = 0
        for tiling, shape, columns, each in zip(
            self._tilings, self._shapes, self._columns, self._tile_efforts, strict=True
        ):
            spare = min(self._count, ids.size) + ids.size // tiling.span[0]
            tile_rows = int((-(-sizes // tiling.span[0])).sum())
            effort += columns * (tile_rows * each + spare * tiling.search_effort(shape))
        symbol = self._route.launches[0].symbol
        threads = next(each.threads for each in manifest.kernels if each.symbol == symbol)
        warps: int = (self._count + 1) * threads // 32 * sorts(self._route)
        warps += ids.size * (8 * (self._route.matmul > sorts(self._route)) + 1)
        return effort + (warps + len(ids) * prod(self._shapes[1][:2]) // 256) * _WARP_EFFORT
