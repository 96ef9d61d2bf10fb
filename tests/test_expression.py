"""Formulas against plain evaluation, and `blend`, which is more than its name says."""

from random import Random

import numpy as np
import pytest

from kcc.expression import OPERATORS, array_operators, evaluate, formula, formulas

BLEND = "blend", "x", "y"


@pytest.mark.parametrize(
    ("x", "y", "result"),
    [(0, 0, 0), (0, 6000, 6000), (600, 6000, 6000), (3000, 6000, 6060), (6000, 6000, 6988)],
)
def test_a_blend_is_the_larger_and_up_to_a_sixth_more(x, y, result):
    for sizes in {"x": x, "y": y}, {"x": y, "y": x}:
        assert evaluate(BLEND, sizes) == formula(BLEND)(sizes) == result


@pytest.mark.parametrize("dtype", [np.int64, float])
def test_arrays_blend_as_numbers_do(dtype):
    random = np.random.default_rng(0)
    x = np.exp2(random.uniform(0, 40, 500)).astype(np.int64)
    y = (x * random.uniform(0, 2, 500)).astype(np.int64)
    found = evaluate(BLEND, {"x": x.astype(dtype), "y": y.astype(dtype)}, array_operators(np))
    assert found.tolist() == list(map(OPERATORS["blend"], x.tolist(), y.tolist()))


def drawn(random, depth):
    """Often in one of the forms that have a closure of their own."""
    name, number = random.choice("xyz"), random.choice([0, 1, 2, 3, 4, 6, 16])
    if depth == 0:
        return random.choice([name, number])
    multiple = "eq", ("mod", random.choice([name, ("mul", name, random.randrange(5))]), number), 0
    left, right = drawn(random, depth - 1), drawn(random, random.randrange(depth))
    operator = random.choice(list(OPERATORS))
    return random.choice([multiple, ("min", left, multiple), *[(operator, left, right)] * 2])


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ZeroDivisionError:
        return None


def test_formulas_agree_with_evaluation():
    random = Random(0)
    for _ in range(3000):
        expressions = [drawn(random, random.randrange(5)) for _ in range(random.randrange(4))]
        variables = {name: random.choice([0, 1, 2, 8, 12, 48, 77]) for name in "xyz"}
        wanted = tuple(outcome(evaluate, each, variables) for each in expressions)
        assert tuple(outcome(formula(each), variables) for each in expressions) == wanted
        assert outcome(formulas(expressions), variables) == (None if None in wanted else wanted)


def test_an_unknown_variable_is_found_behind_a_condition_that_fails():
    both = "min", ("eq", ("mod", "x", 2), 0), ("eq", ("mod", "y", 2), 0)
    with pytest.raises(KeyError, match="y"):
        formula(both)({"x": 1})
