"""The calls that break kernels, sized by each kernel's own schedule."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate
from math import lcm, prod

from kcc.dtypes import DTYPES
from kcc.manifest import Manifest, Route, Size
from kcc.verification.formats import batch_of, block_of, groups_of
from kcc.verification.full_range import LONG_INTEGER_SUM, has_full_range, sums_integers
from kcc.verification.groups import (
    Routing,
    batch_spans,
    group_spans,
    long_counts,
    make_counts,
    make_offsets,
    uneven_offsets,
)
from kcc.verification.indices import Indices
from kcc.verification.preparation import is_prepared
from kcc.verification.program import program_of

Shape = tuple[int, int, int]

WORD_BYTES = 4
CHOSEN_EFFORT, GIVEN_EFFORT = 2**30, 2**34
"""The most that is simulated of one case: a few seconds, or a minute if the user named it."""
_FULL_BATCH_EFFORT = 2**27
"""With no counts, a batch repeats one plane's tiles many times, so a smaller sample is enough."""
_TRIP_EFFORT, _STORE_EFFORT, _OFFSET_EFFORT = 2**19, 2**9, 2**17
"""Effort counts multiplications: as many as a trip, a result or an offset takes to simulate."""
_MANY_CHUNKS, _MANY_IDLE = 4, 32
_LONG_ROW = 11 * 2**10
"""More values than the kernel that prepares A takes in one trip of its loop."""
_BOX_ROWS, _BAND_ROWS = 8, 64
"""On Hopper, an operand's last box is a multiple of the first, and a wgmma has the second."""


class Layout(StrEnum):
    CONTIGUOUS = "contiguous"
    GAPS = "gaps"
    """Every row of every matrix is aligned, with room after it, and after each group."""
    MISALIGNED = "misaligned"
    """As `GAPS`, but the start and the pitch of `out` are as far from aligned as is allowed. Other
    tensors take their least usual forms: scales by columns, int64 indices, another type of bias."""


class Residual(StrEnum):
    APART = "apart"
    """Aligned, and with another pitch than that of `out`."""
    MISALIGNED = "misaligned"
    IN_PLACE = "in place"
    """It is `out` itself, if the manifest allows that. So is one such input of a program."""


@dataclass(frozen=True)
class Case:
    shape: Shape
    purpose: str = "as given"
    route: int | None = None
    """An index in the manifest. With None, the loader chooses."""
    layout: Layout = Layout.GAPS
    tiles_each: int = 1
    """Above 1, a persistent kernel gets so few workgroups that each has this many tiles."""
    rounds: bool = False
    """Whether the sums are too long for `out`, which tests how they are rounded."""
    most_effort: int = GIVEN_EFFORT
    """With 0, only the last cluster is simulated."""
    indices: Indices = Indices.STRAY
    """For a spec that gathers or scatters."""
    global_scale: bool = True
    """Whether to pass one, for a spec that may take it."""
    offsets: tuple[int, ...] | None = None
    """For a spec with groups. With None, they share out all the rows unevenly."""
    residual: Residual = Residual.APART
    misaligned: str = ""
    """An input of a program, or a further output, that is misaligned whatever the layout."""
    full_range: bool = False
    """Whether narrow operands take every value of their types: see `full_range.py`."""
    routing: Routing = Routing.RAGGED
    """For an expert layer."""
    counts: tuple[int, ...] | None = None
    """For a batch. With None, the call passes none."""
    transposed: bool = False
    """Whether each tensor of a batch that may be is a view of [rows, batch, columns]."""
    scales_by_rows: bool = False
    """Whether scales lie as with `GAPS`, even if the layout is `MISALIGNED`."""
    usual_gain: bool = False
    """Likewise for the gain of a norm."""
    columns: int = 0
    """If not 0, it is enough to simulate so many columns of tiles, and the last."""
    by_kinds: bool = False
    """Whether a sample needs only one tile of each kind: see `kinds.py`."""
    few_idle: bool = False
    """Whether, of the clusters that find no tile, it is enough to simulate the first and last."""


@dataclass(frozen=True)
class Tiling:
    """How a route's matmul divides a problem."""

    tile: Shape
    cluster: tuple[int, int]
    stages: int
    split_k: int
    reduction: str
    ping_pong: bool
    groups: int
    """Those that share out M rows."""
    batch: int

    @staticmethod
    def of(manifest: Manifest, route: Route, launch: int | None = None) -> "Tiling":
        symbol = route.launches[route.matmul if launch is None else launch].symbol
        schedule = next(each.schedule for each in manifest.kernels if each.symbol == symbol)
        return Tiling(
            tuple(schedule["tile"]),
            tuple(schedule.get("cluster", (1, 1))),
            schedule["stages"],
            schedule.get("split_k", 1),
            schedule.get("reduction", "ordered"),
            schedule.get("ping_pong", False),
            0 if batch_of(manifest.spec) else groups_of(manifest.spec),
            batch_of(manifest.spec),
        )

    @property
    def adds_to_out(self) -> bool:
        return self.reduction == "atomic"

    @property
    def cluster_size(self) -> int:
        return prod(self.cluster) * (self.split_k if self.reduction == "cluster" else 1)

    @property
    def span(self) -> Shape:
        """The tile of a whole cluster."""
        m, n, k = self.tile
        return m * self.cluster[0], n * self.cluster[1], k

    def spans(self, case: Case) -> int:
        return sum(self.spans_by_group(case))

    def spans_by_group(self, case: Case) -> list[int]:
        return [-(-len(rows) // self.span[0]) * self.columns(case) for rows in self.rows(case)]

    def columns(self, case: Case) -> int:
        return -(-case.shape[1] // self.span[1])

    def rows(self, case: Case) -> list[range]:
        """Those of each group."""
        m = case.shape[0]
        if self.batch:
            return batch_spans(case.counts, self.batch, m)
        return group_spans(case.offsets or uneven_offsets(self.groups or 1, m), m)

    def chunks(self, shape: Shape) -> int:
        """Those that have clusters of their own."""
        return 1 if self.reduction == "cluster" else min(self.split_k, -(-shape[2] // self.tile[2]))

    def span_effort(self, shape: Shape) -> int:
        m, n, k = self.tile
        trips = -(-shape[2] // k)
        effort = trips * (m * n * k + _TRIP_EFFORT) + self.chunks(shape) * m * n * _STORE_EFFORT
        return effort * prod(self.cluster) + self.search_effort(shape)

    def effort(self, case: Case) -> int:
        """The grid has spare workgroups for each group, which only search the offsets or counts."""
        spare = min(self.groups, case.shape[0]) * self.columns(case) + self._beyond_counts(case)
        effort = self.spans(case) * self.span_effort(case.shape)
        return effort + spare * self.search_effort(case.shape)

    def is_mostly_idle(self, case: Case) -> bool:
        return case.tiles_each == 1 and self._beyond_counts(case) > _MANY_IDLE

    def _beyond_counts(self, case: Case) -> int:
        """The tiles of a batch that its counts leave out."""
        return self.spans(replace(case, counts=None)) - self.spans(case) if case.counts else 0

    def exceeds(self, case: Case) -> bool:
        return self.effort(case) > case.most_effort

    def search_effort(self, shape: Shape) -> int:
        return (self.groups or self.batch) * _OFFSET_EFFORT * self.chunks(shape) * self.cluster_size


def choose_cases(manifest: Manifest) -> list[Case]:
    tilings = [Tiling.of(manifest, route) for route in manifest.routes]
    # All kernels order their tiles in the same way, so the cheapest stands for the rest.
    smallest = min(tilings, key=lambda tiling: prod(tiling.span[:2]))
    cases: dict[object, Case] = {}
    for route, tiling in enumerate(tilings):
        for case in _cases_for(manifest, route, tiling, tiling is smallest):
            tensors = case.shape, case.layout, case.rounds, case.offsets, case.residual
            options = case.tiles_each, case.misaligned, case.full_range
            of_batch = case.counts, case.transposed
            case = replace(case, few_idle=_is_in_order(manifest) and tiling.is_mostly_idle(case))
            cases.setdefault((route, *options, *tensors, *of_batch), case)
    return _with_usual_gains(manifest, list(cases.values()))


def _with_usual_gains(manifest: Manifest, cases: list[Case]) -> list[Case]:
    """Only the kernel that prepares A reads the gain, and a large layer's routes share that.

    So its unusual form is tried on the fewest rows. The other cases then repeat each other's rows,
    which need not be simulated again.
    """

    def preparer(case: Case) -> str | None:
        route = manifest.routes[case.route or 0]
        is_awkward = case.by_kinds and case.layout is Layout.MISALIGNED
        return route.launches[0].symbol if is_awkward and route.matmul else None

    fewest = {preparer(it): it for it in sorted(cases, key=lambda it: it.shape[0], reverse=True)}
    return [
        replace(it, usual_gain=True) if preparer(it) and it is not fewest[preparer(it)] else it
        for it in cases
    ]


def _cases_for(manifest: Manifest, route: int, tiling: Tiling, with_order: bool) -> Iterator[Case]:
    sizes = {size.name: size for size in manifest.sizes}
    (m, n, k), step, stages = tiling.span, sizes["k"].multiple, tiling.stages
    (a_rows, a_depth), (b_rows, b_depth) = (block_of(manifest.spec[name]) for name in "ab")
    deep = k * tiling.split_k  # One trip for each chunk of a split K.
    # A sliver past a whole tile, and past a whole block of scales.
    ragged = max(m, a_rows) + 3, max(n, b_rows) + 5, max(deep, a_depth, b_depth) + step

    spec, loose = manifest.spec, _loose_tensors(manifest)
    has_residual = spec.get("epilogue", {}).get("residual", False)
    has_alias = has_residual or any(rule.may_be for rule in manifest.tensors)
    # The least N that leaves the rows of `out` whole 16 bytes.
    chunk = int(max(128 // DTYPES[spec["out"]["dtype"]].bits, 8) / program_of(spec).width("out"))

    def case(
        purpose: str,
        wanted: Shape,
        layout: Layout,
        indices: Indices,
        routing: Routing,
        tiles_each: int = 1,
        rounds: bool = False,
    ) -> Case:
        m, n, k = map(fit_size, (sizes[name] for name in "mnk"), wanted, tiling.span)
        counts = make_counts(routing, tiling.batch, m, tiling.span[0]) if tiling.batch else None
        in_place = has_alias and (layout is Layout.MISALIGNED or tiles_each > 1)
        return Case(
            (m, n, k),
            purpose,
            route,
            layout,
            tiles_each * (3 if tiling.ping_pong and tiles_each > 1 else 1),  # Turns come round.
            rounds and not tiling.adds_to_out,  # The order of its roundings is not defined.
            _FULL_BATCH_EFFORT if tiling.batch and not counts else CHOSEN_EFFORT,
            indices,
            global_scale=layout is not Layout.MISALIGNED,
            offsets=make_offsets(routing, tiling.groups, m, tiling.span[0]) or None,
            residual=Residual.IN_PLACE if in_place and not rounds else Residual.APART,
            counts=counts,
        )

    contiguous, gaps, misaligned = Layout.CONTIGUOUS, Layout.GAPS, Layout.MISALIGNED
    backwards, crowded, stray = Indices.REVERSED, Indices.CROWDED, Indices.STRAY
    whole = case(
        "whole tiles, rounded", (m, n, k), contiguous, backwards, Routing.LAST, rounds=True
    )
    is_in_order = _is_in_order(manifest)
    if tiling.groups:
        offsets = case("hostile offsets", (m + 9, chunk, 1), gaps, stray, Routing.HOSTILE)
        yield replace(offsets, by_kinds=is_in_order)
    if tiling.batch:
        hostile = case("hostile counts", (m + 9, chunk, 1), gaps, stray, Routing.HOSTILE)
        if with_order:  # The other kernels meet int32 counts in the cases below.
            yield hostile
        counts = long_counts(tiling.batch, hostile.shape[0])
        yield replace(hostile, purpose="int64 counts", counts=counts, transposed=True)
        views = case("transposed views", (m - 1, n, deep), contiguous, stray, Routing.RAGGED, 3)
        yield replace(views, transposed=True)
    if has_full_range(spec) and not is_prepared(spec["a"]):
        depth = LONG_INTEGER_SUM if sums_integers(spec) else ragged[2]
        every = case("every value", (m, n, depth), gaps, backwards, Routing.LAST)
        yield replace(every, full_range=True)
    is_hopper, is_large = manifest.target == "sm_90a", tiling.exceeds(whole)
    if is_hopper and (count := tiling.groups or tiling.batch):
        for heights in _band_edges(tiling.tile[0], count):
            rows = max(heights) if tiling.batch else sum(heights)
            bands = case("empty bands", (rows, n, deep), gaps, backwards, Routing.LAST)
            yield _with_groups(replace(bands, columns=1), tiling, heights)
    if is_hopper and m > 2 * _BOX_ROWS:
        effort = 0 if is_large else CHOSEN_EFFORT  # The last cluster has both edges.
        if prod(tiling.cluster) > 1:
            short = m - _BOX_ROWS - 3, n - max(chunk, _BOX_ROWS), deep
            shares = case("a short last share", short, gaps, backwards, Routing.LAST)
            yield replace(shares, most_effort=effort, columns=int(not is_large))
        if is_large and not tiling.groups:
            sliver = case("a sliver", (3, chunk, 1), gaps, backwards, Routing.LAST)
            yield replace(sliver, most_effort=effort)
    if is_large:
        # The spec holds the sizes large, so these will be sampled: no tile may be a mere sliver.
        edges, tiles = (2 * m - 3, 2 * n - 5, ragged[2]), (2 * m, 2 * n, deep)
        for each in (
            case("ragged edges", edges, misaligned, stray, Routing.SHORT),
            case("several tiles, rounded", tiles, gaps, crowded, Routing.LAST, 2, rounds=True),
        ):
            yield replace(each, by_kinds=is_in_order)
        return
    around = m - 1, n - 3, (2 * stages + 2) * deep - step
    # The ring carries on into the next tile, but a cluster that shares K has only one.
    trips = 1 if tiling.cluster_size > prod(tiling.cluster) else stages + 1
    several = 2 * m + 1, n + chunk, trips * deep
    if tiling.chunks((m, n, deep)) > _MANY_CHUNKS:
        # Chunks make up the number of tiles, and three of them still take the ring round once.
        several = m + 1, n + chunk, (stages // 3 + 1) * deep

    def narrowed(case: Case, wanted: Shape) -> Case:
        """If the spec holds N wide, `whole` runs every column, and the rest need not."""
        columns = 1 if case.tiles_each > 1 else -(-wanted[1] // n)  # Those stride over others.
        is_wide = tiling.columns(case) > 2 * (-(-wanted[1] // n) + 1)
        is_plain = is_in_order and not (tiling.groups or tiling.batch)
        return replace(case, columns=columns) if is_wide and is_plain else case

    yield whole
    # One plane of a batch is enough, and then no sample leaves out an edge.
    edge_routing = Routing.LAST if tiling.batch else Routing.RAGGED
    yield narrowed(case("ragged edges", ragged, misaligned, stray, edge_routing), ragged)
    yield narrowed(case("K wraps the ring", around, gaps, crowded, Routing.LAST), around)
    # Blackwell's ring of sums has two stages, so only a third tile waits for one to be freed.
    yield narrowed(case("several tiles", several, gaps, stray, Routing.SHORT, 3), several)
    yield narrowed(case("smallest", (1, 1, 1), contiguous, backwards, Routing.RAGGED), (1, 1, 1))
    if tiling.groups or tiling.batch:
        yield case("no group has rows", (3, 1, 1), gaps, backwards, Routing.NONE)
    if has_residual:
        yield replace(whole, purpose="misaligned residual", residual=Residual.MISALIGNED)
    for name in loose:  # One at a time, since each must have a check of its own.
        yield replace(whole, purpose=f"misaligned {name}", rounds=False, misaligned=name)
    if with_order and manifest.routes[route].matmul:
        # In place of the next, whose many rows would each take a workgroup to prepare.
        yield case("long rows", (3, n, _LONG_ROW + step), gaps, backwards, Routing.LAST)
    elif with_order:
        tall = 18 * m + 1, n + chunk, 1
        yield case("order of tiles", tall, contiguous, crowded, Routing.RAGGED, 3)


def _is_in_order(manifest: Manifest) -> bool:
    """AMD's cards deal tiles to their dies, so there a cluster's number does not tell its tile."""
    return manifest.target.startswith("sm_")


def _band_edges(tile_m: int, groups: int) -> list[list[int]]:
    """The heights of the groups in each of some calls, for a kernel that skips empty bands.

    A group that has one row in a band must not skip it. One that just lacks the last band uses
    all the sums of the loop that skips.
    """
    edges = range(_BAND_ROWS, tile_m, _BAND_ROWS)
    heights = [*edges[-1:], *(edge + 1 for edge in edges)]
    return [heights[first : first + groups] for first in range(0, len(heights), groups)]


def _with_groups(case: Case, tiling: Tiling, heights: list[int]) -> Case:
    """The first groups have these heights, as far as M allows, and the rest are empty."""
    heights = heights + [0] * ((tiling.groups or tiling.batch) - len(heights))
    if tiling.batch:
        return replace(case, counts=tuple(heights))
    return replace(case, offsets=tuple(accumulate(heights)))


def in_whole_words(manifest: Manifest, case: Case) -> Case:
    """The nearest case for a kernel that loads four scales of a row at once."""
    (m, n, k), size = case.shape, next(each for each in manifest.sizes if each.name == "k")
    scales = (block_of(manifest.spec[name])[1] for name in "ab")
    depth = lcm(size.multiple, *(WORD_BYTES * each for each in scales if 0 < each <= 32))
    whole = min(-(-k // depth), size.maximum // depth) * depth
    return replace(case, shape=(m, n, whole if whole >= size.minimum else k), scales_by_rows=True)


def _loose_tensors(manifest: Manifest) -> list[str]:
    """Those of a program whose rows a kernel may read or write many elements at a time."""
    named = {*manifest.spec.get("inputs", ()), *manifest.spec.get("outputs", ())}
    return [rule.name for rule in manifest.tensors if rule.name in named and not rule.strided]


def fit_size(size: Size, wanted: int, period: int) -> int:
    """The allowed size nearest to `wanted`, with the same remainder by `period` if there is one."""
    low = -(-max(size.minimum, 1) // size.multiple) * size.multiple
    high = size.maximum // size.multiple * size.multiple
    wanted = -(-wanted // size.multiple) * size.multiple
    if wanted < low:
        wanted = low + (wanted - low) % period
    elif wanted > high:
        wanted = high - (high - wanted) % period
    wanted -= wanted % size.multiple
    return wanted if low <= wanted <= high else high
