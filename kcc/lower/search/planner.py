"""Choose the few plans that together serve a spec's whole range of shapes best.

The range is sampled on a geometric grid, and the candidates of every family compete to serve it.
For one layer on a timed card, the grid is so fine that it meets every count of tiles.
If none of the winners can serve every call, on any part of a card, the best that can is added.
"""

from collections import ChainMap
from collections.abc import Sequence
from itertools import product
from math import log

from kcc.frontend import Spec
from kcc.lower.parts import parts_of
from kcc.lower.plan import Pins, Plan
from kcc.lower.plan.registers import SPARE_REGISTERS
from kcc.lower.problem import Extent, Problem, Shape, state_problem
from kcc.lower.problem.grouping import Grouping
from kcc.lower.search.candidates import FEWEST_SPARE_REGISTERS, candidates, known_pins, legal_plans
from kcc.lower.search.cost import is_timed_layer
from kcc.lower.search.families import families, plans_of
from kcc.lower.search.tuned import covers

MAX_KERNELS = 8
MAX_KERNELS_OF_A_LAYER = 12
"""Where N is fixed, a kernel can be made to fill the card for a range of M, so more of them pay."""
MAX_KERNELS_OF_A_TIMED_LAYER = 40
"""With K fixed too, no groups, and a model that tells plans a few percent apart, yet more do."""
_CAUTION_REGISTERS = 16
_FINEST_ROWS, _FINEST_SHARE = 8, 64
"""Every tile's height is a multiple of the first. Past 512, samples lie a 64th of M apart."""
_SAMPLES, _SAMPLES_OF_A_SIZE = 400, 40
_USUAL = {"m": (1, 16384), "n": (512, 32768), "k": (1024, 16384)}
"""Where the layers of served models lie. A range is sampled where it overlaps this."""

Memo = dict[tuple[object, ...], list[Plan]]


def choose_plans(
    spec: Spec,
    failed: Sequence[Sequence[Plan]] = (),
    measured: Sequence[Shape] = (),
    memo: Memo | None = None,
    grouping: Grouping | None = None,
) -> tuple[Plan, ...]:
    """`failed` holds, for each earlier attempt, the plans that did not build cleanly.

    Shapes near those `measured` have tuned plans, and need none from here. Attempts at one spec may
    share a `memo`, so that its candidates are listed once.
    """
    problem, pins = state_problem(spec, grouping), spec.schedule.given()
    memo = {} if memo is None else memo
    samples = _samples(problem)
    shapes = [each for each in samples if not any(covers(it, each) for it in measured)]
    most = MAX_KERNELS_OF_A_LAYER if problem.extents["n"].fixed else MAX_KERNELS
    most = MAX_KERNELS_OF_A_TIMED_LAYER if is_timed_layer(problem) else most
    chosen = _best(competitors(problem, pins, failed, memo), pins, shapes or samples[-1:], most)
    needs = [_fallback(plan, pins) for plan in chosen]
    if not all(needs):
        return chosen
    keys = {**ChainMap(*needs), **known_pins(problem, pins)}
    if not any(legal_plans(problem, keys, FEWEST_SPARE_REGISTERS, {})):
        return chosen  # The user's keys leave no such plan, as `pair = true` does.
    general = [it for it in competitors(problem, keys, failed, memo) if serves_every_call(it, pins)]
    if "tile" in pins:  # It stands alone, but for a twin that differs only in its loads of scales.
        twin = {key: value for key, value in keys.items() if key != "byte_scales" or key in pins}
        chosen = _best(competitors(problem, twin, failed, memo), pins, samples, 1)
    return tuple({it.schedule: it for it in chosen + _best(general, pins, samples, 1)}.values())


def competitors(
    problem: Problem, pins: Pins, failed: Sequence[Sequence[Plan]], memo: Memo
) -> list[Plan]:
    # Two failures may be those tiles' own. More mean that the estimate of registers is too low.
    spare_registers = SPARE_REGISTERS + _CAUTION_REGISTERS * max(0, len(failed) - 2)
    if (plans := memo.get(key := (spare_registers, *pins.items()))) is None:
        plans = candidates(problem, pins, spare_registers, fine=bool(problem.extents["n"].fixed))
        for family in families(problem, pins) if "tile" not in pins else ():
            plans += plans_of(family, problem, pins, spare_registers)
        memo[key] = plans
    bad = {plan.schedule for each in failed for plan in each}
    bad_tiles = {(each.tile, each.warps) for each in bad}
    others = [it for it in plans if (it.schedule.tile, it.schedule.warps) not in bad_tiles]
    # Where no other tile will do, the same one may yet build in another cluster.
    return others or [it for it in plans if it.schedule not in bad] or plans


def _best(plans: list[Plan], pins: Pins, shapes: list[Shape], limit: int) -> tuple[Plan, ...]:
    if "tile" in pins or len(plans) == 1:  # A pinned tile stands alone, in the smallest cluster.
        return (plans[0],)
    from kcc.lower.search.selection import cover  # It imports NumPy, which takes long.

    return cover(plans, shapes, limit)


def serves_every_call(plan: Plan, pins: Pins) -> bool:
    return not _fallback(plan, pins)


def _fallback(plan: Plan, pins: Pins) -> dict[str, object]:
    """The keys, of those that kcc may choose, with which it would serve every call."""
    wishes = (part.fallback(plan, alone="tile" in pins) for part in parts_of(plan).all)
    return {key: value for each in wishes for key, value in each.items() if key not in pins}


def _every_m(extent: Extent) -> list[int]:
    """Each comes as often as it should count, which is evenly on a log scale."""
    low, high = (max(1, min(max(end, extent.minimum), extent.maximum)) for end in _USUAL["m"])
    count = max(1, round(log(high / low) * _FINEST_SHARE))
    sizes = (round(low * (high / low) ** (index / count)) for index in range(count + 1))
    return [min(-(-it // _FINEST_ROWS) * _FINEST_ROWS, high) for it in sizes]


def _samples(problem: Problem) -> list[Shape]:
    if is_timed_layer(problem):
        rows, columns, depth = problem.extents.values()
        return [(each, columns.maximum, depth.maximum) for each in _every_m(rows)]
    free = [name for name, extent in problem.extents.items() if extent.fixed is None]
    count = min(_SAMPLES_OF_A_SIZE, round(_SAMPLES ** (1 / max(1, len(set(free) - {"k"})))))
    m, n, k = (
        samples_of(extent, name, 2 if name == "k" else count)
        for name, extent in problem.extents.items()
    )
    return list(product(m, n, k))


def samples_of(extent: Extent, name: str, count: int = _SAMPLES_OF_A_SIZE) -> list[int]:
    """About `count` sizes in even ratios. Real sizes are round, so these have two leading bits."""
    low, high = (min(max(end, extent.minimum), extent.maximum) for end in _USUAL[name])
    low, high = max(low, 1), max(high, 1)
    sizes = {low, high}
    for index in range(1, count - 1):
        size = low * (high / low) ** (index / (count - 1))
        unit = 1 << max(0, int(size).bit_length() - 2)
        sizes.add(min(max(round(size / unit) * unit, low), high))
    return sorted(sizes)
