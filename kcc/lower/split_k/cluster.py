"""A split of K that is summed within a cluster, with no workspace and no second kernel.

Every workgroup sums its own chunk of one tile. Each warp's part of that tile has one workgroup as
its owner, which alone runs the epilogue. The others send their sums into the owner's ring, which is
free because these workgroups have no next tile.

The owner adds the chunks first to last, so the result has the same bits whichever of them it holds.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from math import prod

from kcc.dtypes import MAX_SIZE
from kcc.ir import Index, Type, Value
from kcc.ir.types import F32, I32
from kcc.lower.interfaces import Split, Stores
from kcc.lower.kernel import Context, KRange, WarpTile
from kcc.lower.layouts import CHUNK_BYTES, LINE_BYTES
from kcc.lower.plan import (
    BARRIER_BYTES,
    Arena,
    Constants,
    Cycles,
    Family,
    Pins,
    Plan,
    Rules,
    Schedule,
    Tiling,
)
from kcc.lower.plan.parameters import require
from kcc.lower.plan.registers import HANDOVER_REGISTERS
from kcc.lower.problem import Problem
from kcc.lower.symbolic import M, N, at_most, ceil_div
from kcc.manifest import Requirement

_PIECE = Type("f32", CHUNK_BYTES // 4)
_LOW_ROWS, _LOW_TILES_ON_A_UNIT = 64, 5


class ClusterSplit(Split):
    name = "cluster"
    spare_registers = HANDOVER_REGISTERS

    def families(self, problem: Problem, unsplit: Family) -> Iterator[Family]:
        """With N open, 3 and 6 would only lengthen the search."""
        for count in (2, 3, 4, 6, 8) if problem.extents["n"].fixed else (2, 4, 8):
            tiles = [it for it in unsplit.favoured["tile"] if _may_gain(problem, it, count)]
            yield unsplit._replace(
                keys={**unsplit.keys, "split_k": count, "reduction": "cluster"},
                favoured={**unsplit.favoured, "tile": tiles},
            )

    def key_rules(self, problem: Problem, schedule: Schedule) -> Rules:
        chunks, most = schedule.split_k, problem.target.max_cluster
        yield (
            prod(schedule.cluster) * chunks <= most,
            "split_k cluster reduction",
            f"a cluster holds every chunk, and has at most {most} workgroups in all",
        )

    def cluster_chunks(self, schedule: Schedule) -> int:
        return schedule.split_k

    def reserve(self, tiling: Tiling, arena: Arena) -> None:
        owned_warps = _owned_warps(tiling)
        arena.reuse_ring(owned_warps * (tiling.cluster_chunks - 1) * _warp_sum_bytes(tiling))
        arena.take("exchange barriers", (1 + owned_warps) * BARRIER_BYTES)

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        tiling = plan.tiling
        received = _owned_warps(tiling) * (tiling.cluster_chunks - 1)
        sent = tiling.math_warps - tiling.math_warps // tiling.cluster_chunks
        lines = max(sent, received) * _warp_sum_bytes(tiling) // LINE_BYTES
        return Cycles(
            tile_work=lines * constants.peer_line_percent // 100,
            tile_wait=constants.exchange_cycles + constants.peer_cycles * tiling.cluster_chunks,
        )

    def fallback(self, plan: Plan, alone: bool) -> Pins:
        """Part of a card may have no room for a cluster."""
        return {"split_k": 1}

    def requirements(self, plan: Plan) -> Iterator[Requirement]:
        workgroups = plan.tiling.most_workgroups(M, N)
        yield require(at_most(workgroups, MAX_SIZE), "out is too large for split_k")

    def symbol_words(self, plan: Plan) -> Iterator[str]:
        yield f"split{plan.tiling.cluster_chunks}"

    def k_range(self, context: Context) -> KRange:
        """The chunks take K's tiles in turn. All take as many, since TMA gives zeros beyond K."""
        chunks, own = context.tiling.cluster_chunks, context.cluster_chunk
        return KRange(ceil_div(context.k_tiles, chunks).named("trips"), own, chunks, own)

    def initialise(self, context: Context) -> None:
        _Exchange(context).initialise()

    def finish(
        self, context: Context, sums: WarpTile, store: Callable[[WarpTile], Stores], stores: Stores
    ) -> Stores:
        def store_and_wait(totals: WarpTile) -> None:
            context.build.emit("wait", *store(totals))

        _Exchange(context).total(sums, store_and_wait)
        return stores


def _may_gain(problem: Problem, tile: tuple[int, int, int], chunks: int) -> bool:
    """Not if one row of tiles would already take a second wave. Several low ones share a unit."""
    workgroups = -(-problem.extents["n"].minimum // tile[1]) * chunks
    low_tiles = _LOW_TILES_ON_A_UNIT // problem.halves  # With a gate, a warp has two bands.
    return workgroups <= problem.target.card.units * (low_tiles if tile[0] <= _LOW_ROWS else 1)


def _owned_warps(tiling: Tiling) -> int:
    """The most whose sums one workgroup finishes. Warps that pool theirs must have one owner."""
    if tiling.row_sharers > 1:
        return tiling.math_warps
    return -(-tiling.math_warps // tiling.cluster_chunks)


def _warp_sum_bytes(tiling: Tiling) -> int:
    return prod(tiling.warp_tile) * F32.bits // 8


class _Exchange:
    """Its barriers are `idle`, for every peer's ring, and then `landed` for each owned warp."""

    def __init__(self, context: Context) -> None:
        self._context, self._tiling, self._build = context, context.tiling, context.build
        self._idle = context.plan.memory.regions["exchange barriers"]
        self._owned_warps, self._sum_bytes = (
            _owned_warps(self._tiling),
            _warp_sum_bytes(self._tiling),
        )
        positions = list(product(*self._tiling.footprint.offsets))
        starts = range(0, len(positions), _PIECE.length)
        self._pieces = [positions[start : start + _PIECE.length] for start in starts]

    def initialise(self) -> None:
        tiling, build = self._tiling, self._build
        build.emit("mbarrier.init", self._idle, arrivals=tiling.math_warps * tiling.cluster_chunks)
        for slot in range(self._owned_warps):
            build.emit("mbarrier.init", self._landed(slot), arrivals=1)

    def total(self, sums: WarpTile, finish: Callable[[WarpTile], None]) -> None:
        """Have each warp's owner call `finish` with the sums over all of K."""
        context, tiling, build = self._context, self._tiling, self._build
        owner, slot = context.warp // self._owned_warps, context.warp % self._owned_warps
        chunk = build.lift(context.cluster_chunk)
        with build.when(context.lane < tiling.cluster_chunks):
            build.emit("mbarrier.arrive_at", self._idle, self._rank_of(context.lane))
        # Owners wait too, or their workgroup might exit before a peer has arrived.
        context.wait_for_phase(self._idle, 0)
        build.branch(
            owner.equals(chunk),
            lambda: finish(self._receive(sums, slot)),
            lambda: self._send(sums, self._rank_of(owner), slot, chunk - (owner < chunk).to(I32)),
        )

    def _send(self, sums: WarpTile, rank: Index, slot: Value, sender: Value) -> None:
        """`sender` counts the chunks that the owner does not hold."""
        build = self._build
        start = build.value("peer.address", self._start(slot, sender), rank)
        landed = build.value("peer.address", self._landed(slot), rank)
        for number, piece in enumerate(self._pieces):
            values = (sums(*position) for position in piece)
            build.emit("peer.store", start + self._offset(number), landed, *values)

    def _receive(self, sums: WarpTile, slot: Value) -> WarpTile:
        context, tiling, build = self._context, self._tiling, self._build
        senders = range(tiling.cluster_chunks - 1)
        with build.when(context.lane.equals(0)):
            expected_bytes = len(senders) * self._sum_bytes
            build.emit("mbarrier.expect", self._landed(slot), expected_bytes)
        context.wait_for_phase(self._landed(slot), 0, scope="cluster")
        starts = [self._start(slot, sender) for sender in senders]
        own_is_before = [build.lift(context.cluster_chunk) <= sender for sender in senders[1:]]
        places = {
            position: (number, at)
            for number, piece in enumerate(self._pieces)
            for at, position in enumerate(piece)
        }

        @cache
        def received(number: int) -> list[Value]:
            """Not before the epilogue needs them: all at once, they would not fit in registers."""
            addresses = (start + self._offset(number) for start in starts)
            return [build.value("shared.load", each, result=_PIECE) for each in addresses]

        def total(row: int, column: int) -> Value:
            number, at = places[row, column]
            (so_far, *others), waiting = (each[at] for each in received(number)), sums(row, column)
            for other, goes_first in zip(others, own_is_before, strict=True):
                so_far = context.add_sums(so_far, build.select(goes_first, waiting, other))
                waiting = build.select(goes_first, other, waiting)
            return context.add_sums(so_far, waiting)

        return total

    def _rank_of(self, chunk: Value) -> Index:
        """Of the workgroup that has this one's tile, and that chunk."""
        return chunk * self._tiling.ring_sharers + self._context.rank % self._tiling.ring_sharers

    def _landed(self, slot: Index) -> Index:
        return (slot + 1) * BARRIER_BYTES + self._idle

    def _start(self, slot: Value, sender: Index) -> Value:
        place = slot * (self._tiling.cluster_chunks - 1) + sender
        return place * self._sum_bytes + self._context.lane * CHUNK_BYTES

    def _offset(self, piece: int) -> int:
        return piece * self._tiling.target.warp_lanes * CHUNK_BYTES
