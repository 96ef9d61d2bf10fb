"""Workgroups that start early may crowd a few SMs, so a plan pays for its spare room."""

import pytest

import kcc
from bench.cases import Case, spec_of
from kcc.lower.search.cost import Cost
from kcc.lower.search.h100_constants import FITTED
from kcc.lower.search.planner import choose_plans

UNITS = 132


def plan_of(tile, chunks):
    spec = spec_of(Case("w4a16_int4", 0, 4096, 14336))
    schedule = {"tile": tile, "split_k": chunks, "reduction": "cluster"}
    return choose_plans(kcc.Spec(**spec, schedule=schedule))[0]


@pytest.mark.parametrize(
    ("tile", "chunks", "resident", "pays"),
    [([8, 64, 128], 2, 4, True), ([8, 192, 128], 4, 1, False)],
)
def test_only_a_plan_with_room_to_crowd_pays_for_it(tile, chunks, resident, pays):
    plan, shape = plan_of(tile, chunks), (1, 4096, 14336)
    spread = Cost(plan, FITTED._replace(packed_percent=0)).cycles_at(shape, UNITS)
    assert plan.warps.resident_workgroups == resident
    assert (Cost(plan).cycles_at(shape, UNITS) > 1.05 * spread) == pays
