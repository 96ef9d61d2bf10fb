"""From a schedule to its plan, by asking each part in turn. Planning runs one way:

    schedule → tiling → streams → memory → registers → warps

Rules are checked between the steps, so an illegal schedule costs little.
"""

from itertools import chain
from typing import NamedTuple

from kcc.lower.interfaces import Part, Parts
from kcc.lower.parts import parts_for, stored_by
from kcc.lower.plan import Arena, Budget, Feed, Memory, Plan, Schedule, Stream, Tiling, Warps, rules
from kcc.lower.plan.registers import budget_registers
from kcc.lower.plan.schedule import Rules
from kcc.lower.problem import Problem
from kcc.targets.facts import SCHEDULERS_PER_UNIT


class Violation(NamedTuple):
    keys: tuple[str, ...]
    """The schedule keys that could cure it, the likeliest first."""
    reason: str
    rules_kept: int
    demand: float
    """If it is short of shared memory or of registers, how much of those it asks for."""


class _Judge:
    def __init__(self) -> None:
        self._kept = 0

    def violation(self, *sources: Rules, demand: float = 0) -> Violation | None:
        """The first rule that does not hold."""
        for holds, keys, reason in chain(*sources):
            if not holds:
                return Violation(tuple(keys.split()), reason, self._kept, demand)
            self._kept += 1
        return None


def make_plan(problem: Problem, schedule: Schedule, spare_registers: int = 0) -> Plan | Violation:
    """Only the first broken rule is reported, so the order in which parts are asked matters."""
    parts, judge = parts_for(problem, vars(schedule)), _Judge()
    asked: tuple[Part, ...] = parts.split, parts.matrix, parts.pipeline, *parts.copies, parts.store
    of_parts = (part.key_rules(problem, schedule) for part in (*asked, parts.scales))
    if broken := judge.violation(rules.key_rules(problem, schedule), *of_parts):
        return broken

    tiling = _tiling(problem, schedule, parts)
    asked = *parts.copies, parts.pipeline, parts.matrix, parts.store, parts.split
    if broken := judge.violation(
        rules.tile_rules(tiling), *(it.tile_rules(tiling) for it in asked)
    ):
        return broken

    streams = _streams(tiling, parts)
    for copy in parts.copies:
        own = [each for each in streams if each.copy == copy.name]
        if broken := judge.violation(copy.stream_rules(tiling, own)):
            return broken

    memory = _memory(tiling, streams, parts)
    if broken := judge.violation(rules.memory_rules(tiling, memory), demand=memory.size_bytes):
        return broken

    budget = _budget(tiling, memory, parts)
    share = (budget.sums + budget.working) / budget.limit
    if broken := judge.violation(
        rules.register_rules(tiling, budget, spare_registers), demand=share
    ):
        return broken

    warps = _warps(tiling, memory, budget, parts)
    return Plan(problem, schedule, tiling, memory, budget, warps, parts.private_keys)


def _tiling(problem: Problem, schedule: Schedule, parts: Parts) -> Tiling:
    layer_depth = parts.copies[0].layer_depth(problem, schedule)
    return Tiling(
        problem,
        schedule,
        epilogue=parts.store.epilogue(stored_by(parts.split, problem)),
        loops_over_tiles=parts.pipeline.loops_over_tiles,
        turns=parts.pipeline.turns,
        service_warps=parts.service_warps,
        cluster_chunks=parts.split.cluster_chunks(schedule),
        pair_size=parts.matrix.pair_size(schedule),
        layer_depth=layer_depth,
        step_depth=parts.matrix.step_depth(problem, schedule, layer_depth),
    )


def _streams(tiling: Tiling, parts: Parts) -> list[Stream]:
    problem = tiling.problem
    scaled = problem.scaled("by the instruction")
    scaled += (each for applied in parts.matrix.from_ring for each in problem.scaled(applied))
    feeds = [*map(Feed, problem.operands), *(Feed(*each) for each in scaled)]
    streams: list[Stream] = []
    for copy in parts.copies:
        taken = {each.tensor for each in streams}
        streams += copy.streams(tiling, [each for each in feeds if each.tensor not in taken])
    assert len(streams) == len(feeds), "no copy part can move one of the feeds"
    return sorted(streams, key=lambda each: each.order)


def _memory(tiling: Tiling, streams: list[Stream], parts: Parts) -> Memory:
    arena = Arena(streams, tiling.schedule.stages)
    for part in parts.all:
        part.reserve(tiling, arena)
    return arena.lay_out(parts.store.staging(tiling, arena), tiling.math_warps)


def _budget(tiling: Tiling, memory: Memory, parts: Parts) -> Budget:
    return budget_registers(
        tiling,
        sums=parts.matrix.sum_registers(tiling),
        working=sum(part.registers(tiling, memory) for part in parts.all),
        service=max(part.service_registers(tiling, memory) for part in parts.all),
        spare=max(part.spare_registers for part in parts.all),
    )


def _warps(tiling: Tiling, memory: Memory, budget: Budget, parts: Parts) -> Warps:
    roles, end = {}, tiling.math_warps
    for part in parts.pipeline.roles:
        if count := part.count_service_warps(tiling, memory, budget):
            roles[part.name] = range(end, end + count)
            end += count
    if budget.rebalances:  # Registers move only between whole warpgroups.
        end = tiling.math_warps + tiling.service_groups * SCHEDULERS_PER_UNIT
    threads = end * tiling.target.warp_lanes
    return Warps(roles, threads, parts.matrix.resident_workgroups(tiling, memory, budget, threads))
