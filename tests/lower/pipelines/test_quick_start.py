"""What a producer does before it waits, so that nothing but its copy is left to do afterwards."""

import pytest

from kcc.lower.search.planner import choose_plans
from kcc.lower.skeleton import lower
from kcc.verification import Case
from tests.support.artifacts import build
from tests.support.checks import assert_exact
from tests.support.hopper import hopper

WAIT = "grid.wait_for_previous"


def kernel_of(spec):
    (plan,) = choose_plans(spec)
    return lower(plan, "matmul")[0]


def names(block):
    return [operation.name for operation in block.walk()]


def loops_with(name, kernel):
    """Their bodies, outermost first."""
    bodies = (each.blocks[0] for each in kernel.body.walk() if each.name == "for")
    return [body for body in bodies if name in names(body)]


def test_the_first_tile_is_found_before_the_wait_for_the_previous_kernel():
    kernel = kernel_of(hopper())
    early = kernel.body.operations[: [it.name for it in kernel.body.operations].index(WAIT)]
    (search,) = (it for it in early if it.name == "if" and it.results)
    assert "div" in names(search.blocks[0])
    tiles, _ = loops_with("tensor.load", kernel)
    first, later = next(it for it in tiles.operations if it.name == "if").blocks
    assert (first.operations, first.yields) == ((), search.results) and "div" in names(later)


def test_a_groups_first_tile_is_not_since_that_kernel_may_write_the_offsets():
    order = names(kernel_of(hopper(shape={"groups": 3})).body)
    assert order.index(WAIT) < order.index("global.load")


@pytest.mark.parametrize("keys", [{"cluster": [2, 1]}, {"split_k": 2}], ids=str)
def test_each_workgroups_first_and_later_tiles_are_those_that_it_multiplies(keys):
    artifact = build(hopper(tile=[64, 16, 16], **keys))
    assert_exact(artifact, [Case((130, 40, 32), tiles_each=2)])


@pytest.mark.parametrize(
    "spec",
    [hopper("fp8_blockwise"), hopper("mxfp8", tile=[64, 64, 128])],
    ids=["spans of trips", "single trips"],
)
def test_scales_are_loaded_before_the_wait_for_their_stage_and_written_after_it(spec):
    trips = [it for it in loops_with("global.load", kernel_of(spec)) if "wgmma" not in names(it)]
    order = names(next(it for it in reversed(trips) if "mbarrier.wait" in names(it)))
    wait = order.index("mbarrier.wait")
    assert "global.load" not in order[wait:] and "shared.store" not in order[:wait]
