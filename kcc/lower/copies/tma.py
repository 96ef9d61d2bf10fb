"""Copies by the tensor memory accelerator: one instruction moves a swizzled box of a tensor.

One thread sends them all, unless A is gathered. Where the workgroups of a cluster need the same
rows, each loads a share and multicasts it to the others.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import gcd

from kcc.ir import Index, Value
from kcc.ir.nodes import Box
from kcc.ir.tensor_copies import ROWS_PER_MESSAGE
from kcc.lower.copies.cluster_tile import ClusterTile
from kcc.lower.copies.edges import Share, has_short_box, makes_zeros, share_of, short_rows
from kcc.lower.copies.swizzled import MAX_BOX_SIDE, swizzled_tile, swizzled_tile_rules
from kcc.lower.interfaces import RingCopy
from kcc.lower.kernel import Context, Item, Place, Ring, RowMap, Work
from kcc.lower.layouts import (
    LINE_BYTES,
    SWIZZLE_ROWS,
    TRANSPOSED_BYTES,
    ClusterLayout,
    SharedTile,
    TransposedPanel,
    round_up,
)
from kcc.lower.plan import (
    Constants,
    Cycles,
    Feed,
    LaunchCycles,
    Memory,
    Options,
    Parameter,
    Pins,
    Plan,
    Rules,
    Schedule,
    Stream,
    Tiling,
    Workload,
)
from kcc.lower.plan.parameters import array_of, tensor_map
from kcc.lower.plan.streams import operand_stream, scale_tile
from kcc.lower.problem import Operand, Problem, Scaling, Shape
from kcc.lower.symbolic import K, Number, Symbolic, at_most, ceil_div, equal, minimum
from kcc.targets.facts import SCHEDULERS_PER_UNIT

_PACKED_ELEMENT_BYTES = 8
"""Packed scales are moved as TMA's widest elements, so that a box can hold more of them."""
_WIDEST_BOX_BYTES = MAX_BOX_SIDE * _PACKED_ELEMENT_BYTES
_MOST_SUMS_BESIDE_A_SPREAD = 128 * 192
_FEW_ROWS = 16
_MESSAGE_CYCLES = 64
"""For one warp to send four gathered rows. An estimate from the loop that ptxas makes of it."""


class Tma(RingCopy):
    name = "tma"
    service_warps = 1

    def options(self, problem: Problem, pins: Pins, fine: bool) -> Options:
        clusters = [(1, 1), (2, 1), (1, 2)] if problem.target.max_cluster > 1 else [(1, 1)]
        if problem.operands[0].gathered and problem.target.row_copies:
            clusters.append((2, 2))  # The least in which pairs can share the gathering.
        return {"cluster": clusters, "load": ("dma",), "swizzle": (True,)}

    def pointless_keys(self, plan: Plan, shape: Shape, tiles: int) -> Iterator[str]:
        sides = zip(shape, plan.schedule.tile, plan.schedule.cluster, strict=False)
        if any(size <= side * (count - 1) for size, side, count in sides):
            yield "cluster"  # Some of its workgroups would have no tile.

    def variations(self, plan: Plan) -> Options:
        return (
            {} if plan.schedule.early_trips is None else {"early_trips": (0, plan.schedule.stages)}
        )

    def keys_for_sharing(self, plan: Plan, stages: int) -> Pins:
        return {"early_trips": stages} if _gains_by_fetching_early(plan) else {}

    def key_rules(self, problem: Problem, schedule: Schedule) -> Rules:
        yield (
            not (schedule.early_trips and problem.grouping.count),
            "early_trips",
            f"the {problem.grouping.indices}, which say which B is needed, cannot be read early",
        )

    def tile_rules(self, tiling: Tiling) -> Rules:
        schedule, name = tiling.schedule, tiling.target.name
        yield schedule.load == "dma", "load", f"{name} loads tiles with TMA"
        yield schedule.swizzle, "swizzle", f"tiles on {name} are always swizzled"

    def streams(self, tiling: Tiling, feeds: Sequence[Feed]) -> Iterator[Stream]:
        for operand, scaling in feeds:
            if not scaling:
                stream = operand_stream(operand, self.name, "dma", swizzled_tile(tiling, operand))
                if operand.transposed and tiling.target.transposing_read:
                    rows = stream.tile.panel_width_bytes // TRANSPOSED_BYTES
                    panel = TransposedPanel(rows, stream.tile.rows, True, SWIZZLE_ROWS)
                    stream = stream._replace(transposed_panel=panel)
                yield stream._replace(cluster=_cluster_layout(tiling, operand))
            elif scaling.applied == "by the instruction":
                tile = scale_tile(tiling, operand, scaling)
                if tile.suits_dma and tile.band_bytes <= _WIDEST_BOX_BYTES:
                    yield tile.stream(self.name, "dma")
            elif scaling.packed:
                yield self._packed_stream(tiling, operand, scaling)

    def _packed_stream(self, tiling: Tiling, operand: Operand, scaling: Scaling) -> Stream:
        tile, blocks = tiling.schedule.tile, tiling.problem.scale_blocks
        band_bytes = blocks.rows * (tile[2] // scaling.depth) * scaling.dtype.bits // 8
        bands = SharedTile(tile[operand.axis] // blocks.rows, band_bytes, band_bytes)
        stage_bytes = round_up(bands.size_bytes, LINE_BYTES)
        stream = Stream(scaling.tensor, operand, self.name, "dma", bands, stage_bytes)
        return stream._replace(scales=blocks, granule=1)

    def stream_rules(self, tiling: Tiling, streams: Sequence[Stream]) -> Rules:
        yield (
            all(each.tile.row_bytes <= _WIDEST_BOX_BYTES for each in streams if each.scales),
            "tile",
            f"at this k, the packed scales of {tiling.problem.scale_blocks.rows} rows of B exceed "
            f"a box's {_WIDEST_BOX_BYTES} bytes",
        )
        for stream in streams:
            if stream.is_operand:
                yield from swizzled_tile_rules(stream)

    def service_registers(self, tiling: Tiling, memory: Memory) -> int:
        return 40 if _gathers(memory.moved_by(self.name)) else 24

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        stream = plan.streams[0]
        if stream.copy != self.name or not stream.operand.gathered:
            return Cycles()
        messages = -(-_messages(stream) // self.service_warps) * stream.tile.panels
        return Cycles(trip_work=(messages * _MESSAGE_CYCLES,))

    def fetches_early(self, plan: Plan) -> bool:
        return bool(plan.schedule.early_trips)

    def launch_cycles(self, plan: Plan, constants: Constants, workload: Workload) -> LaunchCycles:
        limits, (a, b, *_), tiling = [], plan.streams, plan.tiling
        if a.copy == self.name and makes_zeros(tiling, a):
            # Each matrix of a batch has a last row of tiles.
            waves = ceil_div(workload.tile_columns * plan.problem.grouping.planes, workload.units)
            limits.append(waves * workload.trips * _edge_cycles(tiling, constants, 0, workload.m))
        if plan.target.card.fills_slowly and makes_zeros(tiling, b):
            limits.append(workload.trips * _edge_cycles(tiling, constants, 1, workload.n))
        saved: Number = 0
        if trips := plan.schedule.early_trips:
            # With more tiles, the late ones crowd the first free units.
            saved = at_most(workload.tiles, workload.units) * constants.early_gain_cycles
            if not (_gains_by_fetching_early(plan) or plan.problem.preparation):
                saved -= trips * constants.early_loss_cycles
        return LaunchCycles(tuple(limits), saved)

    def fallback(self, plan: Plan, alone: bool) -> Pins:
        """Part of a card may have no room for a cluster."""
        return {"cluster": (1, 1)} if plan.tiling.ring_sharers > 1 else {}

    def parameters(self, plan: Plan, stream: Stream) -> Iterator[Parameter]:
        tensor, operand, tile = plan.problem.tensors[stream.tensor], stream.operand, stream.tile
        array, bits = array_of(tensor), _element_bits(stream)
        if stream.scales:
            per_element = _PACKED_ELEMENT_BYTES // tensor.element_bytes
            array = array._replace(columns=array.columns // per_element)
        elif operand.is_padded:
            array, bits = array._replace(columns=K), operand.dtype.bits
        rows = 1 if operand.gathered else _box_rows(plan.tiling, stream)
        box = Box(rows, tile.panel_width_bytes, tile.swizzle_bytes, bits)
        # On an H100 it gains 2%, but loses 7% on rows that straddle lines and 3% on 4-bit weights.
        fetches_ahead = 0 if operand.widened else equal(array.pitch_bytes % LINE_BYTES, 0)
        of_rows = partial(
            tensor_map,
            array=array,
            box=box,
            groups=plan.problem.grouping.count,
            fetches_ahead=fetches_ahead,
        )
        yield of_rows(tensor.name)
        if has_short_box(plan.tiling, stream):
            size = plan.problem.extents[operand.size].fixed or Symbolic(operand.size)
            yield of_rows(f"{tensor.name}_short", rows=short_rows(size, rows))

    def arrivals(self, plan: Plan) -> int:
        return 1

    def initialise(self, context: Context) -> None:
        for stream in context.plan.memory.moved_by(self.name):
            for name in f"{stream.tensor}_map", f"{stream.tensor}_short_map":
                if name in context.parameters:
                    context.build.emit("tensor.prefetch_map", context.parameters[name])

    def start_early(self, context: Context, work: Work) -> bool:
        """Bring B's first tiles to L2, so that memory does not idle between two kernels.

        That is safe even if the previous kernel is still writing them, since it writes to L2 too.
        """
        plan, build = context.plan, context.build
        if not plan.schedule.early_trips:
            return False
        is_own_warp = context.warp.equals(plan.warps.roles[self.name].start)
        with build.when(is_own_warp), build.when(build.value("elect")):
            item = work.first_item()
            weights = (each for each in plan.memory.moved_by(self.name) if each.operand.axis)
            sources = [_Source(context, stream, item) for stream in weights]

            def trip(index: Value, _: None) -> None:
                for source in sources:
                    for corner in source.corners(item.k.tile(index)):
                        source.tile.prefetch(*corner, source.box_rows, source.locate)

            trips = build.value("min", item.k.trips, plan.schedule.early_trips)
            build.loop(0, trips, 1, trip, None, name="trip", never_empty=True)
        return True

    def produce(self, context: Context, ring: Ring, work: Work, warp: Value) -> None:
        """A gather needs whole warps, each lane sending four rows. One lane does all else."""
        schedule, build = context.plan.schedule, context.build
        streams = context.plan.memory.moved_by(self.name)
        gathers, leader, message = _gathers(streams), None, context.lane
        if gathers:
            message = context.lane * self.service_warps + warp
            leader = message.equals(0)
        # A barrier counts what lands, whoever sent it, and the zeros beyond a tensor's edge too.
        whole_bytes = sum(map(_landing_bytes, streams)) * context.tiling.pair_size

        def load_tile(item: Item, place: Place) -> Place:
            sources = [_Source(context, stream, item) for stream in streams]
            sends = [_sender(context, ring, source, message) for source in sources]
            expected = whole_bytes - sum(source.missing_bytes for source in sources)

            def fill_stage(trip: Value, place: Place) -> None:
                k_tile = item.k.tile(trip)
                with build.when(leader):
                    with build.when(context.leads):
                        build.emit("mbarrier.expect", ring.full(place.stage), expected)
                    for stream, send in zip(streams, sends, strict=True):
                        if not stream.operand.gathered:
                            send(k_tile, place.stage)
                if gathers:
                    sends[0](k_tile, place.stage)

            return ring.fill(item.k, place, fill_stage)

        with build.when(None if gathers else build.value("elect")):
            place = work.for_each_to_load(load_tile, ring.first_to_fill(), leader)
            if (
                schedule.early_trips
            ):  # Only now, or the next kernel's early fetch would be too early.
                build.emit("grid.allow_next")
            ring.retire(place)


class SpreadTma(Tma):
    """For a gather of many rows. A warp's lanes send their messages one after another, so a warp
    on each scheduler takes a share."""

    service_warps = SCHEDULERS_PER_UNIT
    spare_registers = 32  # Its warps thin out the others' share, so they give theirs up sooner.


class NarrowSpreadTma(Tma):
    """Likewise, with only the warps that the matrix part leaves of one warpgroup."""

    service_warps = SCHEDULERS_PER_UNIT - 1


def tma_for(problem: Problem, keys: Pins, runs_program: bool) -> type[Tma]:
    """Each warp must have a message, or nothing would keep it in step with the ring.

    There are no registers for another warpgroup if B is widened, or if a wide tile's sums are all
    in registers. Warps that carry scales then have the first claim.
    """
    (a, b), (m, n, _) = problem.operands, keys.get("tile", (0, 0, 0))
    messages = m // keys.get("cluster", (1, 1))[1] // ROWS_PER_MESSAGE
    is_worthwhile = a.gathered and problem.target.row_copies and messages > SCHEDULERS_PER_UNIT
    if not is_worthwhile or b.widened:
        return Tma
    if (runs_program or problem.promotion_depth) and m * n > _MOST_SUMS_BESIDE_A_SPREAD:
        return Tma if problem.instruction.scales else NarrowSpreadTma
    return SpreadTma


def _gains_by_fetching_early(plan: Plan) -> bool:
    """It pays only for a kernel that is slower than memory, as one that widens is.

    It also delays the next kernel, which keeps that one's workgroups from crowding a unit.
    Tall tiles, and those of one warpgroup, lose more after an ordinary kernel than they gain.
    """
    problem = plan.problem
    suits = plan.schedule.tile[0] <= _FEW_ROWS and plan.tiling.math_warps > SCHEDULERS_PER_UNIT
    return problem.operands[1].widened and not problem.grouping.count and suits


def _messages(stream: Stream) -> int:
    """For this workgroup's share of one panel of a gathered tile."""
    return stream.tile.rows // stream.cluster.copies // ROWS_PER_MESSAGE


def _gathers(streams: Sequence[Stream]) -> bool:
    return any(each.operand.gathered for each in streams)


def _cluster_layout(tiling: Tiling, operand: Operand) -> ClusterLayout:
    # Its rows move over the cluster as `out` does along its axis. A pair also halves B's.
    moves = [base[operand.axis] for base in tiling.cluster.bases]
    if tiling.pair_size > 1 and operand.axis == 1:
        moves[0] = tiling.held_rows(operand)
    return ClusterLayout(tuple((0, move) if operand.transposed else (move, 0) for move in moves))


def _element_bits(stream: Stream) -> int:
    """In shared memory, of what its tensor map counts."""
    return 8 * _PACKED_ELEMENT_BYTES if stream.scales else max(8, stream.operand.shared_bits)


def _box_rows(tiling: Tiling, stream: Stream) -> int:
    """Of one TMA: this workgroup's share, or as much of that as lies in one half of N."""
    halved = stream.operand.interleaved and not stream.operand.transposed
    return gcd(stream.tile.rows // stream.cluster.copies, tiling.gate_columns * halved)


def _landing_bytes(stream: Stream) -> int:
    """Of the tile and not of the box. Padding that TMA adds to 4-bit values does not count."""
    operand = stream.operand
    return (
        stream.tile.size_bytes * operand.dtype.bits // operand.shared_bits
        if stream.is_operand
        else stream.tile.size_bytes
    )


def _edge_cycles(tiling: Tiling, constants: Constants, axis: int, size: Number) -> Number:
    """For one trip's copies in the last tiles along an axis, where TMA makes rows of zeros."""
    rows, other = tiling.schedule.tile[axis], tiling.problem.operands[1 - axis]
    empty_rows = minimum(tiling.tile_grid.along(axis, size) * rows - size, rows)
    loading = tiling.held_bytes(other) // constants.copy_bytes_per_cycle
    return empty_rows * (tiling.layers * constants.empty_row_percent) // 100 + loading


class _Source:
    """Where in its tensor a stream's tiles lie, for one tile of `out`."""

    def __init__(self, context: Context, stream: Stream, item: Item) -> None:
        self._context, self.stream = context, stream
        plan, axis = context.plan, stream.operand.axis
        self.box_rows = _box_rows(plan.tiling, stream)
        self.start = 0 - plan.tiling.cluster.origin(context.rank)[axis] if stream.is_operand else 0
        """The cluster's first row, as seen from this workgroup's."""
        self.first = item.along(axis) // (stream.scales.rows if stream.scales else 1)
        self._group = [item.group] * plan.problem.tensors[stream.tensor].is_grouped
        self._share: Share | None = None
        self.missing_bytes: Index = 0
        """What a short box leaves out of each stage."""
        tensor_map = context.parameters[f"{stream.tensor}_map"]
        if has_short_box(plan.tiling, stream):
            self._share = share_of(context, stream, self.first)
            tensor_map = self._share.tensor_map
            self.missing_bytes = self._share.missing_rows * stream.tile.row_bytes
        self.tile = ClusterTile(
            context.build, context.rank, tensor_map, stream.tile, stream.cluster
        )

    def corners(self, k_tile: Value) -> Iterator[tuple[Index, Index]]:
        """The row and column of each panel of the whole cluster's tile."""
        stream, tile = self.stream, self.stream.tile
        width = tile.panel_width_bytes * 8 // _element_bits(stream)
        for panel in range(tile.panels):
            if stream.is_transposed:
                yield k_tile * tile.rows, self.start + panel * width
            else:
                yield self.start, k_tile * (tile.panels * width) + panel * width

    def locate(self, row: Index, column: Index) -> list[Index]:
        offset = partial(self._context.source_offset, self.stream.operand.axis)
        if self.stream.is_transposed:
            return [self.first + offset(column), row, *self._group]
        first_row = self._share.first_row if self._share else self.first + offset(row)
        return [column, first_row, *self._group]


def _sender(
    context: Context, ring: Ring, source: _Source, message: Value
) -> Callable[[Value, Value], None]:
    """A function that sends one tile of K to a stage. In a gather, `message` is this lane's."""
    stream, tile, pair = source.stream, source.tile, context.tiling.pair_size > 1
    if stream.operand.gathered:
        rows = RowMap(context, stream.tensor)
        position = source.first + tile.first_loaded_row(source.start)
        positions = [
            position + message * ROWS_PER_MESSAGE + each for each in range(ROWS_PER_MESSAGE)
        ]
        indices = list(map(rows.index, positions, rows.load_ahead(positions)))

    def send(k_tile: Value, stage: Value) -> None:
        barrier = ring.full(stage)
        for panel, (row, column) in enumerate(source.corners(k_tile)):
            start_bytes = stream.start_bytes + panel * stream.tile.panel_bytes
            address = stage * stream.stage_bytes + start_bytes
            if stream.operand.gathered:
                with context.build.when(message < _messages(stream)):
                    tile.gather(indices, message, column, address, barrier, pair)
            else:
                tile.load(row, column, address, barrier, pair, source.box_rows, source.locate)

    return send
