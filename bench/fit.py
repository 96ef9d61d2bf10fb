"""Fit the cost model to the times of `python -m bench.survey`. It needs no GPU.

The model mostly has to rank the plans of one case, so most of each case's mean error is forgiven.
A plan counts for more the nearer it is to the fastest, whether on the card or in the model. The
method is Gauss-Newton on logarithms, reweighted so that outliers count for little.

`bench.boosting` then learns corrections for what the formula misses.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, cached_property, partial
from pathlib import Path

import click
import numpy as np

from bench import survey
from bench.boosting import boosted
from bench.cases import Case
from bench.layers import is_held_out
from kcc.bundling.pool import usable_cores
from kcc.expression import Expression, array_operators, evaluate_once
from kcc.lower.plan import Constants, Plan
from kcc.lower.problem import state_problem
from kcc.lower.search import corrections, h100_constants
from kcc.lower.search.candidates import candidates
from kcc.lower.search.cost import Cost
from kcc.lower.symbolic import K, M, N, Symbolic, expression
from kcc.targets import TARGETS

CARD = TARGETS["sm_90a"].card
START = Constants(
    work_percent=66,
    waiting_percent=64,
    latency_cycles=1940,
    multicast_latency_cycles=270,
    copy_bytes_per_cycle=89,
    empty_row_percent=514,
    trip_cycles=36,
    read_percent=100,
    issue_cycles=12,
    carried_scale_percent=25,
    skipped_percent=50,
    promotion_cycles=41,
    promotion_percent=50,
    scale_product_percent=460,
    widening_cycles=145,
    folding_cycles=59,
    arithmetic_percent=70,
    promotion_pause_percent=157,
    widening_pause_percent=248,
    overlapped_tile_cycles=450,
    piece_cycles=63,
    lone_buffer_cycles=70,
    staged_piece_cycles=12,
    stored_line_percent=330,
    stored_row_percent=58,
    hidden_store_percent=70,
    drain_stall_percent=30,
    activation_percent=5,
    peer_line_percent=900,
    exchange_cycles=350,
    peer_cycles=32,
    refill_cycles=3000,
    last_wave_percent=50,
    crowding_percent=25,
    early_crowding_percent=25,
    packed_percent=20,
    uneven_percent=14,
    memory_percent=97,
    result_percent=30,
    ragged_result_percent=15,
    crossing_percent=20,
    lone_crossing_percent=12,
    drifting_crossing_percent=25,
    last_tile_percent=70,
    cache_bytes_per_cycle=56,
    product_percent=8,
    loaded_bytes_per_cycle=320,
    a_load_percent=90,
    a_multicast_percent=77,
    multicast_percent=77,
    paired_percent=90,
    start_cycles=2600,
    launch_cycles=740,
    cluster_cycles=120,
    last_trip_percent=48,
    last_store_percent=50,
    last_drain_percent=100,
    early_gain_cycles=340,
    early_loss_cycles=150,
    fill_percent=200,
    tail_percent=20,
    handshake_cycles=60,
    reduction_cycles=3000,
)
"""Rough values, to which the fit is weakly drawn. One that no time depends on stays as it is."""
ROUNDS = 14
_ORDINARY_US = 1.5
"""What the ordinary kernel takes by itself."""
_SHARE_AFTER_KCC = 0.25
"""One of the four matmuls in a transformer's block directly follows another."""
_STEP, _LONGEST_STEP, _PULL = 0.08, 0.4, 0.0002
_NEAR, _NOISE, _FORGIVEN = 0.08, 0.015, 0.7
_FOLDS = 4
_NAMES = [name for name, value in START._asdict().items() if value]
_OPERATORS = array_operators(np)


@cache
def _plan(kind: Case, schedule: str) -> Plan:
    spec = survey.open_spec(kind, schedule)
    return candidates(state_problem(spec), spec.schedule.given())[0]


@cache
def _cycles(kind: Case, schedule: str) -> Expression:
    """Of the sizes and the constants."""
    unknown = Constants(**{name: Symbolic(name) for name in _NAMES})
    return expression(Cost(_plan(kind, schedule), unknown).cycles(M, N, K, CARD.units))


def _log_us(values, kernels):
    """A row for each row of `values`, and a column for each shape of each kernel."""
    known = {name: values[:, [column]] for column, name in enumerate(_NAMES)}
    cycles = [
        evaluate_once(_cycles(*key), known | dict(zip("mnk", shapes.T, strict=True)), _OPERATORS)
        for key, shapes in kernels
    ]
    return np.log(np.hstack(cycles) / CARD.clock_mhz)


def _features(kernels):
    """For each kernel, with an element for each of its shapes."""
    found = [corrections.features(_plan(*key), *shapes.T) for key, shapes in kernels]
    return [dict(zip(each, np.broadcast_arrays(*each.values()), strict=True)) for each in found]


class Times:
    def __init__(self, trials: Sequence[survey.Trial], pool: Executor) -> None:
        by_kernel = defaultdict(list)
        for trial in trials:
            if is_held_out(trial.case.n, trial.case.k):
                raise click.ClickException(f"{trial.case} is held out, so no fit may see it")
            by_kernel[trial.case._replace(m=0, n=1, k=1), trial.schedule].append(trial)
        self.trials = [each for own in by_kernel.values() for each in own]
        kernels = [(key, np.array([it.case.shape for it in own])) for key, own in by_kernel.items()]
        self._batches, self._pool = (
            [kernels[at : at + 100] for at in range(0, len(kernels), 100)],
            pool,
        )
        numbers = {case: at for at, case in enumerate(dict.fromkeys(it.case for it in self.trials))}
        self._cases = np.array([numbers[it.case] for it in self.trials])
        self.log_us = np.log(self._usual_us())

    def _usual_us(self):
        """A mean over what a kernel may follow. Where that was not timed, it matters little."""
        own, ordinary, after_kcc = np.array([it[2:] for it in self.trials]).T
        ordinary = np.where(ordinary, ordinary - _ORDINARY_US, own)
        # The earlier kernel's own time depends on what is left in L2, so only differences count.
        after_kcc = np.where(after_kcc, own - self.behind(own) + self.behind(after_kcc), own)
        return (own + ordinary) / 2 * (1 - _SHARE_AFTER_KCC) + after_kcc * _SHARE_AFTER_KCC

    def modelled(self, values):
        return np.hstack(list(self._pool.map(partial(_log_us, values), self._batches)))

    def under(self, constants):
        return self.modelled(np.array([[getattr(constants, name) for name in _NAMES]]))[0]

    @cached_property
    def features(self):
        found = [each for batch in self._pool.map(_features, self._batches) for each in batch]
        return {name: np.hstack([each[name] for each in found]) for name in found[0]}

    def trees(self, modelled, chosen):
        """From those times that are `chosen`."""
        weights = self.weights(np.minimum(self.behind(self.log_us), self.behind(modelled)))
        errors = (self.log_us - modelled) * corrections.WHOLE
        features = {name: values[chosen] for name, values in self.features.items()}
        cases = np.unique(self._cases[chosen], return_inverse=True)[1]
        return boosted(features, errors[chosen], weights[chosen], cases)

    def behind(self, times):
        """How far each is from the fastest of its case."""
        least = np.full(self._cases.max() + 1, np.inf)
        np.minimum.at(least, self._cases, times)
        return times - least[self._cases]

    def case_means(self, terms, weights):
        totals = np.bincount(self._cases, terms * weights) / np.bincount(self._cases, weights)
        return totals[self._cases]

    def weights(self, behind):
        """Plans near the fastest count for most, and every case counts alike."""
        weights = 1 / (1 + (behind / _NEAR) ** 2)
        return weights / np.bincount(self._cases, weights)[self._cases] / (self._cases.max() + 1)


def fit(times: Times, rounds: int = ROUNDS) -> Constants:
    start = logs = np.log([getattr(START, name) for name in _NAMES])
    for left in range(rounds, 0, -1):
        values = np.maximum(np.rint(np.exp(logs)), 1).astype(int)
        raised = np.maximum(np.rint(values * np.exp(_STEP)), values + 1).astype(int)
        base, *others = times.modelled(np.vstack([values, values + np.diag(raised - values)]))
        slopes = (np.array(others) - base) / np.log(raised / values)[:, None]
        behind = np.minimum(times.behind(times.log_us), times.behind(base))
        # A plan that the model wrongly prefers, or wrongly passes over, counts for most.
        misplaced = np.abs(times.behind(times.log_us) - times.behind(base)) * np.exp(
            -behind / _NOISE
        )
        weights = times.weights(behind) * (1 + misplaced / _NOISE)
        errors, *slopes = (
            it - _FORGIVEN * times.case_means(it, weights) for it in (base - times.log_us, *slopes)
        )
        weighted = slopes * (weights / np.hypot(errors, _NOISE))
        curvature = weighted @ np.transpose(slopes) + _PULL * np.eye(len(logs))
        step = np.linalg.solve(curvature, weighted @ errors + _PULL * (logs - start))
        longest = _LONGEST_STEP * left / rounds
        logs = logs - np.clip(step, -longest, longest)
    return Constants(
        **{name: max(1, round(it)) for name, it in zip(_NAMES, np.exp(logs), strict=True)}
    )


def is_dense(times: Times):
    return np.array([each.case.groups == 1 for each in times.trials])


def cross_validated(times: Times, modelled):
    """Each layer's times, corrected by trees that were learnt without it."""
    layers = [each.case.shape[1:] for each in times.trials]
    folds = np.unique(layers, axis=0, return_inverse=True)[1] % _FOLDS
    corrected, dense = modelled.copy(), is_dense(times)
    for fold in range(_FOLDS):
        forest = corrections.Forest(times.trees(modelled, dense & (folds != fold)))
        rises = forest.thousandths(times.features) * (dense & (folds == fold))
        corrected += np.log1p(rises / corrections.WHOLE)
    return corrected


def report(times: Times, modelled) -> str:
    """The time of the model's choice ÷ that of the fastest. Noise alone makes that about 1.01."""
    losses, by_spec = times.behind(times.log_us), defaultdict(dict)
    for at in np.flatnonzero(times.behind(modelled) == 0):
        case = times.trials[at].case
        by_spec[case.spec][case] = losses[at]
    lines = [
        "| Spec | Cases | Choice ÷ fastest | 95th percentile | Worst |",
        "|---|--:|--:|--:|--:|",
    ]
    for spec, by_case in sorted(by_spec.items()):
        each = list(by_case.values())
        figures = (
            f"{np.exp(it):.3f}" for it in (np.mean(each), np.percentile(each, 95), max(each))
        )
        lines.append(f"| {spec} | {len(each)} | {' | '.join(figures)} |")
    return "\n".join(lines)


def module_text(constants: Constants) -> str:
    fields = "".join(f"    {name}={getattr(constants, name)},\n" for name in _NAMES)
    head = f'"""{h100_constants.__doc__}"""\n\nfrom kcc.lower.plan import Constants\n\n'
    return f"{head}FITTED = Constants(\n{fields})\n"


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Put the constants and the trees into kcc's source.")
def main(files: tuple[Path, ...], write: bool) -> None:
    with ProcessPoolExecutor(usable_cores()) as pool:
        times = Times([it for path in files or [survey.TIMES] for it in survey.read(path)], pool)
        constants = fit(times)
        modelled = times.under(constants)
        trees = times.trees(modelled, is_dense(times))
        print(module_text(constants), report(times, cross_validated(times, modelled)), sep="\n")
    if write:
        Path(h100_constants.__file__).write_text(module_text(constants))
        corrections.TREES.write_text("[\n" + ",\n".join(map(json.dumps, trees)) + "\n]\n")


if __name__ == "__main__":
    main()
