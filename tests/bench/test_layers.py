"""Which layers are held out, and the cases that are drawn on them."""

import hashlib
from collections import Counter
from math import log2

import pytest

import kcc
from bench.cases import GROUPED_BLOCKWISE, SUITE, spec_of
from bench.layers import EXPERTS, LINEARS, SPECS, draw, is_held_out

HELD_OUT = sorted({(n, k) for n, k, _ in LINEARS + EXPERTS if is_held_out(n, k)})


@pytest.mark.parametrize("layers", [LINEARS, EXPERTS])
def test_at_least_a_third_of_each_list_is_held_out(layers):
    assert 1 / 3 <= sum(is_held_out(n, k) for n, k, _ in layers) / len(layers) < 1 / 2


def test_the_held_out_layers_do_not_change():
    """Only listing another layer may change this. One that has been fitted to must not join."""
    assert hashlib.sha256(repr(HELD_OUT).encode()).hexdigest()[:12] == "5ad21e6bd170"


def test_the_layers_that_were_fitted_to_are_not_held_out():
    assert {(it.n, it.k) for it in SUITE} & {(it.n, it.k) for it in LINEARS}
    assert not [case for case in SUITE if is_held_out(case.n, case.k)]


@pytest.mark.parametrize("held_out", [True, False])
def test_a_draw_keeps_to_its_side_of_the_split(held_out):
    cases = [case for seed in range(20) for case in draw(seed, held_out=held_out)]
    assert {is_held_out(case.n, case.k) for case in cases} == {held_out}


@pytest.mark.parametrize("seed", range(3))
def test_a_draw_is_large_and_covers_every_spec_at_small_and_large_m(seed):
    cases = draw(seed, held_out=True)
    assert len(set(cases)) >= 150
    assert {case.spec for case in cases if case.m >= 512} == set(SPECS)
    assert {case.spec for case in cases if case.m <= 128} >= set(SPECS) - {GROUPED_BLOCKWISE}
    assert sum(case.m == 32768 for case in cases) == 4


def test_the_seed_alone_decides_the_cases_of_a_spec():
    cases = draw(7, held_out=True)
    assert draw(7, ["w4a16_int4"], held_out=True) == [it for it in cases if it.spec == "w4a16_int4"]
    assert draw(7, held_out=True) == cases != draw(8, held_out=True)


def test_m_is_even_on_a_log_scale():
    sizes = [case.m for seed in range(200) for case in draw(seed, ["bf16"], held_out=True)]
    octaves = Counter(int(log2(m)) for m in sizes)
    # Rounding to whole rows skews the first few octaves.
    for octave in range(3, 14):
        assert octaves[octave] == pytest.approx(len(sizes) / 14, rel=0.15)
    assert min(sizes) == 1 and max(sizes) <= 16384


def test_every_case_lies_in_the_range_of_its_layers_one_spec():
    for case in draw(0, held_out=True):
        spec = spec_of(case)
        low, high = kcc.Spec(**spec).shape.m
        assert low <= case.m <= high
        assert spec == spec_of(case.layer)
