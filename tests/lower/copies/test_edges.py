"""Short boxes: an operand's last rows load with almost no zeros, and the results are the same."""

from functools import partial

import numpy as np
import pytest

from kcc.build import Job
from kcc.lower.copies import edges
from kcc.sim import tensor_map
from kcc.verification import Case, run_cases
from kcc.verification.cases import Tiling
from kcc.verification.operands import make_operands
from tests.support.artifacts import build, build_afresh, simulated
from tests.support.checks import assert_exact
from tests.support.hopper import hopper, split
from tests.support.reference import ALL
from tests.support.specs import small

TILE = [64, 48, 64]
in_f32 = partial(hopper, out="f32")
"""So that the size of an element tells a store from a load."""
SPECS = {
    "alone": in_f32(tile=TILE, early_trips=1),
    "B multicast": in_f32(tile=TILE, cluster=[2, 1]),
    "A multicast": in_f32(tile=TILE, cluster=[1, 2]),
    "both multicast": in_f32(tile=TILE, cluster=[2, 2]),
    "four shares": in_f32(tile=[64, 96, 64], cluster=[4, 1]),
    "swapped": in_f32(tile=[48, 64, 64], swap=True, cluster=[1, 2]),
    "two panels": in_f32(tile=[64, 48, 128]),
    "split": in_f32(tile=TILE, cluster=[2, 1], **split(3)),
    "ping-pong": in_f32(tile=TILE, ping_pong=True),
    "promoted": in_f32("fp8_blockwise", tile=[64, 48, 128], cluster=[1, 2]),
    "widened": in_f32("w4a16_int4", tile=[24, 64, 128], cluster=[2, 1]),
    "widened and packed": in_f32("w4a16_int4", tile=[24, 128, 128], preshuffle=True),
    "batch": in_f32(tile=TILE, shape={"batch": 2}, cluster=[1, 2]),
}


@pytest.fixture
def rows_beyond(monkeypatch):
    """For each box of A or B that TMA loads, how many of its rows lie beyond the tensor."""
    found, box_rows = [], tensor_map.box_rows

    def recording(view, corner):
        if view.element_bytes < 4 and view.box[0] * view.element_bytes >= 32:
            found.append(min(max(corner[1] + view.box[1] - view.extents[1], 0), view.box[1]))
        return box_rows(view, corner)

    monkeypatch.setattr(tensor_map, "box_rows", recording)
    return found


def edge_cases(artifact):
    """A sliver past one span, so that other boxes lie wholly outside; then an edge in each last
    box. One cluster takes every tile, so a short box lands on what a whole one has left."""
    manifest = artifact.manifest
    tiling = Tiling.of(manifest, manifest.routes[0])
    (m, n, k), step = tiling.span, manifest.sizes[1].multiple
    shapes = (m + 1, n + step, k * tiling.split_k), (m - 11, n - 9 * step, 3 * k)
    return [Case(shape, route=0, tiles_each=4) for shape in shapes]


def with_short_boxes(spec):
    ir = Job(spec).emit("ir")
    return "".join(name for name in "ab" if f"%{name}_short_map" in ir)


@pytest.mark.parametrize("name", SPECS)
def test_results_are_exact_and_no_box_has_eight_rows_of_zeros(name, rows_beyond):
    artifact = build(SPECS[name])
    assert_exact(artifact, edge_cases(artifact))
    assert 0 < max(rows_beyond) < 8


def test_whole_boxes_would_have_them(monkeypatch, rows_beyond):
    monkeypatch.setattr(edges, "_FEW_ROWS", 256)
    artifact = build_afresh(SPECS["alone"])
    assert_exact(artifact, edge_cases(artifact))
    assert max(rows_beyond) == 63


def test_every_height_of_the_last_box(rows_beyond):
    artifact = build(SPECS["A multicast"])
    assert_exact(artifact, [Case((m, 96 - m, 8)) for m in (7, 8, 9, 24, 31, 32, 33, 57, 64)])
    assert max(rows_beyond) == 7


def test_a_barrier_that_expects_whole_boxes_never_completes(monkeypatch):
    def lacking_nothing(*given):
        return edges.share_of(*given)._replace(missing_rows=0)

    monkeypatch.setattr("kcc.lower.copies.tma.share_of", lacking_nothing)
    artifact = build_afresh(SPECS["alone"])
    whole, ragged = run_cases(artifact, [Case((64, 48, 8)), Case((56, 48, 8))]).outcomes
    assert whole.ok and "deadlock" in ragged.hazards[0]


def test_the_loader_sizes_a_box_anew_for_each_call():
    """The address and the strides stay as they were, and the loader remembers maps."""
    spec = SPECS["alone"]
    operands = make_operands(spec.canonical(), (60, 48, 8))
    op, arguments = simulated(spec)[0], operands.arguments()
    for m in 60, 20, 60:
        out = np.full((m, 48), np.nan, np.float32)
        op(arguments["a"][:m], arguments["b"], out)
        assert np.array_equal(out, operands.expected(*ALL)[:m])


@pytest.mark.parametrize(
    ("keys", "operands"),
    [
        ({}, "ab"),
        ({"shape": {"n": 100}}, "ab"),
        ({"shape": {"n": 90}}, "a"),
        ({"shape": {"m": 128, "n": 96}}, ""),
        ({"tile": [64, 16, 64]}, "a"),
        ({"layout": "kn", "tile": [64, 64, 64]}, "a"),
        ({"epilogue": {"gated": True}, "tile": [64, 64, 64]}, "a"),
        ({"shape": {"groups": 3}}, "b"),
        ({"gather": True}, "b"),
    ],
    ids=str,
)
def test_an_operand_has_one_only_if_it_needs_it_and_the_loader_can_size_it(keys, operands):
    assert with_short_boxes(hopper(**{"tile": TILE} | keys)) == operands


def test_a_fixed_size_that_leaves_a_whole_workgroup_outside(rows_beyond):
    artifact = build(in_f32(tile=TILE, cluster=[2, 2], shape={"m": 64, "n": 48}))
    assert_exact(artifact, [Case((64, 48, 192))])
    assert max(rows_beyond) == 0


def test_other_cards_have_none():
    assert with_short_boxes(small("sm_100a")) == ""
