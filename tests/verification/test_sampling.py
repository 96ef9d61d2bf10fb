"""A sample of a split has every tile that the kernel which finishes it needs for one result."""

import pytest

from kcc.verification import Case, run_cases
from kcc.verification.sampling import dealt_evenly_to
from tests.support.artifacts import build
from tests.support.hopper import ROPE
from tests.support.specs import changed, dense

WIDE_BLOCKS = {"out": {"dtype": "int8", "scale": {"block": [1, 128]}}}


@pytest.mark.parametrize("target", ["sm_86", "sm_90a", "gfx950"])
@pytest.mark.parametrize(("tables", "tiles"), [(ROPE, 2), (WIDE_BLOCKS, 4)], ids=["rope", "blocks"])
def test_a_sample_takes_whole_runs_of_narrow_tiles(target, tables, tiles):
    spec = changed(dense(target, tile=[64, 32, 64], split_k=2), **tables)
    case = Case((70, 640, 128), route=0, most_effort=0)
    (outcome,) = run_cases(build(spec), [case]).outcomes
    assert not outcome.failed, outcome.faults
    assert outcome.sample == (2 * tiles, 80)


def test_runs_that_a_sample_cannot_find_do_not_look_like_a_wrong_kernel():
    spec = changed(dense("sm_86", tile=[64, 32, 64], split_k=2), **WIDE_BLOCKS)
    (outcome,) = run_cases(build(spec), [Case((1100, 128, 128), route=0, most_effort=0)]).outcomes
    assert "M of at most 128" in outcome.not_run and not outcome.faults


def test_each_die_takes_one_stretch_of_the_tiles():
    assert [dealt_evenly_to(tile, 11) for tile in range(11)] == [0, 8, 1, 9, 2, 10, 3, 4, 5, 6, 7]
    assert [dealt_evenly_to(tile, 3) for tile in range(3)] == [0, 1, 2]
