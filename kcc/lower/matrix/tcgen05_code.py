"""The code of `Tcgen05`: one thread issues the multiplies, and other warps read the sums back.

Formats: PTX ISA, "Instruction descriptor" and "Block Scaling" of `tcgen05.mma`.
"""

from functools import cache, partial
from itertools import product
from math import prod
from typing import NamedTuple

from kcc.ir import Index, Type, Value
from kcc.ir.types import F32, I1, I16, I32
from kcc.lower.interfaces import SumHooks
from kcc.lower.kernel import Context, Item, Place, Promotion, Ring, WarpTile, Work
from kcc.lower.kernel.trip_scales import Found
from kcc.lower.layouts import largest_power_of_two_in
from kcc.lower.matrix.common import ONES
from kcc.lower.matrix.descriptors import Descriptor, scale_block_descriptor
from kcc.lower.matrix.tcgen05_memory import (
    LANES,
    SCALE_BLOCK_BYTES,
    SCALE_BLOCK_COLUMNS,
    WIDEST_READ_COLUMNS,
    instruction_width,
    tensor_memory,
)
from kcc.lower.matrix.tcgen05_weights import WIDENING_WARPS, WideRing
from kcc.lower.problem import Operand

_DESCRIPTOR_VERSION = 1
_TYPE_CODES = {"f16": 0, "bf16": 1, "fp8_e4m3": 0, "fp8_e5m2": 1, "fp4_e2m1": 5, "int8": 1}
_SUM_CODES = {"f32": 1, "i32": 2}
_PACKED_FP4_CODE = 1
_LANE_SHIFT = 16
"""An address is a lane and a column."""


class _Issuing(NamedTuple):
    tiles: Place
    sums: Place
    wide: Place | None


class _Promoted(NamedTuple):
    totals: dict[tuple[int, int], Value]
    place: Place
    scales: Found


class Multiplier:
    def __init__(self, context: Context, ring: Ring) -> None:
        self._context, self._plan, self._build = context, context.plan, context.build
        self._tiling, self._regions = context.tiling, context.plan.memory.regions
        self._layout = tensor_memory(self._tiling)
        self._tiles, self._sums = ring, Ring(context, self._layout.sum_stages, "sum barriers")
        self._group = context.tiling.pair_size
        self._format = self._plan.problem.instruction.scales
        self._base = self._build.constant(0)
        self._wide = WideRing(context, ring) if self._plan.problem.operands[1].widened else None

    def initialise(self, writers: int) -> None:
        self._tiles.initialise(writers, readers=self._tiling.ring_sharers // self._group)
        self._sums.initialise(writers=1, readers=self._tiling.math_warps * self._group)
        if self._wide:
            self._wide.initialise(writers=WIDENING_WARPS, readers=1)

    def open(self) -> None:
        context, build, slot = self._context, self._build, self._regions["tensor memory address"]
        if self._group > 1:  # The peer must have started before the pair allocates.
            build.emit("cluster.sync")
        with build.when(context.warp.equals(0)):
            build.emit("tmem.allocate", slot, columns=self._layout.columns, group=self._group)
        if self._layout.needs_ones and self._format:
            with build.when(context.thread < SCALE_BLOCK_BYTES // 4):
                address = context.thread * 4 + self._regions["ones"]
                build.emit("shared.store", address, ONES[self._format.dtype])
                build.emit("proxy.fence")
        self._meet(self._tiling.cluster_size > 1)

    def _find_base(self) -> None:
        """Each role that needs the address reads it for itself."""
        slot = self._regions["tensor memory address"]
        self._base = self._build.value("shared.load", slot, result=I32).named("tensor_memory")

    def _buffer_start(self, place: Place, *, filling: bool) -> Value:
        """In columns."""
        laps = self._layout.buffers // self._layout.sum_stages
        return self._sums.slot(place, laps, filling=filling) * self._layout.pitch_columns

    def close(self) -> None:
        """Until a pair has met, the other's instructions may still use this one's memory."""
        self._build.emit("warp.sync")
        self._meet(self._group > 1)
        with self._build.when(self._context.warp.equals(0)):
            self._find_base()
            self._build.emit(
                "tmem.free", self._base, columns=self._layout.columns, group=self._group
            )

    def _meet(self, across_cluster: bool) -> None:
        self._build.emit("tmem.release")
        self._build.emit("cluster.sync.ordered" if across_cluster else "workgroup.sync")
        self._build.emit("tmem.acquire")

    def serve(self, work: Work, warp: Value) -> None:
        if wide := self._wide:
            widen = partial(wide.produce, work, warp - 1)
            self._build.branch(warp.equals(0), partial(self._issue, work), widen)
        else:
            self._issue(work)

    # The thread that issues.

    def _issue(self, work: Work) -> None:
        context, plan, tiling, build = self._context, self._plan, self._tiling, self._build
        ring = self._wide
        streams = plan.streams[0], ring.stream if ring else plan.streams[1]
        of_a, of_b = (Descriptor(context, each, 0, _DESCRIPTOR_VERSION) for each in streams)

        def trip(index: Value, state: _Issuing) -> _Issuing:
            tiles, sums, wide = state
            self._tiles.wait_until_full(tiles)
            if ring and wide:
                ring.wait_until_full(wide)
            build.emit("tmem.acquire")
            self._copy_scales(tiles.stage)
            a, b = of_a.in_stage(tiles.stage), of_b.in_stage((wide or tiles).stage)
            first, second = (b, a) if tiling.swapped else (a, b)
            period = tiling.promotion_depth
            for depth in range(0, plan.schedule.tile[2], tiling.step_depth):
                accumulate = build.constant(int(depth % period > 0 if period else 1), I1)
                if period and depth % period == 0:
                    self._begin_sum(sums)
                elif not period and depth == 0:
                    accumulate = index > 0
                for band in range(tiling.bands):
                    operands = first(band * LANES, depth), second(0, depth)
                    self._mma(sums, band, *operands, depth, accumulate)
                if period and (depth + tiling.step_depth) % period == 0:
                    sums = self._end_sum(sums)
            self._commit(self._tiles.empty(tiles.stage), 2**tiling.cluster_size - 1)
            if ring and wide:
                self._commit(ring.empty(wide.stage), 1)
                wide = ring.advance(wide)
            return _Issuing(self._tiles.advance(tiles), sums, wide)

        def tile(item: Item, state: _Issuing) -> _Issuing:
            # Not sooner: if the workgroup got no tile, no commit would ever cover this copy.
            self._copy_scales(None)
            if not tiling.promotion_depth:
                self._begin_sum(state.sums)
            state = build.loop(0, item.k.trips, 1, trip, state, name="trip", never_empty=True)
            return (
                state if tiling.promotion_depth else state._replace(sums=self._end_sum(state.sums))
            )

        with (
            build.when(context.leads),
            build.when(build.value("elect")),
        ):
            self._find_base()
            wide = ring.first_to_read() if ring else None
            work.for_each_alone(
                tile, _Issuing(self._tiles.first_to_read(), self._sums.first_to_fill(), wide)
            )

    def _begin_sum(self, place: Place) -> None:
        self._sums.wait_until_empty(place)
        self._build.emit("tmem.acquire")

    def _end_sum(self, place: Place) -> Place:
        self._commit(
            self._sums.full(place.stage), 3 << self._context.rank if self._group > 1 else 1
        )
        return self._sums.advance(place)

    def _commit(self, barrier: Index, ranks: Index) -> None:
        """Arrive in each of those workgroups, once all that this thread has issued is done."""
        if isinstance(ranks, int) and ranks == 1:
            self._build.emit("tmem.commit", barrier, group=self._group)
        else:
            self._build.emit(
                "tmem.commit_to", barrier, self._build.lift(ranks).to(I16), group=self._group
            )

    def _copy_scales(self, stage: Value | None) -> None:
        """A stage's; or with None, ones for an operand that has no scales of this kind."""
        streams = {each.operand: each for each in self._plan.streams if each.scales}
        for operand in self._plan.problem.operands:
            stream, blocks = streams.get(operand), self._layout.scale_blocks[operand.axis]
            if (stream is None) != (stage is None):
                continue
            for band, block in product(*map(range, blocks)):
                source: Index = self._regions["ones"]
                if stream and stage is not None:
                    source = stage * stream.stage_bytes + (
                        stream.start_bytes + (band * blocks[1] + block) * SCALE_BLOCK_BYTES
                    )
                destination = self._scale_address(operand, block) + band * SCALE_BLOCK_COLUMNS
                descriptor = scale_block_descriptor(self._context, source, _DESCRIPTOR_VERSION)
                self._build.emit("tmem.copy_scales", destination, descriptor, group=self._group)

    def _scale_address(self, operand: Operand, block: int) -> Value:
        """Scales follow the sums, A's first. A block's bands of 128 rows lie side by side."""
        blocks = self._layout.scale_blocks
        before = prod(blocks[0]) * operand.axis + block * blocks[operand.axis][0]
        return self._base + (self._layout.sum_columns + before * SCALE_BLOCK_COLUMNS)

    def _mma(
        self, sums: Place, band: int, first: Value, second: Value, depth: int, accumulate: Value
    ) -> None:
        plan, width = self._plan, instruction_width(self._tiling)
        sides = plan.problem.operands[:: -1 if self._tiling.swapped else 1]
        fields = width // 8 << 17 | LANES * self._group // 16 << 24
        for side, operand in enumerate(each.multiplied for each in sides):
            code = _PACKED_FP4_CODE if operand.shared_bits == 4 else _TYPE_CODES[operand.dtype.name]
            fields |= code << 7 + 3 * side | operand.transposed << 15 + side
        operands = self._base + self._buffer_start(sums, filling=True) + band * width, first, second
        kind = plan.problem.instruction.mnemonic.removeprefix("tcgen05.mma.")
        if not self._format:
            self._build.emit(
                "tmem.mma",
                *operands,
                fields | _SUM_CODES[plan.problem.instruction.sums] << 4,
                accumulate,
                kind=kind,
                group=self._group,
            )
            return
        block, byte = divmod(depth // self._format.depth, SCALE_BLOCK_COLUMNS)
        fields |= byte << 4 | (self._format.dtype == "e8m0") << 23 | byte << 29
        scales = [self._scale_address(each, block) for each in sides]
        scales[0] += band * SCALE_BLOCK_COLUMNS
        self._build.emit(
            "tmem.mma.scaled",
            *operands,
            fields,
            accumulate,
            *scales,
            kind=kind,
            block=self._format.depth,
            group=self._group,
        )

    # The warps that finish the sums.

    def sum_tile(self, item: Item, place: Place, hooks: SumHooks) -> tuple[WarpTile, Place]:
        hooks.load_ahead()
        self._find_base()
        if self._tiling.promotion_depth:
            summed = self._promoted_sum(item, place)
        else:
            summed = self._reader(place), self._sums.advance(place)
        hooks.after_last_stage()
        return summed

    def _promoted_sum(self, item: Item, place: Place) -> tuple[WarpTile, Place]:
        context, plan, tiling, build = self._context, self._plan, self._tiling, self._build
        corner = context.warp_corner(item)
        promotion = Promotion(context)

        def trip(index: Value, state: _Promoted) -> _Promoted:
            next_scales = promotion.load(corner, item.k.tile(index) + item.k.stride)
            totals, place = dict(state.totals), state.place
            for depth in range(0, plan.schedule.tile[2], tiling.promotion_depth):
                part, add = self._reader(place), promotion.adder(state.scales, depth)
                for position, total in totals.items():
                    totals[position] = build.value(
                        "pin.value", add(total, part(*position), *position)
                    )
                place = self._sums.advance(place)
            return _Promoted(totals, place, next_scales)

        zeros = dict.fromkeys(product(*tiling.footprint.offsets), build.constant(0, F32))
        first = _Promoted(zeros, place, promotion.load(corner, item.k.first_tile))
        last = build.loop(0, item.k.trips, 1, trip, first, name="trip", never_empty=True)
        return lambda row, column: last.totals[row, column], last.place

    def _reader(self, place: Place) -> WarpTile:
        """It reads columns as they are asked for.

        It frees the stage after the last of them or, if buffers overlap, after the shared ones.
        """
        tiling, layout, build = self._tiling, self._layout, self._build
        order = -1 if tiling.swapped else 1
        (lane, column), columns = self._context.warp_origin()[::order], tiling.warp_tile[::order][1]
        width = largest_power_of_two_in(columns, WIDEST_READ_COLUMNS)
        unread = set(product(range(tiling.bands), range(0, columns, width)))
        self._sums.wait_until_full(place)
        build.emit("tmem.acquire")
        origin = self._base + (lane << _LANE_SHIFT)
        start = self._buffer_start(place, filling=False) + column

        def load(at: Index) -> Value:
            return build.value("tmem.load", origin + at, result=Type("i32", width))

        shared = {at: load(at) for at in range(layout.pitch_columns, layout.buffer_columns, width)}
        if shared:
            self._free(place)

        def load_unless_shared(first: int) -> Value:
            """Which of a warp's columns are shared depends on the buffer, and on the warp."""
            found = partial(load, start + first)
            for buffer, corner in product(range(2), range(0, layout.buffer_columns, columns)):
                warp_start = buffer * layout.pitch_columns + corner
                if (held := shared.get(warp_start + first)) is not None:
                    choices = partial(build.lift, held), found
                    found = partial(build.branch, start.equals(warp_start), *choices)
            return found()

        @cache
        def read(band: int, first: int) -> Value:
            if shared:
                return load_unless_shared(first)
            found = load(start + (band * instruction_width(tiling) + first))
            unread.remove((band, first))
            if not unread:
                self._free(place)
            return found

        def at(*position: int) -> Value:
            row, column = position[::order]
            return read(row // LANES, column - column % width)[column % width].view(F32)

        return at

    def _free(self, place: Place) -> None:
        self._build.emit("tmem.release")
        self._build.emit("warp.sync")
        self._sums.arrive(self._sums.empty(place.stage))
