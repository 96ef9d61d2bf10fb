"""How many cycles a plan takes on a shape. Each part says what it costs, and a formula adds it up.

A card that has been timed gets the formula of `fitted`, and for a layer its `corrections`. The
others get the plainer one of `estimate`, since nothing could tell whether more detail was true.

The shape may be symbolic, and then the result is the expression by which the loader ranks the plan.
"""

import functools

from kcc.lower.plan import Constants, Plan
from kcc.lower.problem import Problem, Shape
from kcc.lower.search.estimate import ASSUMED, Estimate
from kcc.lower.search.fitted import Fitted
from kcc.lower.search.h100_constants import FITTED
from kcc.lower.symbolic import Number
from kcc.targets.facts import Card


@functools.cache
def constants_of(card: Card) -> Constants:
    return FITTED if card.is_timed else ASSUMED._replace(**dict(card.costs))


def is_timed_layer(problem: Problem) -> bool:
    is_fixed = all(problem.extents[name].fixed for name in "nk")
    return is_fixed and problem.target.card.is_timed and not problem.grouping.count


class Cost:
    def __init__(self, plan: Plan, constants: Constants | None = None) -> None:
        card, self.plan = plan.target.card, plan
        self._formula = (Fitted if card.is_timed else Estimate)(
            plan, constants or constants_of(card)
        )
        self._steps = None
        if is_timed_layer(plan.problem):
            from kcc.lower.search.corrections import h100_forest  # NumPy takes long to import.

            self._steps = h100_forest().steps(plan)

    def cycles(self, m: Number, n: Number, k: Number, units: Number) -> Number:
        cycles = self._formula.cycles(m, n, k, units)
        return self._steps.applied_to(cycles, m) if self._steps else cycles

    def cycles_at(self, shape: Shape, units: int) -> int:
        cycles = self.cycles(*shape, units)
        assert isinstance(cycles, int)
        return cycles
