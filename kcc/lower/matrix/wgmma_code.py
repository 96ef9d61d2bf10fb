"""The main loops of Hopper's matrix part: a plain sum, a promoted one, and one that widens B.

A plain sum stays in the instruction's accumulators for all of K, with one trip always in flight.

A promoted sum goes in *rounds*: a team multiplies one band over one block of K, waits for it, and
adds it to the total. While it waits, the matrix unit serves the other teams and this one opens the
next stage, so that only its additions lie between two rounds.

Widened weights go in rounds too, even if nothing is promoted, since only a wait frees their
registers. With a round left in flight, ptxas 13.0 either serialises every `wgmma` (C7513) or may
reuse those registers too soon (triton-lang/triton 9433).

A group's last tile is often half empty. Such a tile gets a second loop, without the empty bands.
"""

from collections.abc import Callable
from functools import partial as bind
from itertools import product
from math import gcd
from typing import NamedTuple

from kcc.ir import Type, Value
from kcc.ir.types import F32, I1, MULTIPLIED, SUMS
from kcc.lower.interfaces import SumHooks
from kcc.lower.kernel import Context, Item, Place, Promotion, Ring, WarpTile, Work
from kcc.lower.kernel.trip_scales import Found
from kcc.lower.layouts import Spread
from kcc.lower.matrix.descriptors import Descriptor
from kcc.lower.matrix.wgmma_weights import Weights
from kcc.lower.plan import Tiling

_WIDENED_ROUND_DEPTH = 128
_MOST_WARPS_FOR_A_WHOLE_ROUND = 12
_DESCRIPTOR_VERSION = 0
_STEPS_IN_A_BATCH = 4
"""The matrix unit starts on these while the next are widened."""
_LONGEST_KEPT_ROW_BYTES = 8192
"""One wave of large tiles reads about 4,000 rows of A and B, and an H100's L2 holds 50 MB."""
_TRIPS_BETWEEN_LOADS = 4
"""Enough for one team to catch up before the next pauses."""

_Tiles = tuple[Callable[[int, int], Value], Callable[[int, int], Value]]
"""For the first and the second operand, from a row and a depth to what the instruction takes."""
_Sums = dict[tuple[int, int], Value]
"""By their offsets in the warp's footprint."""


def round_depth(tiling: Tiling) -> int:
    """0 for a sum that has no rounds."""
    if tiling.promotion_depth or not tiling.problem.operands[1].widened:
        return tiling.promotion_depth
    has_few_registers = tiling.math_warps > _MOST_WARPS_FOR_A_WHOLE_ROUND
    return gcd(tiling.schedule.tile[2], _WIDENED_ROUND_DEPTH >> has_few_registers)


def skips_empty_bands(tiling: Tiling) -> bool:
    problem, is_tall = tiling.problem, tiling.schedule.tile[0] > tiling.atom[0] * tiling.team[0]
    # A workgroup that skips gets ahead of those that share its loads. An open K is taken to fit.
    fits_l2 = (
        problem.operands[1].bytes_of(problem.extents["k"].fixed or 0) <= _LONGEST_KEPT_ROW_BYTES
    )
    return bool(problem.grouping.count) and is_tall and fits_l2 and not tiling.swapped


def _loads_between_trips(tiling: Tiling) -> bool:
    """Many loads hold a team up. If each has its own trip for them, the others keep multiplying."""
    is_plain = not (round_depth(tiling) or skips_empty_bands(tiling))
    return is_plain and tiling.turns == 1 and tiling.epilogue.loads_rows_ahead


class _Plain(NamedTuple):
    sums: list[Value]
    place: Place
    busy_stage: Value
    busy: Value
    """The token of the instructions that still read `busy_stage`."""


class _Promoted(NamedTuple):
    totals: _Sums
    place: Place
    scales: Found | None
    """Those at `place`, if the trip before has already waited for it."""


class Multiplier:
    def __init__(self, context: Context, ring: Ring) -> None:
        self._context, self._plan, self._build = context, context.plan, context.build
        self._ring, self._tiling = ring, context.tiling
        plan, tiling, instruction = self._plan, self._tiling, self._plan.problem.instruction
        self._first, self._second = (1, 0) if tiling.swapped else (0, 1)
        """The axis of `out` along which each operand's rows run."""
        self._band_rows = instruction.rows * instruction.warps
        self._type = Type(
            SUMS, instruction.rows * tiling.warp_tile[self._second] // plan.target.warp_lanes
        )
        self._sources = self._source(self._first), self._source(self._second)

    def initialise(self, writers: int) -> None:
        self._ring.initialise(writers, readers=self._tiling.tile_warps * self._tiling.ring_sharers)

    def open(self) -> None:
        self._build.emit("cluster.sync" if self._tiling.cluster_size > 1 else "workgroup.sync")

    def serve(self, work: Work, warp: Value) -> None:
        """The warps that hold sums issue their own instructions."""

    def close(self) -> None:
        pass

    def sum_tile(self, item: Item, place: Place, hooks: SumHooks) -> tuple[WarpTile, Place]:
        tiling = self._tiling
        if not _loads_between_trips(tiling):
            hooks.load_ahead()

        def of_bands(count: int) -> tuple[_Sums, Place]:
            if count and not round_depth(tiling):
                return self._plain_sum(item, place, range(count), hooks)
            in_rounds = self._promoted_sum if tiling.promotion_depth else self._widened_sum
            summed = in_rounds(item, place, range(count)) if count else self._pass(item, place)
            hooks.after_last_stage()
            return summed

        if skips_empty_bands(tiling):
            team_row = self._context.warp_origin()[0] // self._band_rows * self._band_rows
            half = tiling.bands // 2
            is_tall = item.row + team_row + half * self._band_rows < item.row_end
            sums, place = self._build.branch(
                is_tall, bind(of_bands, tiling.bands), bind(of_bands, half)
            )
        else:
            sums, place = of_bands(tiling.bands)
        return lambda row, column: sums[row, column], place

    def _pass(self, item: Item, place: Place) -> tuple[_Sums, Place]:
        """A team that has no rows only frees each stage."""

        def trip(_: Value, place: Place) -> Place:
            self._ring.wait_until_full(place)
            self._build.emit("warp.sync")  # Else a slow lane could miss the phase.
            self._ring.release(place.stage)
            return self._ring.advance(place)

        return self._sums_of([]), self._build.loop(
            0, item.k.trips, 1, trip, place, never_empty=True
        )

    def _plain_sum(
        self, item: Item, place: Place, bands: range, hooks: SumHooks
    ) -> tuple[_Sums, Place]:
        build, ring = self._build, self._ring

        def trip(index: Value, state: _Plain) -> _Plain:
            self._acquire(state.place)
            tiles, sums = self._tiles(state.place), list(state.sums)
            build.emit("wgmma.fence")
            for depth in range(0, self._plan.schedule.tile[2], self._tiling.step_depth):
                accumulate = index > 0 if depth == 0 else build.constant(1, I1)
                for band in bands:
                    sums[band] = self._issue(
                        sums[band], self._operands(tiles, band, depth), accumulate
                    )
            issued = build.value("wgmma.commit")
            build.emit("wait", state.busy)
            with build.when(index > 0):
                ring.release(state.busy_stage)
            return _Plain(sums, ring.advance(state.place), state.place.stage, issued)

        unset = [build.value("undefined", result=self._type) for _ in bands]
        first = _Plain(unset, place, place.stage, build.constant(0, MULTIPLIED))
        if _loads_between_trips(self._tiling):
            team = self._context.warp // self._plan.problem.instruction.warps
            pause = build.value("min", item.k.trips, (team + 1) * _TRIPS_BETWEEN_LOADS)
            paused = build.loop(0, pause, 1, trip, first, name="trip", never_empty=True)
            hooks.load_ahead()
            last = build.loop(pause, item.k.trips, 1, trip, paused, name="trip")
        else:
            last = build.loop(0, item.k.trips, 1, trip, first, name="trip", never_empty=True)
        hooks.after_last_stage()
        build.emit("wait", last.busy)
        sums = [build.value("wgmma.result", each) for each in last.sums]
        if self._tiling.is_persistent or self._tiling.ring_sharers > 1:  # Else none waits for it.
            ring.release(last.busy_stage)

        return self._sums_of(sums), last.place

    def _widened_sum(self, item: Item, place: Place, bands: range) -> tuple[_Sums, Place]:
        build = self._build
        depths = range(0, self._plan.schedule.tile[2], round_depth(self._tiling))

        def trip(index: Value, state: tuple[list[Value], Place]) -> tuple[list[Value], Place]:
            sums, place = list(state[0]), state[1]
            self._acquire(place)
            tiles = self._tiles(place)
            for start, band in product(depths, bands):
                continues = build.constant(1, I1) if start else index > 0
                sums[band], issued = self._start_round(sums[band], tiles, band, start, continues)
                build.emit("wait", issued)
            self._release(place.stage)
            return sums, self._ring.advance(place)

        unset = [build.value("undefined", result=self._type) for _ in bands]
        sums, place = build.loop(
            0, item.k.trips, 1, trip, (unset, place), name="trip", never_empty=True
        )
        return self._sums_of([build.value("wgmma.result", each) for each in sums]), place

    def _sums_of(self, bands: list[Value]) -> _Sums:
        """Those of any further bands are undefined."""
        unset = self._build.value("undefined", result=F32)

        def at(*position: int) -> Value:
            band = position[self._first] // self._band_rows
            return self._element(bands[band], *position) if band < len(bands) else unset

        return {each: at(*each) for each in product(*self._tiling.footprint.offsets)}

    def _release(self, stage: Value) -> None:
        """If lanes have read it themselves, one lane's arrival must speak for them all."""
        if any(each.granule or each.operand.widened for each in self._plan.streams):
            self._build.emit("warp.sync")
        self._ring.release(stage)

    def _promoted_sum(self, item: Item, place: Place, bands: range) -> tuple[_Sums, Place]:
        context, plan, build, ring = self._context, self._plan, self._build, self._ring
        tiling = self._tiling
        promotion = Promotion(context)
        rounds = list(product(range(0, plan.schedule.tile[2], tiling.promotion_depth), bands))
        widened = plan.problem.operands[1].widened

        def open_stage(place: Place) -> Found:
            self._acquire(place)
            return promotion.read(ring, place)

        def trip(index: Value, state: _Promoted) -> _Promoted:
            scales, following = state.scales, ring.advance(state.place)
            if scales is None:
                scales = open_stage(state.place)
            tiles, totals, ahead = self._tiles(state.place), dict(state.totals), None
            # Each round overwrites the last, whose additions are pinned before it. Left free, they
            # drift to the end of the trip, with every round's registers still in use.
            partial = build.value("undefined", result=self._type)
            for start, band in rounds:
                afresh = build.constant(0, I1)
                partial, issued = self._start_round(partial, tiles, band, start, afresh)
                is_last = (start, band) == rounds[-1]
                if is_last and not widened:  # The last trip opens its own stage again.
                    choose = bind(build.select, index + 1 < item.k.trips)
                    ahead = open_stage(Place(*map(choose, following, state.place)))
                build.emit("wait", issued)
                partial = build.value("wgmma.result", partial)
                if is_last:
                    self._release(state.place.stage)
                add = promotion.adder(scales, start)
                for position in totals:
                    if position[self._first] // self._band_rows == band:
                        total = add(totals[position], self._element(partial, *position), *position)
                        totals[position] = build.value("pin.value", total)
            return _Promoted(totals, following, ahead)

        zeros = dict.fromkeys(product(*tiling.footprint.offsets), build.constant(0, F32))
        first = _Promoted(zeros, place, None if widened else open_stage(place))
        last = build.loop(0, item.k.trips, 1, trip, first, name="trip", never_empty=True)
        return last.totals, last.place

    def _start_round(
        self, sum: Value, tiles: _Tiles, band: int, start: int, continues: Value
    ) -> tuple[Value, Value]:
        """The new sum, and the token that says when it is ready."""
        build, tiling = self._build, self._tiling
        depths = range(start, start + round_depth(tiling), tiling.step_depth)
        for first in range(0, len(depths), _STEPS_IN_A_BATCH):
            batch = depths[first : first + _STEPS_IN_A_BATCH]
            operands = [self._operands(tiles, band, depth) for depth in batch]
            build.emit("wgmma.fence")
            for number, each in enumerate(operands, first):
                sum = self._issue(sum, each, build.constant(1, I1) if number else continues)
        return sum, build.value("wgmma.commit")

    def _acquire(self, place: Place) -> None:
        self._ring.wait_until_full(place)
        if any(stream.needs_fence for stream in self._plan.streams):
            self._build.emit("proxy.fence")

    def _tiles(self, place: Place) -> _Tiles:
        first, second = (source(place) for source in self._sources)
        return first, second

    def _source(self, axis: int) -> Callable[[Place], Callable[[int, int], Value]]:
        context, stream = self._context, self._plan.streams[axis]
        row = context.warp_origin()[axis]
        if stream.operand.widened:
            return lambda place: Weights(context, self._ring, place, row).fragment
        if axis == self._first:  # A team shares it.
            row = row // self._band_rows * self._band_rows
        descriptor = Descriptor(context, stream, row, _DESCRIPTOR_VERSION)
        return lambda place: descriptor.in_stage(place.stage)

    def _operands(self, tiles: _Tiles, band: int, depth: int) -> tuple[Value, Value]:
        return tiles[0](band * self._band_rows, depth), tiles[1](0, depth)

    def _issue(self, sum: Value, operands: tuple[Value, Value], accumulate: Value) -> Value:
        first, second = (self._plan.problem.operands[each] for each in (self._first, self._second))
        return self._build.value(
            "wgmma",
            sum,
            *operands,
            accumulate,
            depth=self._tiling.step_depth,
            first_dtype=first.multiplied.dtype.name,
            second_dtype=second.dtype.name,
            first_transposed=int(first.transposed),
            second_transposed=int(second.transposed),
        )

    def _element(self, band: Value, *position: int) -> Value:
        instruction = self._plan.problem.instruction
        positions = Spread(instruction.result.element).positions
        block, across = divmod(position[self._second], instruction.columns)
        down = position[self._first] % self._band_rows
        return band[block * len(positions) + positions.index((down, across))]
