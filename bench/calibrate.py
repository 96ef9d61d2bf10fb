"""Calibrate the cost model of each card but the H100, on times that others have published.

Those are times of other people's kernels. So they can say how fast a card's memory and matrix units
are in practice, and cannot rank kcc's own plans: only a few constants are fitted, within bounds,
and the rest stay the H100's. The model's time for a shape is that of the best plan that kcc has.

Half of the layers are kept out of the fit, and the errors that it prints are on those.
"""

import random
import zlib
from itertools import chain
from pathlib import Path

import click
import numpy as np

import kcc
from bench.public_times import fastest, read_aiter, read_configurator
from kcc.lower.problem import state_problem
from kcc.lower.search.cost import Cost, constants_of
from kcc.lower.search.estimate import ASSUMED
from kcc.lower.search.planner import competitors
from kcc.lower.search.selection import cheapest_rows, evaluated
from kcc.lower.symbolic import K, M, N
from kcc.targets import TARGETS
from kcc.targets.costs import CALIBRATED

BOUNDS = {
    "work_percent": (80, 300),
    "memory_percent": (80, 200),
    "latency_cycles": (800, 4000),
    "start_cycles": (400, 16000),
    "tile_cycles": (500, 8000),
    "promotion_percent": (50, 400),
}
STEPS = 2, 2, 2, 1.4, 1.4, 1.15, 1.15, 1.05
FITTED_SHAPES, KEPT_PLANS = 400, 24
"""Of each format. They keep a fit to a minute."""

_FP8, _FP4 = {"dtype": "fp8_e4m3"}, {"dtype": "fp4_e2m1", "preshuffle": True}
OPERANDS = {
    "bf16": [{"dtype": "bf16"}] * 2,
    "fp8_ptpc": [_FP8 | {"scale": "row"}] * 2,
    "fp8_blockwise": [_FP8 | {"scale": {"block": [rows, 128]}} for rows in (1, 128)],
    "mxfp8": [_FP8 | {"scale": "mx", "preshuffle": True}] * 2,
    "mxfp4": [_FP4 | {"scale": "mx"}] * 2,
    "nvfp4": [_FP4 | {"scale": "nvfp4"}] * 2,
}


def is_held_out(shape):
    """By N and K, so that no layer is on both sides."""
    return zlib.crc32(str(shape[1:]).encode()) >> 16 & 1


def plans_for(target, format):
    a, b = (
        each | {"dtype": "fp8_e4m3fnuz"} if target == "gfx942" and "fp8" in format else each
        for each in OPERANDS[format]
    )
    if (
        TARGETS[target].isa == "ptx" and format != "bf16"
    ):  # Those times are of a server's whole layer.
        a = a | {"source": "bf16"}
    return competitors(state_problem(kcc.Spec(target=target, a=a, b=b)), {}, (), {})


def each_plans_us(plans, constants, shapes):
    card = plans[0].target.card
    cycles = (Cost(plan, constants).cycles(M, N, K, card.units) for plan in plans)
    return np.array([evaluated(each, shapes) for each in cycles]) / card.clock_mhz


def ratios(plans, constants, times):
    """The model's time over the published one, for each shape."""
    return each_plans_us(plans, constants, list(times)).min(axis=0) / list(times.values())


def fit(constants, formats):
    """`formats` has plans and times. One constant at a time, in shrinking steps."""
    small = []
    for plans, times in formats:
        shapes = random.Random(0).sample(sorted(times), min(len(times), FITTED_SHAPES))
        rows = cheapest_rows(each_plans_us(plans, constants, shapes), KEPT_PLANS)
        small.append(([plans[each] for each in rows], {each: times[each] for each in shapes}))

    def loss(constants):
        each_format = [ratios(plans, constants, times) for plans, times in small]
        return np.abs(np.log(np.concatenate(each_format))).mean()

    least = loss(constants)
    for step, (name, (low, high)) in ((it, each) for it in STEPS for each in BOUNDS.items()):
        value = getattr(constants, name)
        for other in min(round(value * step), high), max(round(value / step), low):
            if (error := loss(trial := constants._replace(**{name: other}))) < least:
                constants, least = trial, error
                break
    return constants


def median_errors(constants, formats):
    """For each format, and then for all rows: how many there are, and their median error."""
    errors = {name: np.abs(ratios(it[0], constants, it[1]) - 1) for name, it in formats.items()}
    errors["all"] = np.concatenate(list(errors.values()))
    return {name: (len(each), float(np.median(each))) for name, each in errors.items()}


def calibrate(target, times):
    """The constants, and their errors on the layers that were kept out."""
    plans = {format: plans_for(target, format) for format in times}

    def half(wanted):
        rows = {
            it: {s: us for s, us in times[it].items() if is_held_out(s) == wanted} for it in times
        }
        return {format: (plans[format], own) for format, own in rows.items() if own}

    # From the H100's, so that the result does not depend on the last one.
    start = constants_of(TARGETS[target].card)._replace(
        **{it: getattr(ASSUMED, it) for it in BOUNDS}
    )
    constants = fit(start, half(0).values())
    return constants, median_errors(constants, half(1))


_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.option("--aiter", type=_FOLDER, help="A checkout of ROCm/aiter.")
@click.option("--aiconfigurator", type=_FOLDER, help="The unpacked aiconfigurator-core wheel.")
def main(aiter, aiconfigurator):
    readers = (read_aiter, aiter), (read_configurator, aiconfigurator)
    times = fastest(chain.from_iterable(read(folder) for read, folder in readers if folder))
    if not times:
        raise click.UsageError("found no published times; give --aiter or --aiconfigurator")
    for target in sorted(times):
        constants, errors = calibrate(target, times[target])
        print(target, tuple(getattr(constants, name) for name in CALIBRATED))
        for format, (count, error) in errors.items():
            print(f"  {format}: {count} rows, median error {error:.0%}")


if __name__ == "__main__":
    main()
