"""A sample leaves out only the clusters that would repeat others."""

import re
from dataclasses import replace

import pytest

from kcc.verification import Case, choose_cases, run_cases
from kcc.verification.cases import Tiling
from kcc.verification.kinds import Kinds
from kcc.verification.trial import Trial
from tests.support.artifacts import build
from tests.support.specs import changed, dense

SMALL = {"tile": [64, 16, 32], "cluster": [1, 1], "stages": 2}
PLAIN = {"b": {"dtype": "bf16"}}


def thinned(spec, shape, width=16, groups=0, **keys):
    """The first row and column of each tile that is kept, of them all."""
    tiling = Tiling((64, width, 32), (1, 1), 2, 1, "ordered", False, groups, 0)
    kinds, teams = Kinds(spec, tiling, case := Case(shape, **keys)), tiling.spans(case)
    places = kinds.places(kinds.thinned(range(teams), teams), teams)
    return {(row, column * width) for row, column in places}


def test_each_row_side_and_size_is_kept():
    assert thinned(PLAIN, (128, 160, 32)) == {(0, 0), (64, 0), (0, 16), (0, 144)}
    assert thinned(PLAIN, (125, 155, 32)) == {(0, 0), (64, 0), (0, 16), (0, 144), (64, 144)}


def test_each_group_is_kept():
    places = thinned(PLAIN, (80, 160, 32), groups=4, offsets=(5, 5, 10, 80))
    assert {row for row, _ in places} == {0, 5, 10, 74}


def test_each_way_to_straddle_a_block_of_scales_is_kept():
    spec = {"b": {"dtype": "fp8_e4m3", "scale": {"block": [128, 128], "dtype": "f32"}}}
    columns = [column for _, column in thinned(spec, (64, 4480, 32), width=112)]
    assert {each % 128 for each in columns} == set(range(0, 128, 16)) and len(columns) == 9


def test_each_side_of_a_threshold_is_kept():
    spec = {**PLAIN, "epilogue": {"program": "out = where(column < 200, acc, -acc)"}}
    assert {column for _, column in thinned(spec, (64, 640, 32))} == {0, 16, 192, 208, 624}


def test_tiles_that_lie_elsewhere_are_not_trusted(monkeypatch):
    artifact, case = build(dense("sm_90a", **SMALL)), Case((128, 1001, 64), most_effort=2**25)
    full, thin = run_cases(artifact, [case, replace(case, by_kinds=True)]).outcomes
    assert full.ok and thin.ok and thin.sample[0] < full.sample[0]
    monkeypatch.setattr(Kinds, "places", lambda *_: {(0, 1000)})
    assert run_cases(artifact, [thin.case]).outcomes[0].sample == full.sample


@pytest.mark.parametrize("purpose", ["no group has rows", "ragged edges"])
def test_few_idle_clusters_of_a_batch_still_show_a_count_that_is_ignored(purpose):
    artifact = build(dense("sm_90a", shape={"batch": 16, "n": 64, "k": 32}, **SMALL))
    (case,) = (each for each in choose_cases(artifact.manifest) if each.purpose == purpose)
    (right,) = run_cases(artifact, [case]).outcomes
    busy = Tiling.of(artifact.manifest, artifact.manifest.routes[0]).spans(case)
    assert right.ok and right.sample[0] == busy + 2 < right.sample[1]
    ignoring = re.sub(r"ld\.global\.b32\s+(%r\d+),.*", r"mov.b32 \1, 3;", artifact.assembly)
    assert run_cases(replace(artifact, assembly=ignoring), [case]).failed


def test_one_case_of_a_large_layer_still_has_an_unusual_gain(monkeypatch):
    monkeypatch.setattr("kcc.verification.cases.CHOSEN_EFFORT", 2**25)
    spec = dense("sm_90a", shape={"n": 4096, "k": 512}, **SMALL)
    artifact = build(changed(spec, a={"norm": {"eps": 1e-5}}))
    twice = replace(artifact.manifest, routes=artifact.manifest.routes * 2)
    artifact = replace(artifact, manifest=twice)
    ragged = [each for each in choose_cases(twice) if each.purpose == "ragged edges"]
    gains = [Trial(artifact, each, "sim", 4).buffers["a_gain"].view.dtype for each in ragged]
    assert sorted(each.name for each in gains) == ["bfloat16", "float32"]
