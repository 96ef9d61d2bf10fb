"""Schedules are chosen well, and a key that is given is obeyed."""

import re
from functools import cache

import pytest

from kcc.expression import evaluate
from kcc.lower.launch.routes import route
from kcc.lower.search.cost import Cost
from kcc.lower.search.planner import MAX_KERNELS, choose_plans
from kcc.lower.skeleton import stages
from tests.support.specs import TARGETS, dense


@pytest.mark.parametrize("target", TARGETS)
def test_an_open_shape_gets_several_kernels_and_a_fixed_one_gets_one(target):
    """Beside those there may be one more, if all of them need a cluster."""

    def count(plans):
        *others, last = [plan.tiling.cluster_size for plan in plans]
        return len(plans) - (bool(others) and min(others) > last == 1)

    assert 1 < count(choose_plans(dense(target))) <= MAX_KERNELS
    assert count(choose_plans(dense(target, shape={"m": 512, "n": 4096, "k": 4096}))) == 1


@pytest.mark.parametrize(
    ("target", "keys"),
    [
        ("sm_90a", {"shape": {"m": [1, 64], "n": 1024, "k": 8192}}),
        ("sm_90a", {"shape": {"m": 4, "n": 2048, "k": 12288}, "reduction": "cluster"}),
        ("sm_90a", {"tile": [128, 256, 64]}),
        ("sm_100a", {"shape": {"m": 4096, "n": 4096, "k": 4096}}),
        ("sm_100a", {"tile": [128, 256, 64]}),
    ],
)
def test_a_kernel_is_kept_that_needs_no_cluster_and_no_workspace(target, keys):
    *others, last = choose_plans(dense(target, **keys))
    assert (last.tiling.cluster_size, len(stages(last))) == (1, 1)
    assert bool(others) != ("tile" in keys)
    assert all(plan.tiling.cluster_size > 1 for plan in others)


@pytest.mark.parametrize(
    ("target", "pins"),
    [
        ("sm_90a", {"cluster": [2, 1]}),
        ("sm_90a", {"split_k": 2, "reduction": "cluster"}),
        ("sm_100a", {"pair": True}),
    ],
)
def test_unless_the_spec_pins_a_cluster(target, pins):
    plans = choose_plans(dense(target, shape={"m": 512, "n": 4096, "k": 4096}, **pins))
    assert all(plan.tiling.cluster_size > 1 for plan in plans)


@pytest.mark.parametrize("target", TARGETS)
def test_larger_problems_get_larger_tiles(target):
    def area(side):
        plan, *_ = choose_plans(dense(target, shape=dict.fromkeys("mnk", side)))
        return plan.schedule.tile[0] * plan.schedule.tile[1]

    assert area(256) < area(1024) < area(8192)


@cache
def chosen_at(m, n, k, **keys):
    plan, *_ = choose_plans(dense("sm_90a", shape={"m": m, "n": n, "k": k}, **keys))
    return plan


def test_few_rows_and_a_long_k_get_a_swap_and_a_split_but_no_workspace():
    plan = chosen_at(4, 2048, 12288)
    assert plan.tiling.swapped and plan.tiling.cluster_chunks > 1 and len(stages(plan)) == 1


def test_a_short_k_hides_its_epilogue_by_taking_turns():
    assert chosen_at(4096, 16384, 512).tiling.turns == 2


@pytest.mark.parametrize(
    "pins", [{"swap": False}, {"split_k": 1}, {"reduction": "ordered"}, {"stages": 2}]
)
def test_a_given_key_rules_out_the_families_that_would_change_it(pins):
    assert pins.items() <= chosen_at(4, 2048, 12288, **pins).as_spec().items()


@pytest.mark.parametrize("pins", [{"reduction": "cluster"}, {"swap": True}, {"pair": False}])
def test_a_key_that_agrees_with_the_choice_changes_nothing(pins):
    assert chosen_at(4, 2048, 12288, **pins).schedule == chosen_at(4, 2048, 12288).schedule


def test_a_given_split_goes_through_the_workspace():
    assert route(chosen_at(4, 2048, 12288, split_k=4), ["matmul", "reduce"]).workspace_bytes


def test_the_largest_fixed_sizes_leave_the_cost_within_64_bits():
    cost = route(chosen_at(*[2**31 - 2**16] * 3, tile=(128, 128, 64)), ["symbol"]).cost
    assert max(map(int, re.findall(r"\d+", str(cost)))) < 2**63


@pytest.mark.parametrize("target", TARGETS)
def test_the_loader_ranks_kernels_as_the_planner_does(target):
    sizes = {"m": 300, "n": 4104, "k": 4072, "units": 78}
    for plan in choose_plans(dense(target)):
        assert evaluate(route(plan, ["symbol"]).cost, sizes) == Cost(plan).cycles(**sizes)


@pytest.mark.parametrize(
    ("target", "pins"),
    [
        ("sm_90a", {"tile": [128, 96, 32], "warps": [4, 2], "cluster": [2, 2], "stages": 3}),
        ("sm_90a", {"stages": 5, "wait_hint": 0}),
        ("sm_90a", {"warps": [4, 1], "cluster": [1, 2]}),
        ("gfx942", {"load": "dma", "swizzle": False, "prefetch": 1}),
        ("gfx950", {"tile": [128, 96, 64], "partitions": [2, 1], "stages": 3, "cluster": [1, 1]}),
        ("gfx950", {"stages": 1, "load": "register"}),
    ],
)
def test_given_keys_are_obeyed(target, pins):
    plans = choose_plans(dense(target, **pins))
    assert all(pins.items() <= plan.as_spec().items() for plan in plans)
    assert len(plans) == 1 or "tile" not in pins
