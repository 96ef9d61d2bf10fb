"""A work iterator for cluster launch control, which lets faster clusters take more tiles.

The grid has a cluster for each tile. While it works on one, a cluster asks the hardware to cancel
another that has not started, and then takes that one's tile. A tile's sums do not depend on who
makes them, so the results are the same in every run.

The *responses* pass through a small ring. The first workgroup's loading thread asks for each, it
lands in every workgroup of the cluster, and every warp that visits tiles reads it.

PTX ISA, "clusterlaunchcontrol.try_cancel" and "clusterlaunchcontrol.query_cancel".
"""

from collections.abc import Callable
from typing import NamedTuple

from kcc.ir import Index, Value
from kcc.ir.types import words
from kcc.lower.kernel.context import Context, Item, KRange
from kcc.lower.kernel.ring import Place, Ring, barrier_bytes
from kcc.lower.kernel.work import State, Work
from kcc.lower.plan import Arena

_RESPONSE_BYTES = 16
_STAGES = 2
"""So loads can run two tiles ahead of the stores, as far as the ring of sums lets multiplies."""
_NO_TILE = -1


def reserve_responses(arena: Arena) -> None:
    arena.take("responses", _STAGES * _RESPONSE_BYTES, _RESPONSE_BYTES)
    arena.take("response barriers", barrier_bytes(_STAGES))


class _Reader(NamedTuple):
    is_warp: bool
    """Whether all its lanes run the loop, or only one."""
    reads_first: bool = False
    """Whether it reads the next tile's number before it works on this one."""
    asks: bool = False
    leader: Value | None = None
    """If it asks, the thread that does. None if it has only one."""


class Stealing(Work):
    def __init__(self, context: Context, k: KRange) -> None:
        super().__init__(context, k)
        self._size = context.tiling.cluster_size
        # Pairs end in a barrier of the whole cluster, which already outlasts every arrival.
        must_linger = self._size > 1 and context.tiling.pair_size == 1
        self._ring = Ring(context, _STAGES, "response barriers", has_remote_readers=must_linger)

    def initialise(self) -> None:
        tiling, roles = self._context.tiling, self._context.plan.warps.roles
        warps = tiling.math_warps + sum(map(len, roles.values()))
        idle = self._size - self._size // tiling.pair_size  # One of a pair issues for both.
        silent = int(self._size == 1)  # See `_release`.
        self._ring.initialise(writers=1, readers=self._size * warps - idle - silent)

    def for_each(
        self, body: Callable[[Item, State], State], state: State, in_turns: bool = False
    ) -> State:
        """The warps that hold sums must wait for the main loop anyway, and they finish last."""
        return self._visit(body, state, _Reader(is_warp=True, reads_first=in_turns))[0]

    def for_each_alone(self, body: Callable[[Item, State], State], state: State) -> State:
        return self._visit(body, state, _Reader(is_warp=False))[0]

    def for_each_to_load(
        self, body: Callable[[Item, State], State], state: State, leader: Value | None
    ) -> State:
        build = self._build
        reader = _Reader(is_warp=leader is not None, asks=True, leader=leader)
        state, place = self._visit(body, state, reader)
        with build.when(leader), build.when(self._is_first()):
            self._ring.retire(_to_fill(place))
        return state

    def _visit(
        self, body: Callable[[Item, State], State], state: State, reader: _Reader
    ) -> tuple[State, Place]:
        """It ends at the first refusal, after which the ISA forbids another request."""

        def visit(progress: tuple[Value, Place, State]) -> tuple[Value, Place, State]:
            tile, place, state = progress
            if reader.asks:
                with self._build.when(reader.leader):
                    self._ask(place)
            early = self._read(place, reader) if reader.reads_first else None
            state = body(self._item(tile, self._whole), state)
            following = self._read(place, reader) if early is None else early
            return following, self._ring.advance(place), state

        start = self._cluster(), self._ring.first_to_read(), state
        _, place, state = self._build.repeat(
            lambda progress: progress[0] > _NO_TILE, visit, start, never_empty=True
        )
        return state, place

    def _ask(self, place: Place) -> None:
        """No peer can have exited, as a multicast requires: each has yet to read this response."""
        build, full = self._build, self._ring.full(place.stage)
        build.emit("mbarrier.expect", full, _RESPONSE_BYTES)
        with build.when(self._is_first()):
            self._ring.wait_until_empty(_to_fill(place))
            name = "launch.cancel_for_cluster" if self._size > 1 else "launch.cancel"
            build.emit(name, self._address(place), full)

    def _read(self, place: Place, reader: _Reader) -> Value:
        context, build, ring = self._context, self._build, self._ring
        scope = "cluster" if self._size > 1 else "cta"
        context.wait_for_phase(ring.full(place.stage), place.parity, scope)
        response = build.value("shared.load", self._address(place), result=words(_RESPONSE_BYTES))
        first_workgroup = build.value("launch.cancelled_workgroup", response)
        was_cancelled = build.value("launch.was_cancelled", response)
        tile = build.select(was_cancelled, first_workgroup // self._size, _NO_TILE).named("tile")
        self._release(place, reader)
        return tile

    def _release(self, place: Place, reader: _Reader) -> None:
        """Once for each warp. But with no cluster, the thread that asks need not tell itself."""
        build, empty, arrives = self._build, self._ring.empty(place.stage), None
        build.emit("proxy.fence")  # A later response overwrites it through the async proxy.
        if reader.is_warp:
            build.emit("warp.sync")
            arrives = self._context.lane.equals(0)
        if self._size > 1:
            with build.when(arrives):
                build.emit("mbarrier.arrive_at", empty, 0)
        elif not reader.asks:
            with build.when(arrives):
                build.emit("mbarrier.arrive", empty)
        elif reader.leader is not None:
            with build.when(arrives), build.when(reader.leader.equals(0)):
                build.emit("mbarrier.arrive", empty)

    def _address(self, place: Place) -> Index:
        return place.stage * _RESPONSE_BYTES + self._context.plan.memory.regions["responses"]

    def _is_first(self) -> Value | None:
        """In its cluster. None stands for "yes"."""
        return self._context.rank.equals(0) if self._size > 1 else None


def _to_fill(place: Place) -> Place:
    """From a reader's place, since the thread that asks also reads."""
    return place._replace(parity=place.parity ^ 1)
