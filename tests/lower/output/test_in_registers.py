"""Short programs run on Hopper's sums where they lie, and give what staged rows would."""

import ml_dtypes
import numpy as np
import pytest

from kcc.lower.parts import parts_of
from kcc.lower.search.planner import choose_plans
from kcc.verification import Case
from tests.support.artifacts import build, launch_packed
from tests.support.checks import assert_layer_verifies, assert_passes
from tests.support.hopper import FP8_OUT, ROPE, hopper, split
from tests.support.specs import changed

GATE = {"activation": "silu", "gated": True}


def program(text, **inputs):
    tables = {name: {"shape": shape, "dtype": "f32"} for name, shape in inputs.items()}
    return {"epilogue": {"program": text}, "inputs": tables}


def wide(tables, width=64, **keys):
    return changed(hopper(**{"tile": [64, width, 16], "warps": [4, 1]} | keys), **tables)


def store_of(spec):
    return parts_of(choose_plans(spec)[0]).store.name


NORM = program("out = acc * rsqrt(block_sum(acc * acc, 32) + 1) * gain", gain=[32])
AT_HAND = {
    "rope": wide(ROPE, 128),
    "rope in turns, with groups": wide(ROPE, ping_pong=True, shape={"groups": 3}),
    "norm after a split": wide(NORM, **split(3)),
    "norm in two bands": wide(NORM, tile=[128, 32, 16]),
    "a lane's own pair": wide(program("x, y = split(acc, 1)\nout = join(y, x, 1)")),
    "fp8 of a gate": wide(FP8_OUT, 128, epilogue=GATE),
    "int8 by tensor": wide({"out": {"dtype": "int8", "scale": "tensor"}}, 80),
    "a batch in mxfp8": wide({"out": {"dtype": "fp8_e4m3", "scale": "mx"}}, shape={"batch": 2}),
    "an edge inside a window": wide(program("out = where(column < 40, block_max(acc, 32), acc)")),
    "an edge between tiles": wide(program("out = where(column < 64, block_max(acc, 32), acc)")),
    "an edge between warps, which is also a number": wide(
        program("late = column >= 32\nout = where(late, acc, block_max(acc, 32)) + late"),
        warps=[4, 2],
    ),
}
OUT_OF_REACH = {
    "swapped": wide(ROPE, tile=[16, 64, 16], warps=[1, 4], swap=True),
    "a window of two warps": wide(ROPE, warps=[4, 2]),
    "another lane's columns": wide(program("x, y = split(acc, 2)\nout = join(y, x, 2)")),
    "a whole matrix": wide(program("out = block_max(acc, 16) * x", x=["m", "n"])),
    "rows that are not whole chunks": wide({"out": {"dtype": "int8", "scale": "tensor"}}, 72),
    "too many inputs": wide(ROPE, tile=[256, 64, 16]),
    "too few registers": wide(ROPE, tile=[256, 128, 16], warps=[16, 1]),
    "scattered": wide(FP8_OUT, scatter=True),
}


@pytest.mark.parametrize("name", AT_HAND)
def test_a_short_program_stays_in_registers(name):
    assert store_of(AT_HAND[name]) == "store_from_registers"
    assert_layer_verifies(AT_HAND[name])


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_any_other_goes_by_rows(name):
    assert store_of(OUT_OF_REACH[name]) == "store_by_rows"


@pytest.mark.parametrize(("edge", "copies"), [(64, 2), (128, 2), (32, 1), (64.5, 1)])
def test_an_edge_between_tiles_gives_each_side_its_own_code(edge, copies):
    spec = wide(program(f"out = where(column < {edge}, block_max(acc, 32), acc)"))
    assert build(spec).assembly.count("cp.async.bulk.commit_group") == copies


@pytest.mark.parametrize("trips", [1, 4, 5, 8, 9])
def test_each_team_loads_its_rows_before_k_ends(trips):
    spec = wide(ROPE, tile=[128, 64, 16], warps=[8, 1])
    assert_passes(build(spec), [Case((130, 128, 16 * trips))])


@pytest.mark.parametrize(("block", "shuffles"), [(16, 4), (32, 5), (64, 8), (128, 14)])
def test_a_block_is_summed_in_the_same_order_either_way(block, shuffles):
    text = f"out = block_sum(acc * gain, {block})"
    tables = program(text, gain=[block]) | {"out": {"dtype": "f32"}}
    random, results = np.random.default_rng(0), {}
    a, b = (random.integers(-9, 9, (rows, 16)).astype(ml_dtypes.bfloat16) for rows in (5, block))
    gain = random.normal(size=block).astype(np.float32)
    for spec in wide(tables, block), wide(tables, block, warps=[4, 2]):
        out = results[store_of(spec)] = np.zeros((5, block), np.float32)
        launch_packed(spec, {"a": a, "b": b, "out": out, "gain": gain})
    assert np.array_equal(results["store_from_registers"], results["store_by_rows"])
    assert results["store_by_rows"].all()
    assembly = build(wide(tables, block)).assembly
    assert assembly.count("shfl.sync") == 2 * shuffles + 3  # Two rows; and the set-up has three.
