"""Service warps that carry scales through their registers into the ring, where TMA cannot.

One trip's scales are a column of their tensor. Loading a column takes a cycle of shared memory's
bandwidth for each lane, which the matrix unit cannot spare. So where scales are few, those of a
*span* of several trips are loaded at once, with neighbouring lanes along K.

Such scales land before their stages are free. So they get slots for two laps of the ring: once a
stage is empty, so are the slots of a whole lap beyond it.

Where it can, the quicker code of `scale_rows` takes the place of that here.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import gcd
from typing import NamedTuple

from kcc.ir import Index, Value
from kcc.lower.copies.scale_rows import RowCarrier, kept_registers, row_warps
from kcc.lower.interfaces import RingCopy
from kcc.lower.kernel import Context, Item, Place, Ring, Work
from kcc.lower.kernel.scales import Loaded, as_f32, as_stored, load_scale
from kcc.lower.layouts import CHUNK_BYTES, LINE_BYTES, WORD_SCALES, SharedTile, round_up
from kcc.lower.plan import Budget, Constants, Cycles, Feed, Memory, Plan, Stream, Tiling
from kcc.lower.plan.streams import scale_tile
from kcc.targets.facts import SCHEDULERS_PER_UNIT

_SCALES_IN_A_WARP = 8 * 32
"""What a warp can load at once with the few registers that a service warp keeps."""
_LONGEST_SPAN_TRIPS = 8
"""So many f32 scales fill a sector."""
_FEW_SCALES = 576
_OTHER_REGISTERS = 36
"""For a carrier by rows to find its tiles and its place in the ring."""
_LOAD_CYCLES = 400
"""An estimate. None of an H100's fastest kernels is limited by it."""


class ScaleWarps(RingCopy):
    name = "scale_warps"

    def streams(self, tiling: Tiling, feeds: Sequence[Feed]) -> list[Stream]:
        streams = [self._stream(tiling, feed) for feed in feeds]
        if not any(each.granule for each in streams):
            return streams
        at_once = _free_warps(tiling) * _SCALES_IN_A_WARP // _span_scales(streams)
        most = min(at_once, tiling.schedule.stages + 1, _LONGEST_SPAN_TRIPS)
        return [_spanning(each, 1 << max(0, most.bit_length() - 1)) for each in streams]

    def _stream(self, tiling: Tiling, feed: Feed) -> Stream:
        (operand, scaling), tile = feed, tiling.schedule.tile
        assert scaling
        columns = tile[2] // gcd(scaling.depth, tile[2])
        word_scales = gcd(columns, WORD_SCALES) * tiling.in_words(scaling)
        if scaling.applied == "by the instruction":
            stream = scale_tile(tiling, operand, scaling).stream(self.name, "register")
            return stream._replace(word_scales=word_scales)
        axis, sharing = tiling.problem.sharing(tiling.problem.tensors[feed.tensor])
        granule = gcd(sharing, tile[axis], tiling.gate_columns * axis)
        scales = SharedTile(tile[axis] // granule, 4 * columns, 4 * columns)
        stage_bytes = round_up(scales.size_bytes, CHUNK_BYTES)
        stream = Stream(feed.tensor, operand, self.name, "register", scales, stage_bytes)
        return stream._replace(granule=granule, word_scales=word_scales)

    def service_registers(self, tiling: Tiling, memory: Memory) -> int:
        if warps := _row_warps(tiling, memory):
            kept = kept_registers(memory.moved_by(self.name), warps)
            return round_up(kept + _OTHER_REGISTERS, tiling.target.registers.granule)
        scales = _span_scales(memory.moved_by(self.name))
        return 56 if scales > _FEW_SCALES else 40 if scales else 0

    def count_service_warps(self, tiling: Tiling, memory: Memory, budget: Budget) -> int:
        if warps := _row_warps(tiling, memory):
            return warps
        needed = -(-_span_scales(memory.moved_by(self.name)) // _SCALES_IN_A_WARP)
        are_free = needed and budget.rebalances  # The whole warpgroup is launched anyway.
        return _free_warps(tiling) if are_free else min(_free_warps(tiling), needed)

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        streams = plan.memory.moved_by(self.name)
        if not streams:
            return Cycles()
        if _row_warps(plan.tiling, plan.memory):
            return Cycles(trip_wait=(_LOAD_CYCLES,))
        batches = -(-_span_scales(streams) // _batch_scales(plan))
        return Cycles(trip_wait=(batches * _LOAD_CYCLES // streams[0].span_trips,))

    def arrivals(self, plan: Plan) -> int:
        return len(plan.warps.roles.get(self.name, ())) * plan.tiling.pair_size

    def produce(self, context: Context, ring: Ring, work: Work, warp: Value) -> None:
        memory = context.plan.memory
        carrier: RowCarrier | _Carrier
        if warps := _row_warps(context.tiling, memory):
            carrier = RowCarrier(context, ring, memory.moved_by(self.name), warp, warps)
        else:
            carrier = _Carrier(context, ring, warp)
        work.for_each(carrier.load_tile, ring.first_to_fill())


def _row_warps(tiling: Tiling, memory: Memory) -> int:
    return row_warps(memory.moved_by(ScaleWarps.name), _free_warps(tiling))


def _free_warps(tiling: Tiling) -> int:
    """What the other service warps leave of their last warpgroup."""
    return SCHEDULERS_PER_UNIT * tiling.service_groups - tiling.service_warps


def _span_scales(streams: Sequence[Stream]) -> int:
    return sum(each.scale_loads * each.span_trips for each in streams)


def _spanning(stream: Stream, trips: int) -> Stream:
    if trips == 1:
        return stream
    # Slots are skewed, so that one write to all the slots of a span touches each bank once.
    skew_bytes = LINE_BYTES // trips
    stage_bytes = round_up(stream.stage_bytes - skew_bytes, LINE_BYTES) + skew_bytes
    return stream._replace(stage_bytes=stage_bytes, laps=2, span_trips=trips)


def _threads(plan: Plan) -> int:
    return len(plan.warps.roles[ScaleWarps.name]) * plan.target.warp_lanes


def _batch_scales(plan: Plan) -> int:
    """How many loads these warps have registers to keep in flight."""
    are_short = plan.registers.rebalances or plan.registers.at_launch < 160
    return _threads(plan) * (8 if are_short else 32)


class _Span(NamedTuple):
    item: Item
    first_trip: Value
    first_slot: Value


class _Carrier:
    def __init__(self, context: Context, ring: Ring, warp: Value) -> None:
        self._context, self._build, self._ring = context, context.build, ring
        self._plan = plan = context.plan
        self._streams = plan.memory.moved_by(ScaleWarps.name)
        self._thread, self._threads = warp * plan.target.warp_lanes + context.lane, _threads(plan)
        self._trips, self._laps = self._streams[0].span_trips, self._streams[0].laps

    def load_tile(self, item: Item, place: Place) -> Place:
        build, ring, instruction = self._build, self._ring, self._plan.problem.instruction

        def trip(index: Value, place: Place) -> Place:
            wait = partial(ring.wait_until_empty, place)

            def start_span() -> None:
                self._carry(_Span(item, index, ring.slot(place, self._laps, filling=True)), wait)
                if instruction.scales and instruction.operands == "shared":
                    build.emit("proxy.fence")  # The matrix unit reads them itself.
                build.emit("warp.sync")

            if self._trips > 1:
                build.branch((index % self._trips).equals(0), start_span, wait)
            else:
                start_span()
            ring.arrive(ring.full(place.stage))
            return ring.advance(place)

        return build.loop(0, item.k.trips, 1, trip, place, name="trip", never_empty=True)

    def _carry(self, span: _Span, wait_for_stage: Callable[[], None]) -> None:
        """In batches, each of which starts all its loads before its first write."""
        batch = _batch_scales(self._plan)

        def carry(pieces: Iterable[tuple[Stream, Index]], pause: Callable[[], object]) -> None:
            writes = [self._fetch(span, *piece) for piece in pieces]
            pause()  # Without one, ptxas moves each load down to its write.
            for write in writes:
                write()

        def firsts(stream: Stream) -> range:
            return range(0, min(batch, self._count(stream)), self._threads)

        def carry_batch(stream: Stream, start: Value, _: None) -> None:
            pieces = ((stream, start + each) for each in firsts(stream))
            carry(pieces, partial(self._build.emit, "warp.sync"))

        if sum(map(self._count, self._streams)) <= batch:  # Loads need no stage.
            carry(((it, first) for it in self._streams for first in firsts(it)), wait_for_stage)
            return
        wait_for_stage()
        for stream in self._streams:
            each_batch = partial(carry_batch, stream)
            self._build.loop(0, self._count(stream), batch, each_batch, None, never_empty=True)

    def _count(self, stream: Stream) -> int:
        return stream.scale_loads * self._trips

    def _fetch(self, span: _Span, stream: Stream, first: Index) -> Callable[[], None]:
        """Start each lane's load, and return what writes it to its slot."""
        context, operand, depth = self._context, stream.operand, self._plan.schedule.tile[2]
        entry, columns = self._thread + first, stream.scale_loads // stream.tile.rows
        row = entry // (columns * self._trips)
        # Where every load finds a lane in the same column, they can share its arithmetic.
        along = entry if self._threads % (columns * self._trips) else self._thread
        ahead, column = along // columns % self._trips, along % columns
        trip = span.first_trip + ahead
        position = span.item.along(operand.axis) + context.source_offset(
            operand.axis, row * (stream.granule or 1)
        )
        tensor, k = self._plan.problem.tensors[stream.tensor], span.item.k
        along_k = k.tile(trip) * depth + column * (depth // columns)
        loaded = load_scale(context, tensor, span.item.group, position, along_k)

        def write() -> None:
            slot = (span.first_slot + ahead) % (self._laps * self._plan.schedule.stages)
            with self._build.when((row < stream.tile.rows) & (trip < k.trips)):
                self._write(stream, slot, row, column, loaded)

        return write

    def _write(self, stream: Stream, slot: Value, row: Value, load: Value, scale: Loaded) -> None:
        """`load` counts those of its row."""
        start, tile = slot * stream.stage_bytes + stream.start_bytes, stream.tile
        count = stream.word_scales or 1
        if stream.scales:  # Its words are those of shared memory, so none is taken apart.
            offset = stream.scales.offset(row, load * count, tile.row_bytes * stream.scales.rows)
            whole = as_stored(scale._replace(shift_bits=None))
            self._build.emit("shared.store", start + offset, whole)
            return
        address = start + tile.offset(row, load * (4 * count))
        tensor, shift_bits = self._plan.problem.tensors[stream.tensor], scale.shift_bits
        for each in range(count):
            own = scale if shift_bits is None else scale._replace(shift_bits=shift_bits + 8 * each)
            self._build.emit("shared.store", address + 4 * each, as_f32(self._context, tensor, own))
