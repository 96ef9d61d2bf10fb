"""The fit of the H100's constants, on times that the model itself has made up."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from click.testing import CliRunner

from bench import boosting, fit, survey
from bench.cases import Case
from bench.layers import LINEARS, is_held_out
from kcc.lower.search.cost import Cost
from kcc.lower.search.planner import choose_plans

SCHEDULES = [
    json.dumps(each)
    for each in (
        {"tile": [128, 256, 64], "cluster": [2, 1]},
        {"tile": [128, 128, 64], "ping_pong": True},
        {"tile": [64, 64, 64]},
        {"tile": [128, 64, 64], "split_k": 2, "reduction": "cluster"},
        {"tile": [16, 64, 128], "swap": True},
        {"tile": [16, 64, 128], "swap": True, "split_k": 4, "reduction": "cluster"},
    )
]
LAYERS = [(n, k) for n, k, _ in LINEARS if not is_held_out(n, k)][::8]
CASES = [Case("bf16", m, *layer) for m, layer in product((1, 40, 200, 900, 5000), LAYERS)]
CHANGES = {"memory_percent": 1.3, "start_cycles": 0.6, "work_percent": 1.25}
TRUE = fit.START._replace(**{it: round(getattr(fit.START, it) * by) for it, by in CHANGES.items()})


@pytest.fixture(scope="module")
def trials():
    found = []
    for schedule in SCHEDULES:
        cost = Cost(choose_plans(survey.open_spec(CASES[0], schedule))[0], TRUE)
        for case in CASES:
            us = cost.cycles_at(case.shape, fit.CARD.units) / fit.CARD.clock_mhz
            found.append(survey.Trial(case, schedule, us, 0))
    return found


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(1) as threads:
        yield threads


def errors(times, constants):
    return abs(times.under(constants) - times.log_us)


def test_the_fit_evaluates_the_formula_that_the_planner_does(trials, pool):
    assert errors(fit.Times(trials, pool), TRUE).max() < 1e-9


def test_a_fit_finds_the_constants_despite_wild_times_of_slow_plans(trials, pool):
    """It cannot tell a wild time of a fast plan from a wrong choice, which counts for most."""
    times = fit.Times(trials, pool)
    is_slow = times.behind(times.log_us) > 0.1
    wild = [
        it._replace(back_to_back_us=it.back_to_back_us * (1 + (at % 23 == 0 and is_slow[at])))
        for at, it in enumerate(times.trials)
    ]
    assert wild != times.trials
    found = fit.fit(fit.Times(wild, pool))
    assert errors(times, found).mean() < 0.02 < 0.1 < errors(times, fit.START).mean()
    for name in CHANGES:
        assert getattr(found, name) == pytest.approx(getattr(TRUE, name), rel=0.1), name
    assert found.widening_cycles == fit.START.widening_cycles  # No time depends on it.


def test_the_text_that_it_writes_holds_the_constants():
    names = {}
    exec(fit.module_text(TRUE), names)
    assert names["FITTED"] == TRUE


def test_times_are_read_as_they_were_written(trials, tmp_path):
    survey.write(tmp_path / "times", trials)
    assert survey.read(tmp_path / "times") == trials


def test_the_fit_refuses_a_held_out_layer(trials, tmp_path):
    n, k, _ = next(it for it in LINEARS if is_held_out(it.n, it.k))
    survey.write(tmp_path / "times", [trials[0], trials[0]._replace(case=Case("bf16", 16, n, k))])
    result = CliRunner().invoke(fit.main, [str(tmp_path / "times")])
    assert result.exit_code == 1
    assert f"16×{n}×{k} is held out" in result.output


def test_the_survey_draws_no_held_out_layer():
    layers = list(survey.draw(seed=0, layers_per_share=100))
    assert len(layers) > 100 and not any(is_held_out(it.n, it.k) for it in layers)


def test_trees_learn_what_the_formula_misses_on_unseen_layers(trials, pool, monkeypatch):
    def slowed(trial):
        """One schedule is a fifth slower, but only with several rows of tiles."""
        is_slow = trial.schedule == SCHEDULES[2] and trial.case.m > 64
        return trial._replace(back_to_back_us=trial.back_to_back_us * (1 + is_slow / 5))

    def misplaced(modelled):
        is_near = times.behind(modelled) < 0.3
        return abs(times.behind(modelled) - times.behind(times.log_us))[is_near].mean()

    monkeypatch.setattr(boosting, "TREES", 25)
    times = fit.Times(list(map(slowed, trials)), pool)
    modelled = times.under(TRUE)
    assert misplaced(fit.cross_validated(times, modelled)) < misplaced(modelled) / 2
