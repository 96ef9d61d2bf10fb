"""Of many plans, the few that together come nearest to the best on every sampled shape.

Plans are added greedily, each the one that most lowers the mean time, until another would gain too
little to be worth its build. An early choice is a compromise, so each is then chosen again.

Where the model is fitted, large losses count for more than their share, since a server meets every
M and its users feel the worst.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kcc.expression import array_operators, evaluate
from kcc.lower.plan import Plan
from kcc.lower.problem import Shape
from kcc.lower.search.cost import Cost
from kcc.lower.symbolic import K, M, N, Number, expression

_WORTHWHILE_GAIN = 0.001
_TIMED_GAIN = 0.0003
"""A fitted model tells plans a percent or two apart, so smaller gains are real."""
_HOPEFUL = 1.05
"""Under a fitted model, a plan competes only if it is this near the best on some shape."""
_PAINFUL_LOSS = 0.02
"""Losing this much on a shape counts double, and more counts for more still."""
_STEPS = 2**20
"""Logarithms are rounded to these, so that no machine's last bits can change a choice."""
_ON_ARRAYS = array_operators(np)


def cover(plans: Sequence[Plan], shapes: Sequence[Shape], limit: int) -> tuple[Plan, ...]:
    """A shape that is given twice counts twice."""
    card, counts = plans[0].target.card, Counter(shapes)
    distinct, weights = np.array(list(counts), float), np.array(list(counts.values()))
    # Sizes that do not vary fold into constants, which leaves less to work out for each plan.
    m, n, k = (
        given[0] if len(set(given)) == 1 else size
        for given, size in zip(zip(*counts, strict=True), (M, N, K), strict=True)
    )
    cycles = np.array([evaluated(Cost(it).cycles(m, n, k, card.units), distinct) for it in plans])
    if not card.is_timed:
        return tuple(plans[it] for it in _least_rows(np.log(cycles), weights, limit))
    behind = cycles / cycles.min(0)
    hopeful = np.flatnonzero((behind.min(1) <= _HOPEFUL) | (limit == 1))
    losses = np.log(behind[hopeful])
    losses += losses**2 / _PAINFUL_LOSS
    return tuple(plans[hopeful[it]] for it in _least_rows(losses, weights, limit, _TIMED_GAIN))


def evaluated(cycles: Number, shapes: ArrayLike) -> Any:
    """The loader's own expression, on every shape at once."""
    # Floats, since a spec may fix sizes whose product no integer type holds.
    sizes: Any = dict(zip("mnk", np.asarray(shapes, float).T, strict=True))
    return np.broadcast_to(evaluate(expression(cycles), sizes, _ON_ARRAYS), len(sizes["m"]))


def cheapest_rows(cycles: Sequence[Any], limit: int) -> list[int]:
    """Each row has a candidate's cycles on every shape."""
    return _least_rows(np.log(cycles), np.ones(len(cycles[0])), limit)


def _least_rows(losses: Any, weights: Any, limit: int, gain: float = _WORTHWHILE_GAIN) -> list[int]:
    # These are whole numbers, so their sums are exact in any order.
    terms, worthwhile = np.rint(losses * _STEPS) * weights, gain * _STEPS * weights.sum()

    def sums_beside(others: list[int]) -> Any:
        return np.minimum(terms, terms[others].min(0, initial=np.inf)).sum(1)

    chosen: list[int] = []
    while len(chosen) < limit:
        sums = sums_beside(chosen)
        if chosen and sums[chosen[0]] - sums.min() < worthwhile:
            break
        chosen.append(int(sums.argmin()))
        for _ in chosen:
            chosen = [*chosen[1:], int(sums_beside(chosen[1:]).argmin())]
    return list(dict.fromkeys(chosen))
