"""Which calls are chosen, and how a large one is sampled."""

import re
from dataclasses import replace

import pytest

from kcc.manifest import Requirement
from kcc.runtime.op import Op
from kcc.sim.ptx import tma
from kcc.verification import Case, Layout, choose_cases, run_cases, verify
from kcc.verification.cases import Tiling
from kcc.verification.sampling import Sample
from tests.support.artifacts import build
from tests.support.specs import dense, formatted

SMALL = {"tile": [64, 16, 32], "cluster": [1, 1], "stages": 2}


def shapes(artifact):
    return {case.purpose: case.shape for case in choose_cases(artifact.manifest)}


def with_routes(artifact, *routes):
    return replace(artifact, manifest=replace(artifact.manifest, routes=routes))


@pytest.mark.parametrize(
    "ranges",
    [
        {"m": 1, "n": 1, "k": 8},
        {"m": [1, 5], "n": [100, 101], "k": [9, 23]},
        {"m": [0, 16], "k": [1000, 1001]},
    ],
    ids=str,
)
def test_narrow_ranges_are_kept_to(ranges):
    report = verify(build(dense("sm_90a", shape=ranges, **SMALL)))
    assert report.outcomes and report.failures == []


def test_edges_stay_ragged_in_a_range_that_starts_high():
    found = shapes(build(dense("sm_90a", shape={"m": [1024, 4096], "k": [256, 512]}, **SMALL)))
    assert found["ragged edges"] == (1024 + 3, 16 + 5, 256 + 1)
    assert found["whole tiles, rounded"] == (1024, 16, 256)


def test_a_persistent_workgroup_gets_several_tiles(monkeypatch):
    artifact, drivers, initialise = build(dense("sm_90a", **SMALL)), [], Op.__init__
    monkeypatch.setattr(Op, "__init__", lambda *it: (drivers.append(it[2]), initialise(*it))[1])
    for tiles_each, workgroups in (1, 6), (3, 2):
        assert run_cases(artifact, [Case((129, 24, 8), tiles_each=tiles_each)]).ok
        assert drivers[-1].launches[0].grid == (workgroups, 1, 1)


def test_a_route_need_not_take_every_case_but_must_take_one():
    artifact = build(dense("sm_90a", **SMALL))
    narrow, never = (
        replace(artifact.manifest.routes[0], requirements=(Requirement(("le", "m", most), "few"),))
        for most in (64, 0)
    )
    report = verify(with_routes(artifact, narrow))
    assert report.ok and {each.case.shape[0] for each in report.outcomes} == {1, 63, 64}
    assert "can serve this call: few" in verify(with_routes(artifact, narrow, never)).failures[0]


def without_stores(artifact, which=r"st\.global|cp\.async\.bulk\.tensor\.2d\.global"):
    return re.sub(rf"(?m)^\s*({which}).*", "", artifact.assembly)


@pytest.mark.parametrize(("target", "tile"), [("sm_90a", [64, 16, 32]), ("gfx950", [32, 32, 64])])
def test_a_large_spec_is_sampled_and_says_so(monkeypatch, target, tile):
    monkeypatch.setattr("kcc.verification.cases.CHOSEN_EFFORT", 2**25)
    report = verify(build(dense(target, shape={"n": 4100, "k": 512}, tile=tile)))
    assert report.failures == []
    count = 3 if target == "sm_90a" else 2
    assert f"In {count} of the cases, only a sample of the workgroups ran" in report.evidence
    for case in report.to_json()["cases"]:
        assert 0 < case["sample"]["workgroups"] < case["sample"]["of"] / 10


def test_a_sample_shows_unwritten_elements_and_unwritten_tiles():
    artifact = build(dense("sm_90a", **SMALL))
    case = Case((128, 1001, 64), most_effort=2**23)
    for assembly, message in (
        (without_stores(artifact, r"st\.global\.b16.*\+4\]|st\.global\.v4"), "never written"),
        (without_stores(artifact), "the sample should have written"),
    ):
        report = run_cases(replace(artifact, assembly=assembly), [case])
        assert report.outcomes[0].sample and message in report.failures[0]


@pytest.mark.parametrize("reduction", ["ordered", "atomic"])
@pytest.mark.parametrize(("target", "tile"), [("sm_90a", [64, 16, 32]), ("gfx950", [32, 32, 64])])
def test_a_sample_takes_all_the_chunks_of_a_tile(target, tile, reduction):
    artifact = build(dense(target, tile=tile, split_k=4, reduction=reduction))
    # The second has fewer trips than chunks.
    cases = [Case((70, 330, trips * tile[2]), tiles_each=2, most_effort=2**24) for trips in (9, 3)]
    report = run_cases(artifact, cases)
    assert report.failures == []
    for outcome in report.outcomes:
        assert outcome.sample and len(outcome.kernels) == 1 + (reduction == "ordered")


def test_the_rules_of_fp8_by_fp4_on_blackwell_are_kept_to():
    artifact = build(formatted("sm_100a", "a8w4_ptpc", tile=[128, 32, 128], cluster=[1, 1]))
    assert {k % 128 for _, _, k in shapes(artifact).values()} == {0}
    assert run_cases(artifact, [Case((3, 5, 384), layout=Layout.GAPS)]).failures == []


def wide_layer():
    return build(dense("sm_90a", shape={"n": 16 * 20 - 8, "k": 64}, **SMALL))


def test_only_one_case_runs_every_column_of_a_wide_layer():
    report = verify(wide_layer())
    assert report.failures == []
    assert {each.case.purpose: each.sample for each in report.outcomes} == {
        "whole tiles, rounded": None,
        "ragged edges": (2 * 3, 2 * 20),
        "K wraps the ring": (2, 20),
        "several tiles": (2 * 3, 20),
        "smallest": (2, 20),
        "order of tiles": None,
    }


def test_a_sample_that_misses_an_edge_is_not_trusted(monkeypatch):
    monkeypatch.setattr(Sample, "_tiles_of_columns", lambda self: range(6))
    (case,) = (it for it in choose_cases(wide_layer().manifest) if it.purpose == "ragged edges")
    (outcome,) = run_cases(wide_layer(), [case]).outcomes
    assert outcome.ok and outcome.sample is None and outcome.case == case


@pytest.mark.parametrize("shape", [{}, {"n": 4096 - 24, "k": 64}], ids=["open", "sampled"])
def test_each_share_of_a_box_is_tried_short_beside_a_whole_one_and_outside(monkeypatch, shape):
    monkeypatch.setattr("kcc.verification.cases.CHOSEN_EFFORT", 2**25)
    artifact = build(dense("sm_90a", shape=shape, tile=[64, 64, 64], cluster=[1, 2], stages=2))
    loads, find = set(), tma._box

    def spy(warp, lane, tensor, *, store):
        box = find(warp, lane, tensor, store=store)
        if not store and box.view.extents[1] == case.shape[0] != case.shape[1]:
            loads.add((warp.workgroup.rank, box.shape[0] < 32))
        return box

    monkeypatch.setattr(tma, "_box", spy)
    found = []
    for case in choose_cases(artifact.manifest):
        loads.clear()
        assert run_cases(artifact, [case]).failures == []
        found.append(set(loads))
    assert {(0, False), (1, True)} in found  # The second share is short.
    assert any((0, True) in each for each in found)  # The first is, so the second lies outside.


@pytest.mark.parametrize("groups", [{"groups": 2}, {"groups": 8, "n": 512}, {"batch": 4}], ids=str)
def test_groups_end_on_each_side_of_a_band_that_may_be_skipped(groups):
    artifact = build(dense("sm_90a", shape=groups, tile=[256, 32, 32], cluster=[1, 1], stages=2))
    cases = [each for each in choose_cases(artifact.manifest) if each.purpose == "empty bands"]
    tiling = Tiling.of(artifact.manifest, artifact.manifest.routes[0])
    assert {len(rows) for it in cases for rows in tiling.rows(it)} - {0} == {65, 129, 192, 193}
    assert run_cases(artifact, cases).failures == []
