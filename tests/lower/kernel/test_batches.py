"""Batched matmuls, whatever their counts hold and however their matrices lie."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kcc.verification import Case, choose_cases, run_cases
from kcc.verification.operands import make_operands
from kcc.verification.trial import Trial
from tests.support.arrays import UNTOUCHED, spread_out
from tests.support.artifacts import build, miswired, simulated
from tests.support.batches import BATCH, assert_batch_verifies, batched
from tests.support.checks import assert_passes
from tests.support.pairwise import each_pair
from tests.support.reference import ALL
from tests.support.specs import changed

targets = pytest.mark.parametrize("target", ["sm_90a", "gfx950"])
M, N, K = 5, 16, 32


def scaled_layer(target):
    return batched(target, "fp8_ptpc", "linear")


def integers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(bfloat16)


def einsum(axes, a, b):
    return np.einsum(axes, a.astype("f4"), b.astype("f4"))


@each_pair(
    target=["sm_90a", "sm_100a", "gfx950"],
    format=["f16", "fp8_blockwise"],
    epilogue=["gated", "program"],
    split=["whole", "ordered"],
)
def test_each_feature_gains_the_axis(target, format, epilogue, split):
    assert_batch_verifies(batched(target, format, epilogue, split))


@targets
def test_heads_in_transposed_views_match_einsum(target):
    a, b, out = integers(70, BATCH, K), integers(BATCH, N, K), np.zeros((70, BATCH, N), bfloat16)
    simulated(batched(target))[0](a.swapaxes(0, 1), b, out.swapaxes(0, 1))
    assert np.array_equal(out, einsum("mhk,hnk->mhn", a, b))


@targets
def test_a_stride_of_zero_shares_an_operand(target):
    op, out = simulated(batched(target))[0], np.zeros((BATCH, M, N), bfloat16)
    a, b = integers(BATCH, M, K), integers(BATCH, N, K)
    op(a, np.broadcast_to(b[1], b.shape), out)
    assert np.array_equal(out, einsum("hmk,nk->hmn", a, b[1]))
    op(np.broadcast_to(a[2], a.shape), b, out)
    assert np.array_equal(out, einsum("mk,hnk->hmn", a[2], b))


@targets
def test_only_the_batch_stride_of_out_is_misaligned(target):
    a, b = integers(BATCH, 64, K), integers(BATCH, 64, K)
    frame = np.full((BATCH, 64 * 64 + 1), UNTOUCHED, bfloat16)
    out = frame[:, :-1].reshape(BATCH, 64, 64)
    simulated(batched(target))[0](a, b, out)
    assert np.array_equal(out, einsum("hmk,hnk->hmn", a, b)) and (frame[:, -1] == UNTOUCHED).all()


@targets
def test_one_binding_follows_new_counts_whatever_the_dead_rows_hold(target):
    m, counts = 70, np.zeros(BATCH, np.int64)
    values, b = integers(BATCH, m, K), integers(BATCH, N, K)
    a, out = values.copy(), np.empty((BATCH, m, N), bfloat16)
    launch = simulated(batched(target))[0].bind(a, b, out, counts=counts)
    for given in (1, 0, 65), (-(2**63), 0, 1 - 2**32), (m + 1, 2**32 + 1, 64):
        is_live = np.arange(m)[:, None] < np.reshape(given, (BATCH, 1, 1))
        counts[:], a[:], out[:] = given, np.where(is_live, values, np.nan), UNTOUCHED
        launch()
        assert np.array_equal(out, np.where(is_live, einsum("hmk,hnk->hmn", values, b), UNTOUCHED))


@targets
def test_every_tensor_may_stride_beyond_4_gib(target):
    spec = scaled_layer(target)
    operands = make_operands(spec.canonical(), (M, N, K))
    given = operands.arguments() | {"out": np.zeros(operands.out_shape, operands.out)}
    far = {name: spread_out(array) for name, array in given.items()}
    simulated(spec)[0](**far)
    assert np.array_equal(far["out"].reshape(-1, N), operands.expected(*ALL))


def test_the_cases_try_no_counts_hostile_counts_and_transposed_views():
    artifact = build(scaled_layer("gfx950"))
    cases = {case.purpose: case for case in choose_cases(artifact.manifest)}
    hostile, long, views = (
        cases[it] for it in ("hostile counts", "int64 counts", "transposed views")
    )
    assert min(hostile.counts) < 0 and max(hostile.counts) > hostile.shape[0]
    assert Trial(artifact, long, "sim", 4).buffers["counts"].view.dtype == np.int64
    buffers = Trial(artifact, views, "sim", 4).buffers
    assert "counts" not in buffers
    for name in "a", "b", "out", "a_scale":
        assert buffers[name].view.swapaxes(0, 1).flags.c_contiguous, name
    assert_passes(artifact, [hostile, long, views])


@pytest.mark.parametrize("name", ["a", "b", "out", "a_scale", "b_scale", "bias", "residual"])
def test_the_verifier_shows_a_wrong_batch_stride(name):
    artifact = miswired(build(scaled_layer("gfx950")), f"{name}.stride0", 0)
    (outcome,) = run_cases(artifact, [Case((M, N, K), counts=(0, M, 0))]).outcomes
    assert "results are wrong: out[1, " in outcome.faults[0]


def test_the_verifier_shows_a_row_written_past_a_count_in_every_result():
    artifact = build(batched("gfx950", "f16", "program"))
    case = Case((M, 64, K), counts=(M, M - 2, M))
    (outcome,) = run_cases(miswired(artifact, "counts.address", 0), [case]).outcomes
    assert set(outcome.faults) == {
        f"2 rows of {name} past a count were written"
        for name in ("out", "squares", "coarse", "coarse_scale")
    }


@pytest.mark.parametrize("name", ["a_scale", "out_scale"])
def test_the_verifier_shows_another_matrix_s_scale(name):
    spec = batched("gfx950", "fp8_tensor", "out by tensor", a="prepared")
    artifact, cases = build(spec), [Case((2, N, K))]
    assert_passes(artifact, cases)
    (failure,) = run_cases(miswired(artifact, f"{name}.stride0", 0), cases).failures
    assert "results are wrong: out[1, " in failure


@pytest.mark.parametrize("counts", [None, (65, 0, 3)], ids=str)
def test_a_sample_in_panels_follows_the_batch(monkeypatch, counts):
    monkeypatch.setattr("kcc.verification.trial._MOST_WHOLE_VALUES", 0)
    artifact = build(scaled_layer("gfx950"))
    case = Case((70, 200, 128), most_effort=2**23, counts=counts, transposed=True)
    (right,) = run_cases(artifact, [case]).outcomes
    assert right.ok and right.sample, right
    (wrong,) = run_cases(miswired(artifact, "b.stride0", 0), [case]).outcomes
    assert wrong.sample and "results are wrong" in wrong.faults[0]


def test_a_sample_finds_its_tiles_where_dies_take_them_in_turn():
    artifact = build(changed(batched("gfx950"), shape={"batch": 70}))
    case = Case((3, 8, 32), most_effort=2**22, counts=(1,) * 20 + (0,) * 50)
    (right,) = run_cases(artifact, [case]).outcomes
    assert right.ok and right.sample, right
    (wrong,) = run_cases(miswired(artifact, "b.stride0", 0), [case]).outcomes
    assert "results are wrong" in wrong.faults[0]
