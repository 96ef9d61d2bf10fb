"""Weigh the routes at every M ahead of time, so that the loader need only look its choice up.

This needs N and K to be fixed, and holds for the target's card. A route wins where it is the first
cheapest of those that the sizes do not rule out. If it can serve a call too, the loader would have
taken it; if not, the loader weighs the costs as it does on any other device.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kcc.expression import Expression, array_operators, evaluate_once, variables_of
from kcc.manifest import Route, Size

_MOST_ROWS = 2**16
"""Beyond this a matmul runs for longer than the loader takes to weigh its routes."""
_RULED_OUT = np.iinfo(np.int64).max
_ARRAY_OPERATORS = array_operators(np)


def with_wins(routes: Sequence[Route], sizes: Sequence[Size], units: int) -> tuple[Route, ...]:
    """They stay as they are if a cost depends on more than M and the units."""
    m = next(size for size in sizes if size.name == "m")
    rows = np.arange(max(m.minimum, 1), max(m.minimum, min(m.maximum, _MOST_ROWS)) + 1)
    known: dict[Expression, Any] = {it.name: it.minimum for it in sizes if it.minimum == it.maximum}
    known |= {"m": rows, "units": units}

    def is_known(expression: Expression) -> bool:
        return known.keys() >= set(variables_of(expression))

    if not all(is_known(route.cost) for route in routes):
        return tuple(routes)
    winners, lowest = np.full(len(rows), -1), np.full(len(rows), _RULED_OUT)
    for number, route in enumerate(routes):
        values = known.copy()
        cost = evaluate_once(route.cost, values, _ARRAY_OPERATORS)
        leads = cost < lowest
        for holds in filter(is_known, (each.holds for each in route.requirements)):
            leads &= evaluate_once(holds, values, _ARRAY_OPERATORS) != 0
        winners[leads], lowest = number, np.where(leads, cost, lowest)

    def wins_of(number: int) -> tuple[int, ...]:
        edges = np.flatnonzero(np.diff(winners == number, prepend=False, append=False))
        return tuple((rows[0] + edges).tolist())

    return tuple(replace(route, wins=wins_of(number)) for number, route in enumerate(routes))
