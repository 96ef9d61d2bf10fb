"""A mistake in normalising or quantising A takes the sums outside their bounds."""

from dataclasses import replace

import numpy as np
import pytest

from kcc.sim.ptx.program import Program
from kcc.verification import Case, Indices, choose_cases, quantising, run_cases
from kcc.verification.intervals import Interval
from kcc.verification.operands import make_operands
from kcc.verification.preparation import bounded_product
from tests.support.artifacts import build, mislabelled
from tests.support.specs import changed, small

NORM = {"norm": {"eps": 1e-5}}
QUANTISED = ["fp8_tensor", "fp8_ptpc", "fp8_blockwise", "mxfp8", "mxfp4", "nvfp4"]
M, N = 24, 64


def operands_of(format, k=256, **a):
    spec = changed(small("sm_100a", format), a={"source": "bf16"} | a)
    return make_operands(spec.canonical(), (M, N, k), global_scale=True)


def sums(operands):
    return operands.sums(slice(None), np.arange(N))


def caught(operands, **changes):
    """How many results of a kernel with that A would be found wrong, in a bf16 `out`."""
    found = sums(replace(operands, a=replace(operands.a, **changes))).middle
    allowed = sums(operands).each(lambda end: end.astype(operands.out))
    return np.count_nonzero(~allowed.holds(found.astype(operands.out)))


@pytest.mark.parametrize("k", [128, 4096])
@pytest.mark.parametrize("format", ["bf16", *QUANTISED])
def test_a_wrong_gain_eps_mean_or_row_shows(format, k):
    operands = operands_of(format, k, **NORM)
    a = operands.a
    assert caught(operands) == 0
    for changes in (
        {"gain": np.roll(a.gain, 1)},
        {"gain": a.gain * np.float32(np.sqrt(1 + 1 / 128))},  # A mean over K and its padding.
        {"eps": 0},
        {"eps": 1.1e-5},
        {"values": np.roll(a.values, 1, axis=0)},
    ):
        assert caught(operands, **changes) > 4, list(changes)


@pytest.mark.parametrize("norm", [{}, NORM], ids=["plain", "norm"])
@pytest.mark.parametrize("format", QUANTISED)
def test_a_wrong_scale_or_rounding_shows(monkeypatch, format, norm):
    operands = operands_of(format, **norm)
    recipe, allowed = operands.a.recipe, sums(operands)
    mistakes = [replace(recipe, given=recipe.given * 1.01)] if recipe.given else []
    if recipe.scale_dtype:
        mistakes.append(replace(recipe, run=recipe.run * 2 or 128))
    if recipe.scale_dtype == "e8m0":
        mistakes.append(replace(recipe, rounding="ocp"))
    for mistake in mistakes:
        assert caught(operands, recipe=mistake) > 4, mistake
    nearest = quantising._saturated
    monkeypatch.setattr(quantising, "_saturated", lambda x, dtype: nearest(x * 0.99, dtype))
    biased = sums(replace(operands, a=replace(operands.a)))
    assert np.count_nonzero(~allowed.holds(biased.middle)) > 4


@pytest.mark.parametrize("format", QUANTISED)
def test_many_sums_have_one_term_and_no_bound_would_hide_a_term(format):
    operands = operands_of(format, 4096)
    low, high = sums(operands)
    sizes = np.abs(low + high) / 2
    assert np.mean((sizes > 0) & (high - low < 2**-19 * sizes)) > 0.05
    assert (high - low).max() < sizes.std() / 2


def test_the_bound_allows_for_hopper_s_short_sums():
    """This adds one term at a time, and cuts both addends and their sum to 14 bits."""

    def cut(x, beside):
        unit = np.ldexp(1.0, np.frexp(beside)[1] - 14)
        return np.trunc(x / unit) * unit

    operands = operands_of("fp8_tensor")
    scale = np.float32(operands.a.recipe.given)
    a = (operands.a.values.astype(np.float32) / scale).clip(-448, 448).astype("float8_e4m3fn")
    total = np.zeros((M, N))
    for x, y in zip(a.T.astype(float), operands.b.scaled(slice(None)).T, strict=True):
        largest = np.maximum(np.abs(total), np.abs(term := np.outer(x, y)))
        total = cut(total, largest) + cut(term, largest)
        total = cut(total, total)
    assert not np.array_equal(total, a.astype(float) @ operands.b.scaled(slice(None)).T)
    assert sums(operands).holds((total * scale).astype(np.float32)).all()


def test_a_kernel_with_another_eps_or_rounding_fails_whole_or_sampled():
    spec = small("gfx950", "mxfp4", gather=True, tile=[32, 64, 256])
    artifact = build(changed(spec, a={"source": "f16"} | NORM))
    whole, sampled = (
        Case((5, 64, 256)),
        Case((5, 448, 256), most_effort=1, indices=Indices.REVERSED),
    )
    report = run_cases(artifact, [whole, sampled])
    assert report.ok and report.outcomes[1].sample == (1, 7)
    assert not run_cases(mislabelled(artifact, a={"norm": {"eps": 2e-5}}), [sampled]).ok
    assert not run_cases(mislabelled(artifact, math={"scale_rounding": "aiter"}), [whole]).ok


def test_a_row_is_tried_that_takes_more_than_one_trip_to_prepare():
    artifact = build(changed(small("gfx950", tile=[32, 32, 256]), a=NORM))
    (case,) = (each for each in choose_cases(artifact.manifest) if each.purpose == "long rows")
    assert case.shape[2] > 8192 and run_cases(artifact, [case]).failures == []


def test_rows_whose_packed_scales_share_a_word_do_not_race():
    spec = changed(small("gfx950", "mxfp4", tile=[32, 64, 256]), a={"source": "bf16"})
    artifact = build(changed(spec, shape={"k": 256}))
    assert run_cases(artifact, [Case((17, 8, 256))]).failures == []


def test_a_sparse_b_has_the_bounds_that_each_of_its_rows_has_alone():
    random = np.random.default_rng(0)
    low = random.standard_normal((5, 1024), np.float32)
    b = (random.integers(-3, 4, (21, 1024)) * (random.random((21, 1024)) < 0.01)).astype("f4")
    a = Interval(low, low + np.float32(2**-10))
    found, error = bounded_product(a, b, "bf16")
    np.testing.assert_allclose(found, (a.low.astype("f8") + a.high) / 2 @ b.T)
    for row, weights in enumerate(b):
        used = weights != 0
        alone = bounded_product(a.part(np.s_[:, used]), weights[None, used], "bf16")[1]
        np.testing.assert_allclose(error[:, row], alone[:, 0])


def test_the_cases_of_a_large_layer_prepare_a_row_once(monkeypatch):
    monkeypatch.setattr("kcc.verification.trial._MOST_WHOLE_VALUES", 0)
    artifact, launches, run = build(changed(small("sm_90a"), a=NORM)), [], Program._run_cluster
    monkeypatch.setattr(Program, "_run_cluster", lambda *it: (launches.append(it[2]), run(*it)))
    assert run_cases(artifact, [Case((50, 8, 4096))]).ok
    launches.clear()
    assert run_cases(artifact, [Case((40, 8, 4096))]).ok
    assert len({each.configuration for each in launches}) == 1  # That of the matmul.
