"""Trees correct a layer's cost, and reach the loader as steps along M."""

import numpy as np
import pytest

from kcc.expression import evaluate
from kcc.lower.search import corrections
from kcc.lower.search.corrections import Forest, Tree, features, h100_forest
from kcc.lower.search.cost import Cost
from kcc.lower.search.planner import choose_plans
from kcc.lower.symbolic import M, expression
from tests.support.specs import dense

N, K, UNITS = 1536, 5120, 132
LAYER = {"n": N, "k": K}
TREES = [
    Tree([("odd_rows", 0), ("height", 64)], [1, 2, 10, 110]),
    Tree([("rows", 16), ("columns", 12)], [0, -50, 7, 7]),
]


def plan_of(target="sm_90a", shape=LAYER):
    return choose_plans(dense(target, shape=shape, tile=[128, 128, 64]))[0]


@pytest.fixture
def known_trees(monkeypatch):
    monkeypatch.setattr(corrections, "h100_forest", lambda: Forest(TREES))


@pytest.mark.parametrize(
    ("m", "thousandths"), [(1, 1110), (128, 1110), (129, 1010), (2048, 1010), (2049, 960)]
)
def test_each_tree_adds_the_leaf_that_its_answers_number(known_trees, m, thousandths):
    formula = Cost(plan_of(shape={})).cycles_at((m, N, K), UNITS)
    cost = Cost(plan_of())
    assert cost.cycles_at((m, N, K), UNITS) == formula * thousandths // 1000
    loaders = evaluate(expression(cost.cycles(M, N, K, UNITS)), {"m": m})
    assert loaders == formula * thousandths // 1000


@pytest.mark.parametrize(("target", "shape"), [("sm_100a", {}), ("sm_90a", {"groups": 4})])
def test_other_cards_and_groups_keep_the_formula(known_trees, target, shape):
    fixed, free = (Cost(plan_of(target, shape | sizes)) for sizes in (LAYER, {"k": K}))
    assert fixed.cycles_at((100, N, K), UNITS) == free.cycles_at((100, N, K), UNITS)


def test_the_steps_follow_the_h100s_trees_at_every_m():
    plan, sizes = plan_of(), np.arange(1, 20000, 37)
    steps, wanted = (
        h100_forest().steps(plan),
        h100_forest().thousandths(features(plan, sizes, N, K)),
    )
    found = [steps.applied_to(1000, m) - 1000 for m in sizes.tolist()]
    assert len(steps) > 2 and abs(found - wanted).max() < 4
