"""Time kcc's sm_80 code on an H100, beside Triton held to `mma.sync`, on the suite's bf16 cases.

It shows how good the pipeline is, and not how fast an A100 runs it. Triton loads by `cp.async`, as
it would there, and also by TMA, which that code may not use. The floor is the time to move each
tensor once.
"""

import os
import sys
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click
import triton

import kcc
from bench.cases import H100_BYTES_PER_US, SUITE, Case, spec_of
from bench.peers import Rival, peers_for
from bench.report import failures
from bench.results import BACK_TO_BACK, LATEST, Timing, by_case, ratio
from bench.retarget import for_h100
from bench.runner import exit_status, run
from bench.triton_kernel import pointer_matmul
from kcc.bench.tensors import Tensors
from kcc.bench.vendor import Call
from kcc.runtime.artifact import read_artifact

CASES = [case for case in SUITE if case.spec == "bf16"]
HELD_TO_MMA_SYNC = {"DISABLE_MMA_V3": "1"}
_TURNS = 25
_MOST_ROWS_AT_THE_FLOOR = 16
_PEERS = {"triton": "Triton ÷ kcc", "triton_tma": "Triton with TMA ÷ kcc"}

# (m, n, k), warps and stages.
_SHORT = [((16, 32, 256), 2, 5), ((16, 64, 128), 4, 6), ((16, 64, 256), 4, 4)]
_MIDDLING = [((64, 64, 128), 4, 4), ((64, 128, 64), 4, 4)]
_TALL = [
    ((128, 128, 32), 4, 4),
    ((128, 128, 64), 4, 3),
    ((128, 256, 64), 8, 3),
    ((256, 128, 64), 8, 3),
]


def artifact_of(layer: Case) -> Path:
    """Named after the original, whose name is its digest."""
    original = kcc.compile(spec_of(layer) | {"target": "sm_80"})
    path = LATEST / "mma_sync" / original.name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(for_h100(read_artifact(original)).image)
    for kernel in read_artifact(path).manifest.kernels:
        for warning in kernel.warnings:  # ptxas may spill for the H100 where it did not for sm_80.
            warnings.warn(f"{kernel.symbol}: {warning}", stacklevel=2)
    return path


def peers(case: Case) -> dict[str, Rival]:
    configurations = _SHORT if case.m <= 64 else _TALL + _MIDDLING * (case.m <= 1024)
    with_tma = (it for it in peers_for(case).items() if it[0].startswith("triton/"))
    return {name.replace("/", "_tma/"): rival for name, rival in with_tma} | {
        "triton/{}x{}x{}".format(*tile): Rival(partial(_triton, tile, *rest), compiles=True)
        for tile, *rest in configurations
    }


def triton_launch(
    tile: tuple[int, int, int], a: Any, b: Any, out: Any
) -> tuple[int, list[Any], dict[str, Any]]:
    """The grid, the arguments and the constants."""
    (m, n), k = out.shape, a.shape[1]
    grid = triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1])
    sides = dict(zip(("height", "width", "step"), tile, strict=True))
    return grid, [a, b, out, m, n, k], sides | {"whole_steps": k % tile[2] == 0}


def _triton(tile: tuple[int, int, int], warps: int, stages: int, tensors: Tensors) -> Call:
    a, b, out = tensors.a.values, tensors.b.values, tensors.out
    grid, arguments, constants = triton_launch(tile, a, b, out)

    def call() -> None:
        pointer_matmul[(grid,)](*arguments, **constants, num_warps=warps, num_stages=stages)

    return call


def floor_us(case: Case) -> float:
    m, n, k = case.shape
    return 2 * (m * k + n * k + m * n) / H100_BYTES_PER_US


def table(timings: list[Timing]) -> list[str]:
    """A mean is given only if every case has its ratio."""
    rows: list[list[str]] = [["Case", "kcc, µs", *_PEERS.values(), "kcc ÷ floor"]]
    ratios: list[list[float | None]] = []
    for case, its in by_case(timings).items():
        us = next(it.us.get(BACK_TO_BACK) for it in its if it.rival == "kcc")
        ratios.append([ratio(its, BACK_TO_BACK, [peer]) for peer in _PEERS])
        above_floor = us / floor_us(case) if us and case.m <= _MOST_ROWS_AT_THE_FLOOR else None
        rows.append([str(case), *map(_figure, (us, *ratios[-1], above_floor))])
    means = (geometric_mean(each) if all(each) else None for each in zip(*ratios, strict=True))
    rows.append(["Geometric mean", "", *map(_figure, means), ""])
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return [heading, "|---|--:|--:|--:|--:|", *body]


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


@click.command(help=__doc__)
@click.option("-o", "--output", type=Path, default=LATEST / "mma_sync.csv", help="For every time.")
def main(output: Path) -> None:
    os.environ.update(HELD_TO_MMA_SYNC)  # The processes that compile inherit it.
    timings = run(CASES, output, "sm_80 code", turns=_TURNS, peers=peers, build=artifact_of)
    print(*table(timings), "", *failures(timings), sep="\n")
    sys.exit(exit_status(timings))


if __name__ == "__main__":
    main()
