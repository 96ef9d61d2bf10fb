"""Ping-pong: two sets of warps take alternate tiles, so that one multiplies while the other stores.

They read one ring, each skipping the other's stages. A barrier's parity cannot tell one lap of the
ring from the lap after next, so a set starts only when the other has had its last stage.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kcc.ir import Index, Value
from kcc.lower.interfaces import MainLoop, SumHooks
from kcc.lower.kernel import Context, Item, Place, WarpTile, Work
from kcc.lower.pipelines.specialised import Specialised, SpecialisedLoop
from kcc.lower.plan import BARRIER_BYTES, Arena, Constants, Cycles, Plan, Rules, Schedule, Tiling
from kcc.lower.plan.registers import HANDOVER_REGISTERS
from kcc.lower.problem import Problem, Shape


class PingPong(Specialised):
    name = "ping_pong"
    turns = 2
    spare_registers = HANDOVER_REGISTERS

    def pointless_keys(self, plan: Plan, shape: Shape, tiles: int) -> Iterator[str]:
        if tiles <= plan.target.card.units:
            yield "ping_pong"  # No workgroup would have a second tile.

    def key_rules(self, problem: Problem, schedule: Schedule) -> Rules:
        yield (
            not problem.promotion_depth,
            "ping_pong",
            "sums that are promoted need a second set of warps to multiply meanwhile",
        )
        yield (
            schedule.reduction != "cluster" or schedule.split_k == 1,
            "ping_pong reduction",
            "a cluster that shares K has only one tile",
        )

    def reserve(self, tiling: Tiling, arena: Arena) -> None:
        super().reserve(tiling, arena)
        arena.take("turn barriers", self.turns * BARRIER_BYTES)

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        return Cycles(hides_store=True)

    def symbol_words(self, plan: Plan) -> Iterator[str]:
        yield "pingpong"

    def code(self, context: Context, work: Work) -> MainLoop:
        return _PingPongLoop(self, context, work)


class _Turn(NamedTuple):
    place: Place
    parity: Value


class _PingPongLoop(SpecialisedLoop):
    """Every item of a workgroup has as many trips, so a set knows how far to skip."""

    def _initialise(self) -> None:
        super()._initialise()
        tiling = self._context.tiling
        for turn in range(tiling.turns):
            self._build.emit("mbarrier.init", self._barrier(turn), arrivals=tiling.tile_warps)

    def _first_place(self) -> _Turn:
        """A new barrier counts as having completed an odd phase, so the first set does not wait."""
        turn = self._build.lift(self._context.turn)
        place = self._ring.skip(self._ring.first_to_read(), turn * self._work.k.trips)
        return _Turn(place, turn ^ 1)

    def sum_tile(
        self, item: Item, place: _Turn, load_ahead: Callable[[], None]
    ) -> tuple[WarpTile, _Turn]:
        context, ring = self._context, self._ring
        load_ahead()  # While the other set has its turn.
        context.wait_for_phase(self._barrier(context.turn), place.parity)
        hooks = SumHooks(lambda: None, lambda: ring.arrive(self._barrier(context.turn ^ 1)))
        sums, following = self._matrix.sum_tile(item, place.place, hooks)
        return sums, _Turn(ring.skip(following, item.k.trips), place.parity ^ 1)

    def _barrier(self, turn: Index) -> Index:
        return turn * BARRIER_BYTES + self._context.plan.memory.regions["turn barriers"]
