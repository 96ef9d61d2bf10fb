"""The warp-specialised pipeline: some warps feed a ring while others multiply and store.

The warps that hold sums come first. The rest are *service* warps, each with one role. They run
ahead into the next tile while the others finish this one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kcc.ir import Value
from kcc.lower.interfaces import MainLoop, Pipeline, RingCopy, RingMatrix, SumHooks
from kcc.lower.kernel import Context, Item, Ring, WarpTile, Work
from kcc.lower.kernel.ring import barrier_bytes
from kcc.lower.kernel.stealing import reserve_responses
from kcc.lower.plan import Arena, Options, Pins, Plan, Rules, Tiling
from kcc.lower.problem import Problem

_WAIT_HINT = 50_000


class Specialised(Pipeline):
    name = "specialised"
    loops_over_tiles = True

    def __init__(self, matrix: RingMatrix, copies: Sequence[RingCopy]) -> None:
        """The first copy gets the first service warp, and the matrix part the next."""
        self.matrix, self.copies = matrix, copies
        self.roles = copies[0], matrix, *copies[1:]

    def options(self, problem: Problem, pins: Pins, fine: bool) -> Options:
        return {"stages": range(8, 1, -1), "wait_hint": (_WAIT_HINT,)}

    def tile_rules(self, tiling: Tiling) -> Rules:
        yield tiling.schedule.stages >= 2, "stages", "a stage is freed only once the next is in use"

    def reserve(self, tiling: Tiling, arena: Arena) -> None:
        arena.take("ring barriers", barrier_bytes(tiling.schedule.stages))
        if tiling.steals_tiles:
            reserve_responses(arena)

    def trips_ahead(self, plan: Plan) -> int:
        return plan.schedule.stages - 1

    def code(self, context: Context, work: Work) -> MainLoop:
        return SpecialisedLoop(self, context, work)


class SpecialisedLoop:
    def __init__(self, pipeline: Specialised, context: Context, work: Work) -> None:
        self._context, self._build, self._work = context, context.build, work
        self._copies, self._matrix_name = pipeline.copies, pipeline.matrix.name
        are_remote = context.tiling.ring_sharers > 1 or pipeline.matrix.frees_stages_itself
        stages = context.plan.schedule.stages
        self._ring = Ring(context, stages, "ring barriers", has_remote_readers=are_remote)
        self._matrix = pipeline.matrix.code(context, self._ring)

    def run(self, initialise: Callable[[], None], compute: Callable[[Any], None]) -> None:
        context, build, budget = self._context, self._build, self._context.plan.registers
        self._set_up(initialise)

        def math_warps() -> None:
            if budget.rebalances:
                build.emit("registers.grow", count=budget.limit)
            compute(self._first_place())

        def service_warps() -> None:
            if budget.rebalances:
                build.emit("registers.shrink", count=budget.service)
            self._serve()

        build.branch(context.warp < context.tiling.math_warps, math_warps, service_warps)
        self._matrix.close()

    def sum_tile(
        self, item: Item, place: Any, load_ahead: Callable[[], None]
    ) -> tuple[WarpTile, Any]:
        return self._matrix.sum_tile(item, place, SumHooks(load_ahead))

    def _first_place(self) -> Any:
        return self._ring.first_to_read()

    def _initialise(self) -> None:
        for copy in self._copies:
            copy.initialise(self._context)
        self._matrix.initialise(sum(copy.arrivals(self._context.plan) for copy in self._copies))

    def _set_up(self, initialise: Callable[[], None]) -> None:
        context, build = self._context, self._build
        self._work.look_ahead(self._is_in(context.plan.warps.roles[self._copies[0].name]))
        with build.when(context.thread.equals(0)):
            self._initialise()
            self._work.initialise()
            initialise()
            build.emit("mbarrier.publish")  # Also without a cluster, as DeepGEMM does.
        self._matrix.open()
        allow_later = [copy.start_early(context, self._work) for copy in self._copies]
        context.start_after_previous_kernel(allow_next=not any(allow_later))

    def _serve(self) -> None:
        context, ring, work = self._context, self._ring, self._work
        roles: dict[str, Callable[[Value], None]] = {
            self._matrix_name: partial(self._matrix.serve, work),
            **{copy.name: partial(copy.produce, context, ring, work) for copy in self._copies},
        }
        for name, warps in context.plan.warps.roles.items():
            with self._build.when(self._is_in(warps)):
                roles[name](context.warp - warps.start)

    def _is_in(self, warps: range) -> Value:
        return (self._context.warp >= warps.start) & (self._context.warp < warps.stop)
