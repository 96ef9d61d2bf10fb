"""`blend`, the one operator of a manifest that is more than its name says."""

import numpy as np
import pytest

from kcc.expression import OPERATORS, array_operators, evaluate, formula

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
