"""A warpgroup's tile is stored in large pieces and a rest, whatever multiple of 8 its side is."""

import pytest

from kcc.lower.output.staging import pieces_of
from kcc.lower.search.planner import choose_plans
from tests.support.artifacts import build
from tests.support.checks import assert_layer_verifies
from tests.support.hopper import hopper, split

ENDINGS = {
    "plain": {},
    "residual": {"epilogue": {"bias": True, "residual": True}},
    "gate": {"epilogue": {"activation": "silu", "gated": True}},
    "f32": {"out": "f32"},
    "ordered split": {"split_k": 2},
}


def swapped(height, **keys):
    return hopper(tile=[height, 64, 16], swap=True, warps=[1, 4], **keys)


def wide(width, **keys):
    """A gate gives a column for two rows of B."""
    rows = width * (1 + keys.get("epilogue", {}).get("gated", False))
    return hopper(tile=[64, rows, 16], warps=[4, 1], **keys)


def piece_sides(spec):
    """In rows and bytes."""
    (plan,) = choose_plans(spec)
    return [(it.tile.rows, it.tile.row_bytes) for it in pieces_of(plan.tiling, plan.memory.staging)]


@pytest.mark.parametrize(
    ("spec", "sides"),
    [
        (wide(72), [(16, 128), (16, 16)]),
        (wide(184), [(16, 128), (16, 128), (16, 112)]),
        (wide(56), [(16, 64), (16, 48)]),
        (wide(72, out="f32"), [(16, 128), (16, 128), (16, 32)]),
        (swapped(40), [(40, 32)]),
        (swapped(136), [(64, 32), (64, 32), (8, 32)]),
        (swapped(40, out="f32"), [(32, 64), (8, 64)]),
    ],
)
def test_an_odd_side_does_not_make_every_piece_small(spec, sides):
    assert piece_sides(spec) == sides


@pytest.mark.parametrize(
    ("height", "ending"),
    [(40, "plain"), (200, "plain"), (88, "residual"), (136, "f32"), (72, "ordered split")],
)
def test_a_swapped_height(height, ending):
    assert_layer_verifies(swapped(height, **ENDINGS[ending]))


def test_a_swapped_height_with_a_gate_and_two_bands():
    assert_layer_verifies(hopper(tile=[136, 128, 16], swap=True, warps=[1, 4], **ENDINGS["gate"]))


@pytest.mark.parametrize(
    ("width", "ending"),
    [(184, "plain"), (72, "residual"), (72, "gate"), (56, "f32"), (88, "ordered split")],
)
def test_a_width(width, ending):
    assert_layer_verifies(wide(width, **ENDINGS[ending]))


@pytest.mark.parametrize(
    "spec",
    [
        hopper(tile=[128, 72, 16], warps=[4, 1], shape={"groups": 3}),
        hopper(tile=[64, 144, 16], warps=[4, 2], **split(3)),
        hopper(tile=[144, 64, 16], swap=True, warps=[2, 4], shape={"batch": 2}),
    ],
    ids=["two bands of a group", "two teams and a split", "two teams of a batch"],
)
def test_a_rest_in_each_run_of_a_warps_results(spec):
    assert_layer_verifies(spec)


def test_a_swapped_tile_is_transposed_by_stmatrix():
    assert "stmatrix.sync.aligned.m8n8.x4.trans" in build(swapped(40)).assembly
    assert ".trans" not in build(wide(184)).assembly


@pytest.mark.parametrize(("stages", "pieces"), [(3, 4), (4, 1)])
def test_a_buffer_takes_a_whole_tile_only_where_the_ring_leaves_room(stages, pieces):
    (plan,) = choose_plans(hopper(tile=[128, 256, 64], stages=stages))
    assert plan.memory.staging.pieces == pieces


def test_a_whole_tile_of_a_group_is_stored_at_once():
    spec = hopper(tile=[128, 136, 16], warps=[8, 1], shape={"groups": 3})
    assert choose_plans(spec)[0].memory.staging.pieces == 3
    assert_layer_verifies(spec)
