"""A graph, spelt out as what one lane computes.

A few neighbouring lanes share a *window*: some columns of one row, enough that every split, join
and block lies inside it. Each lane owns a run of each result's columns there, and works backwards
from those to what it must read:

- A split only changes which column is read, so it costs nothing.
- A join is known at once if the bit of the column that chooses is the same in every lane. If not,
  the lane computes both sides and picks.
- A block is summed in pairs, by the bits of the column, lowest first: in the lane's own registers
  or with a neighbour's. So its bits do not depend on how the lanes share the window.

The result is a list of *terms*, each one number, and each after those that it uses. The planner
prices that list, and `kcc.lower.output.row_program` turns it into code.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import NamedTuple

from kcc.errors import SpecError
from kcc.frontend.program.nodes import Apply, Column, Join, Node, Number, Reduce, Split
from kcc.frontend.program.widths import Width, Widths
from kcc.lower.layouts import CHUNK_BYTES, bit_count
from kcc.lower.problem.epilogue import Given, Load, Staged
from kcc.lower.problem.tensors import Tensor

LANE_COLUMNS = 8
"""So that a lane stores a whole chunk of 16-bit results."""
MAX_TERMS = 2**12
QUAD_LANES, _QUAD_COLUMNS = (2, 4), 8
"""As a `Site.lanes`: where the sums of a warpgroup's instruction lie."""
_EXACT_COLUMNS = 2**24
"""An f32 counts so far."""
_STAGED_RUN = CHUNK_BYTES // 4
_FEWEST_TO_TRADE = 4
_Trades = tuple[tuple[int, int], ...]
"""Pairs of strides: one between two lanes, and a later one that takes its place."""


@dataclass(frozen=True)
class Site:
    """A column of a window, for each lane that shares it."""

    offset: int
    lanes: tuple[int, ...]
    """What each bit of the lane's number adds."""
    by_runs: int = 0
    """Of the value's `Width`, by which the window's start and its length are divided."""
    half: int = 0


@dataclass(frozen=True)
class Read:
    """Some neighbouring elements, in one access. With no tensor, they are the staged values."""

    tensor: Tensor | None
    site: Site | None
    """None if the tensor does not vary along a row."""
    length: int = 1


@dataclass(frozen=True)
class Element:
    read: Read
    index: int


@dataclass(frozen=True)
class Constant:
    spelt: str
    """In hexadecimal, which tells 0 from -0."""


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Pick:
    """The first or the second, by a bit of the lane's number."""

    lane_bit: int
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Neighbours:
    """The same term in the lane whose number differs in one bit."""

    lane_bit: int
    term: int


@dataclass(frozen=True)
class Inside:
    """A term if that column exists, or else 0."""

    site: Site
    term: int


Term = Element | Constant | Given | Site | Call | Pick | Neighbours | Inside
"""A `Site` stands for the number of its column."""


class Wanted(NamedTuple):
    value: Node
    block: int = 1
    """It is wanted once for each run of so many columns."""
    together: int = 1
    """The fewest neighbours that one lane must have, as 4-bit values come in pairs."""


class Run(NamedTuple):
    """Neighbouring values of one result, in one lane."""

    site: Site
    terms: tuple[int, ...]


class Edge(NamedTuple):
    """A term that only says on which side of a column it is, such as `column < 5120`."""

    term: int
    column: float
    holds_before: bool


@dataclass(frozen=True)
class Expansion:
    window: int
    """In the product's columns, for each half of N that a tile takes."""
    lanes: int
    terms: tuple[Term, ...]
    reads: tuple[Read, ...]
    results: tuple[tuple[Run, ...], ...]

    @property
    def loaded_values(self) -> int:
        """From global memory."""
        return sum(each.length for each in self.reads if each.tensor)

    def edges(self) -> Iterator[Edge]:
        for number, term in enumerate(self.terms):
            if isinstance(term, Call) and term.function in ("less", "at_least"):
                match [self.terms[each] for each in term.arguments]:
                    case Site(by_runs=0, half=0), Constant(spelt):
                        if 0 <= (column := float.fromhex(spelt)) <= _EXACT_COLUMNS:
                            yield Edge(number, column, term.function == "less")


def expand(results: Sequence[Wanted], widths: Widths) -> Expansion:
    pairs = list(zip(results, widths.of_results, strict=True))
    fewest = max(width.scaled(result.together) for result, width in pairs)
    usual = max(width.scaled(LANE_COLUMNS) for _, width in pairs)
    lane_columns = max(fewest, min(max(usual, LANE_COLUMNS), 2 * LANE_COLUMNS))
    window = max(widths.span, lane_columns)
    expander = _Expander(window)

    def runs(result: Wanted, width: Width) -> tuple[Run, ...]:
        count = int(lane_columns / 2**width.by_runs)
        lanes = tuple(count << bit for bit in range(bit_count(window // lane_columns)))
        length = count if result.block == 1 else 1
        firsts = (
            Site(offset, lanes, width.by_runs, half)
            for half in range(widths.halves(width))
            for offset in range(0, count, result.block * length)
        )
        return tuple(Run(first, expander.run(result.value, first, length)) for first in firsts)

    return expander.expansion(window // lane_columns, tuple(runs(*pair) for pair in pairs))


def expand_in_quads(results: Sequence[Wanted], widths: Widths) -> Expansion:
    """For four lanes that take two of every 8 columns each. All results are as wide as the sums."""
    window = max(widths.span, _QUAD_COLUMNS)
    expander = _Expander(window)

    def runs(result: Wanted) -> tuple[Run, ...]:
        length = QUAD_LANES[0] if result.block == 1 else 1
        firsts = (Site(it, QUAD_LANES) for it in range(0, window, max(result.block, _QUAD_COLUMNS)))
        return tuple(Run(first, expander.run(result.value, first, length)) for first in firsts)

    return expander.expansion(2 ** len(QUAD_LANES), tuple(map(runs, results)))


class _Expander:
    def __init__(self, window: int) -> None:
        self._window = window
        self.numbers: dict[Term, int] = {}
        self._at, self._block = cache(self._expand), cache(self._expand_block)

    def run(self, value: Node, first: Site, length: int) -> tuple[int, ...]:
        sites = (replace(first, offset=first.offset + each) for each in range(length))
        return tuple(self._at(value, each) for each in sites)

    def expansion(self, lanes: int, results: tuple[tuple[Run, ...], ...]) -> Expansion:
        terms = tuple(self.numbers)
        reads = dict.fromkeys(each.read for each in terms if isinstance(each, Element))
        return Expansion(self._window, lanes, terms, tuple(reads), results)

    def _add(self, term: Term) -> int:
        if len(self.numbers) > MAX_TERMS:
            raise SpecError(
                f"epilogue.program: it would take one lane over {MAX_TERMS:,} steps for a few "
                "results; use fewer joins and blocks, or fewer operations beneath them"
            )
        return self.numbers.setdefault(term, len(self.numbers))

    def _expand(self, node: Node, site: Site) -> int:
        match node:
            case Apply((Column(), Number(value=bound)), "less" | "at_least") if (
                site.offset and self._is_edge(bound, site)
            ):
                return self._at(node, replace(site, offset=0))
            case Apply(arguments, function):
                return self._add(Call(function, tuple(self._at(it, site) for it in arguments)))
            case Split((whole,), run, side):
                return self._at(whole, _before_split(site, run, side))
            case Join(sides, run) if run in site.lanes and run:
                both = tuple(self._at(each, _before_join(site, run)) for each in sides)
                return self._add(Pick(site.lanes.index(run), both))
            case Join(sides, run):
                side = bool(site.offset & run) if run else site.half
                return self._at(sides[side], _before_join(site, run))
            case Reduce(run=run):
                strides = [1 << bit for bit in range(bit_count(run))]
                if node.function == "max":  # Its order does not matter, and shuffles are slow.
                    strides.sort(key=site.lanes.__contains__)
                first = replace(site, offset=site.offset // run * run)
                return self._block(node, first, tuple(strides), _trades(strides, site.lanes))
            case Load(tensor=tensor):
                return self._element(tensor, site)
            case Staged():
                return self._element(None, site)
            case Number(value=value):
                return self._add(Constant(float(value).hex()))
            case Column():
                return self._add(site)
        assert isinstance(node, Given), node
        return self._add(node)

    def _is_edge(self, column: float, site: Site) -> bool:
        """Whether a window starts there, so that all of each window lies on one side."""
        is_exact = 0 <= column <= _EXACT_COLUMNS and not site.half
        return is_exact and column % (self._window / 2**site.by_runs) == 0

    def _expand_block(
        self, node: Reduce, first: Site, strides: tuple[int, ...], trades: _Trades
    ) -> int:
        """Over the columns that the strides reach from `first`, as if no lane added to it."""
        if not strides:
            term = self._at(node.arguments[0], first)
            return self._add(Inside(first, term)) if node.is_ragged else term
        earlier, half = strides[:-1], strides[-1]

        def partial_at(offset: int) -> int:
            return self._block(node, replace(first, offset=first.offset + offset), earlier, trades)

        own, traded = partial_at(0), dict(trades)
        lanes = [traded.get(each, each) for each in first.lanes]
        if half in traded:
            bit, far = first.lanes.index(half), partial_at(traded[half])
            own, sent = (self._add(Pick(bit, each)) for each in ((own, far), (far, own)))
            other = self._add(Neighbours(bit, sent))
        elif half in lanes:
            other = self._add(Neighbours(lanes.index(half), own))
        else:
            other = partial_at(half)
        return self._add(Call(node.function, (own, other)))

    def _element(self, tensor: Tensor | None, site: Site) -> int:
        if tensor and tensor.columns is None:
            return self._add(Element(Read(tensor, None), 0))
        length = gcd(int(self._window / 2**site.by_runs), *site.lanes)
        length = gcd(length, CHUNK_BYTES // tensor.element_bytes if tensor else _STAGED_RUN)
        if tensor and tensor.columns and isinstance(period := tensor.columns.size, int):
            length = gcd(length, period)
        index = site.offset % length
        first = replace(site, offset=site.offset - index)
        return self._add(Element(Read(tensor, first, length), index))


def _trades(strides: Sequence[int], lanes: Sequence[int]) -> _Trades:
    """Two lanes that have many partial sums to exchange can each finish half of them.

    That halves their shuffles. From then on, they lie as far apart as those halves do.
    """
    trades, left = [], list(strides)
    while left:
        stride, *left = left
        within_a_lane = [each for each in left if each not in lanes]
        if stride in lanes and 2 ** len(within_a_lane) >= _FEWEST_TO_TRADE:
            trades.append((stride, within_a_lane[-1]))
            left.remove(within_a_lane[-1])
    return tuple(trades)


def _before_split(site: Site, run: int, side: int) -> Site:
    if not run:
        return replace(site, half=side)

    def spread(column: int) -> int:
        return column // run * 2 * run + column % run

    lanes = tuple(map(spread, site.lanes))
    return Site(spread(site.offset) + side * run, lanes, site.by_runs - 1, site.half)


def _before_join(site: Site, run: int) -> Site:
    if not run:
        return replace(site, half=0)

    def closed(column: int) -> int:
        return column // (2 * run) * run + column % run

    return Site(closed(site.offset), tuple(map(closed, site.lanes)), site.by_runs + 1, site.half)
