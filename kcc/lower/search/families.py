"""Families: kinds of plan that suit some shapes, beside the usual kind. Matrix parts offer them.

The planner weighs them all, so it looks only at their favoured tiles and clusters. The tuner looks
at every one, and also at the splits of K other than the target's best.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from kcc.lower.parts import parts_for, parts_of, splits_for
from kcc.lower.plan import Family, Pins, Plan
from kcc.lower.planning import make_plan
from kcc.lower.problem import Problem
from kcc.lower.search.candidates import known_pins, legal_plans

_FEWEST_SHARED_STAGES = 3


def families(problem: Problem, pins: Pins) -> Iterator[Family]:
    matrix = parts_for(problem, {}).matrix
    yield from matrix.families(problem)
    if problem.batch_invariant:  # The rest change the order of summation.
        return
    for family in matrix.families_for_few_tiles(problem):
        if not family.is_usual:
            yield family
        if family.may_split and "split_k" not in pins:  # A pinned one keeps the default reduction.
            yield from _splits(problem, family)


def _splits(problem: Problem, unsplit: Family) -> Iterable[Family]:
    """Each count of chunks, by the best split that offers it."""
    best, *others = splits_for(problem)
    by_count = {it.keys["split_k"]: it for it in best.families(problem, unsplit)}
    for family in (each for split in others for each in split.families(problem, unsplit)):
        if family.keys["split_k"] <= max(by_count):
            by_count.setdefault(family.keys["split_k"], family._replace(favoured={}))
    return by_count.values()


def plans_of(
    family: Family, problem: Problem, pins: Pins, spare_registers: int, *, thorough: bool = False
) -> list[Plan]:
    pins = known_pins(problem, pins)
    disagrees = any(pins.get(key, value) != value for key, value in family.keys.items())
    if disagrees or not (thorough or family.favoured):
        return []
    scope = {} if thorough else family.favoured
    found = legal_plans(problem, {**family.keys, **pins}, spare_registers, scope, fine=thorough)
    sharing = (1,) if "stages" in pins else family.sharing
    shared = (with_room_for(count, plan, pins) for plan in found for count in sharing)
    if family.stores_whole:
        shared = (with_room_to_store(plan) for plan in shared if plan and "stages" not in pins)
    return list({plan.schedule: plan for plan in shared if plan}.values())


def with_room_for(workgroups: int, plan: Plan, pins: Pins) -> Plan | None:
    """With few enough stages for that many to share a unit, so the next kernel can start early."""
    if workgroups == 1:
        return plan
    target, memory, schedule = plan.target, plan.memory, plan.schedule
    room_bytes = target.shared_bytes_per_unit // workgroups - target.shared_bytes_reserved
    stages = schedule.stages + min(0, (room_bytes - memory.size_bytes) // memory.stage_bytes)
    if stages < _FEWEST_SHARED_STAGES:
        return None
    wishes = (part.keys_for_sharing(plan, stages) for part in parts_of(plan).all)
    keys = {key: value for each in wishes for key, value in each.items() if key not in pins}
    return varied(plan, stages=stages, **keys)


def with_room_to_store(plan: Plan) -> Plan | None:
    """With one stage fewer, if a buffer can then take a whole tile of results."""
    stages = plan.schedule.stages - 1
    if plan.memory.staging.pieces > 1 or stages < _FEWEST_SHARED_STAGES:
        return None
    shorter = varied(plan, stages=stages)
    return shorter if shorter and shorter.memory.staging.pieces > 1 else None


def varied(plan: Plan, **keys: Any) -> Plan | None:
    """With some keys changed, if that is legal."""
    result = make_plan(plan.problem, replace(plan.schedule, **keys))
    return result if isinstance(result, Plan) else None
