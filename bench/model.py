"""How near the cost model's choice comes to the tuned one, on random shapes. Needs an H100.

Each artifact is built as the suite's are. With --record, each schedule's time in the short heats is
kept as JSON, to fit the model's constants to.
"""

import json
import random
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import geometric_mean

import click

import kcc
from bench.cases import SUITE, spec_of
from kcc.bench.measure import device_name, time_artifacts
from kcc.bundling.pool import run_in_pool, usable_cores
from kcc.bundling.task import perform
from kcc.cli.tune import CANDIDATES
from kcc.tuning import tune


def random_cases(count, seed):
    """Sizes are even on a log scale. N and K are multiples of 256, as layers' are."""
    generator = random.Random(seed)
    names = sorted({case.spec for case in SUITE if case.groups == 1})

    def size(low, high, multiple=1):
        return max(1, round(low * (high / low) ** generator.random() / multiple)) * multiple

    for _ in range(count):
        m, n, k = size(1, 8192), size(1024, 32768, 256), size(1024, 16384, 256)
        yield SUITE[0]._replace(spec=generator.choice(names), m=m, n=n, k=k, groups=1)


def prepare(group, candidates):
    """A search with a clock that stands still, which fills the cache for the real one."""

    def run_here(tasks):
        yield from ((task, perform(task)) for task in tasks)

    list(search(group, lambda artifacts, *_: [1.0] * len(artifacts), run_here, candidates))


def search(group, timer, workers, candidates):
    spec, shapes = kcc.Spec(**spec_of(group[0])), [case.shape for case in group]
    return tune(spec, shapes, timer=timer, workers=workers, candidates=candidates)


@click.command(help=__doc__)
@click.option("--count", default=20, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--candidates", default=CANDIDATES, show_default=True)
@click.option("--suite", "specs", multiple=True, help="Take the suite's cases of this spec.")
@click.option("--record", type=click.File("w"), help="Write a line of JSON for each case.")
def main(count, seed, candidates, specs, record):
    cases = [case for case in SUITE if case.spec in specs] if specs else random_cases(count, seed)
    groups = defaultdict(list)
    for case in sorted(cases):
        groups[case._replace(m=0)].append(case)
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(prepare, candidates=candidates), groups.values()))

    print(f"{device_name()}\n\n| Spec | M | N | K | model µs | tuned µs | model ÷ tuned |")
    print("|---|" + "--:|" * 6)
    workers, ratios = partial(run_in_pool, processes=usable_cores()), []
    for group in groups.values():
        results = search(group, time_artifacts, workers, candidates)
        for case, result in zip(group, results, strict=True):
            ratios.append(result.untuned_us / result.us)
            cells = *case[:4], f"{result.untuned_us:.1f}", f"{result.us:.1f}", f"{ratios[-1]:.3f}"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            if record:
                print(json.dumps(case._asdict() | {"tried": result.tried}), file=record, flush=True)
    print(f"\nGeometric mean: {geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
