"""Time many schedules on many layers, for `python -m bench.fit`. It never draws a held-out layer.

A card's time is scarce, so there are two steps. `build` needs no GPU: for each random case it picks
the plans that the cost model thinks best, give or take, and builds each once, with N and K open.
`time` needs an H100, and gives each plan about half a millisecond of it.
"""

import csv
import gzip
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import click

import kcc
from bench.cases import GROUPED, LARGEST_M, ROOT, Case, spec_of
from bench.layers import is_held_out, pool_of
from kcc.bundling.pool import usable_cores
from kcc.compiler import build_artifact
from kcc.lower.problem import state_problem
from kcc.lower.search.cost import Cost
from kcc.lower.search.planner import competitors
from kcc.runtime.artifact import parse_artifact

TIMES = ROOT / "bench/results/survey.csv.gz"
SHARES = {"bf16": 10, "fp8_ptpc": 1, "fp8_blockwise": 4, "w4a16_int4": 5, "w4a16_exact": 1}
SHARES |= {"grouped_bf16": 1, "grouped_blockwise": 2, "grouped_int4": 1}
_PLANS_PER_CASE, _LONGEST_US = 40, 700
_DOUBT = 0.05
"""Each plan's modelled time is blurred by this much, so that the model cannot hide its mistakes."""
_BONUS_IF_BUILT = 0.03
_SPANS_OF_M = (1, 32), (32, 256), (32, 2048), (256, 2048), (1024, LARGEST_M)
"""Most are where the choice is hardest."""


class Trial(NamedTuple):
    case: Case
    schedule: str
    """As JSON."""
    back_to_back_us: float
    after_ordinary_us: float = 0
    after_kcc_us: float = 0
    """After a different kernel of kcc's. Each case's times may be off by one constant.

    These two are 0 for a long kernel, to which they make little difference.
    """


def open_spec(case: Case, schedule: str) -> kcc.Spec:
    spec = spec_of(case)
    spec["shape"] |= {"n": None, "k": None}
    return kcc.Spec(**spec, schedule=json.loads(schedule))


def read(path: Path = TIMES) -> list[Trial]:
    with gzip.open(path, "rt", newline="") as file:
        return [
            Trial(
                Case.from_row(row), row["schedule"], *(float(row[it]) for it in Trial._fields[2:])
            )
            for row in csv.DictReader(file)
        ]


def write(path: Path, trials: Sequence[Trial]) -> None:
    with gzip.open(path, "wt", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Case._fields, *Trial._fields[1:]])
        writer.writerows([*case, *rest] for case, *rest in trials)


def draw(seed: int, layers_per_share: int) -> Iterator[Case]:
    for spec, share in SHARES.items():
        random, pool = Random(f"{seed} {spec}"), pool_of(spec, held_out=False)
        # Kernels are built for a count of groups, so one count serves all the expert layers.
        pool = [it._replace(groups=32) if spec in GROUPED else it for it in pool]
        for layer in random.sample(pool, min(share * layers_per_share, len(pool))):
            yield Case(spec, 0, *layer)


def ranked(layer: Case, seed: int) -> dict[Case, list[tuple[float, str]]]:
    """For some sizes of M, the likeliest schedules, each with the log of its blurred time."""
    assert not is_held_out(layer.n, layer.k)
    problem, random, found = (
        state_problem(kcc.Spec(**spec_of(layer))),
        Random(f"{seed} {layer}"),
        {},
    )
    costs, card = list(map(Cost, competitors(problem, {}, [], {}))), problem.target.card
    for low, high in _SPANS_OF_M:
        m = round(low * (high / low) ** random.random())
        case = layer._replace(m=min(m * layer.groups, 2 * LARGEST_M))
        times = [(it.cycles_at(case.shape, card.units) / card.clock_mhz, it.plan) for it in costs]
        if min(us for us, _ in times) <= _LONGEST_US:
            found[case] = [
                (math.log(us) + random.gauss(0, _DOUBT), json.dumps(plan.as_spec()))
                for us, plan in sorted(times, key=lambda each: each[0])[: 4 * _PLANS_PER_CASE]
            ]
    return found


def _build(folder: Path, number: int, kernel: tuple[Case, str]) -> bool:
    image = build_artifact(open_spec(*kernel))
    (folder / f"{number}.cubin").write_bytes(image)
    return not any(each.warnings for each in parse_artifact(image, "").manifest.kernels)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=Path)
@click.option("--seed", default=0, show_default=True)
@click.option("--layers", default=5, show_default=True, help="For each share of a spec.")
def build(folder: Path, seed: int, layers: int) -> None:
    """Choose the cases and their plans, and put the kernels in FOLDER."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers: dict[tuple[Case, str], int] = {}
    jobs = []
    with ProcessPoolExecutor(usable_cores()) as pool:
        for of_layer in pool.map(partial(ranked, seed=seed), draw(seed, layers)):
            for case, schedules in of_layer.items():
                kind = case._replace(m=0, n=1, k=1)
                schedules.sort(key=lambda it: it[0] - _BONUS_IF_BUILT * ((kind, it[1]) in numbers))
                count = _PLANS_PER_CASE // (1 + (schedules[0][0] > math.log(100)))
                keys = [(kind, schedule) for _, schedule in schedules[:count]]
                own = [(numbers.setdefault(key, len(numbers)), key[1]) for key in keys]
                jobs.append((case, math.exp(schedules[0][0]), own))
        print(f"{len(jobs)} cases, and kernels for {dict(Counter(it.spec for it, _ in numbers))}")
        clean = list(pool.map(partial(_build, folder), numbers.values(), numbers, chunksize=8))
    print(f"{clean.count(False)} kernels spill, and are left out")
    jobs = [(case, us, [it for it in own if clean[it[0]]]) for case, us, own in jobs]
    (folder / "cases.json").write_text(json.dumps(jobs))


@main.command("time")
@click.argument("folder", type=Path)
@click.option("-o", "--output", type=Path, default=TIMES)
@click.option("--seconds", default=600, show_default=True, help="Stop after so long.")
def time_all(folder: Path, output: Path, seconds: int) -> None:
    """Time the kernels in FOLDER."""
    from bench.brief_timing import BriefTimer  # It needs PyTorch.

    load: Callable[[int], Any] = cache(lambda number: kcc.load(folder / f"{number}.cubin"))
    jobs, timer, trials = json.loads((folder / "cases.json").read_text()), BriefTimer(), []
    Random(0).shuffle(jobs)
    end = time.monotonic() + seconds
    for count, (fields, us, own) in enumerate(jobs):
        if time.monotonic() > end:
            print(f"stopped after {count} of {len(jobs)} cases", file=sys.stderr)
            break
        case = Case(*fields)
        times = timer.times_us({schedule: load(number) for number, schedule in own}, case.shape, us)
        trials += (Trial(case, schedule, *each) for schedule, each in times.items())
    write(output, sorted(trials))


if __name__ == "__main__":
    main()
