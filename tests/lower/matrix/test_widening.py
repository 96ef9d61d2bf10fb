"""Narrow weights, which are widened to meet the activations."""

from itertools import cycle

import numpy as np
import pytest

from kcc.lower.problem import state_problem
from kcc.verification import Case
from kcc.verification.operands import numpy_dtype
from tests.support.artifacts import build, launch_packed, simulated
from tests.support.checks import assert_layer_verifies, assert_passes, assert_rings_wrap
from tests.support.specs import EVERY_STEP, EXPERTS, TARGETS, changed, small
from tests.support.weights import WEIGHTS, assert_every_weight_is_read_back, spec_of


def int4(group_size, **keys):
    scale = {"block": [1, group_size], "dtype": "bf16"}
    return changed(small("sm_90a", "w4a16_int4", **keys), b={"scale": scale})


@pytest.mark.parametrize(("name", "target"), list(zip(WEIGHTS, cycle(TARGETS))))
def test_every_weight_is_read_back(name, target):
    """The cross-checks try each on every target."""
    spec = spec_of(WEIGHTS[name], target, preshuffle=True)
    assert_every_weight_is_read_back(WEIGHTS[name], spec, launch_packed)


def test_a_weight_that_is_rounded_unasked_would_show():
    format = WEIGHTS["zero points, rounded"]
    spec = spec_of(format, "gfx950", preshuffle=True)
    with pytest.raises(AssertionError, match="Mismatched"):
        assert_every_weight_is_read_back(format._replace(rounds=False), spec, launch_packed)


@pytest.mark.parametrize("name", WEIGHTS)
def test_scales_are_folded_only_where_that_is_exact_or_allowed(name):
    problem = state_problem(spec_of(WEIGHTS[name], "sm_90a"))
    is_folded = any(it.tensor == "b_scale" for _, it in problem.scaled("by widening"))
    assert is_folded == (WEIGHTS[name].rounds or name in ("mxfp4", "nvfp4, bf16", "nvfp4, f16"))
    assert not (is_folded and problem.promotion_depth)


@pytest.mark.parametrize("packed", [False, True], ids=["as stored", "preshuffled"])
@pytest.mark.parametrize("format", ["w4a16_int4", "w4a16_zero"])
def test_4_bit_experts(format, packed):
    spec = small("sm_90a", format, preshuffle=packed, epilogue=EVERY_STEP, **EXPERTS)
    assert_layer_verifies(spec)


def test_blackwells_ring_of_widened_weights_wraps():
    assert_rings_wrap(small("sm_100a", "w4a16_zero", cluster=[2, 1]))


@pytest.mark.parametrize(
    ("k", "group_size", "packed"), [(10944, 64, True), (7392, 32, False), (7392, 128, True)]
)
def test_k_ends_inside_a_tile_or_a_group_of_scales(k, group_size, packed):
    spec = int4(group_size, preshuffle=packed, tile=[8, 128, 128])
    assert_passes(build(spec), [Case((1, 128, k))])


def test_an_infinite_last_scale_meets_no_padding():
    spec = int4(32)
    a, out = np.ones((1, 96), numpy_dtype("bf16")), np.zeros((1, 8), numpy_dtype("bf16"))
    ones, b_scale = np.full((8, 48), 0x99, np.uint8), np.array([[1, 1, np.inf]] * 8, a.dtype)
    simulated(spec)[0](a, ones, out, b_scale=b_scale)
    assert (out == np.inf).all()


def test_sixteen_warps_widen_in_shorter_rounds():
    """The first release took this schedule, which whole rounds would not fit."""
    spec = small("sm_90a", "w4a16_mxfp4_folded", tile=[64, 256, 256], warps=[2, 8], stages=2)
    assert_passes(build(spec), [Case((40, 256, 512))])
