"""Measure the loader's own share of a call, over a driver that does nothing. It needs no GPU.

It needs a C compiler and PyTorch, whose CPU tensors are passed off as a GPU's.
"""

import ctypes
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

import kcc
from bench.cases import Case, spec_of
from kcc.dtypes import DTYPES
from kcc.expression import evaluate
from kcc.runtime import arrays
from kcc.runtime.artifact import read_artifact
from kcc.runtime.cuda import CudaDriver
from kcc.runtime.op import Op

NEW_SIZES_OF_M, WIDTH = range(3, 2000, 19), 4096
CALLS, TURNS = 100, 40


def idle_driver(folder):
    source, library = Path(__file__).with_name("idle_driver.c"), Path(folder) / "idle_driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    arrays.Torch.platform = lambda self, array: "CUDA"
    torch._C._cuda_getCurrentRawStream = abs
    return CudaDriver(ctypes.CDLL(str(library)))


def median_us(calls):
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return median(times)


def measurements(path, driver):
    """Each name, and a function that takes one turn's median."""
    artifact = read_artifact(path)
    a, b, out = (torch.empty(WIDTH, WIDTH, dtype=torch.bfloat16) for _ in range(3))
    op = Op(artifact, driver)

    def first_calls(artifact):
        fresh = Op(artifact, driver)
        return median_us([partial(fresh, a[:m], b, out[:m]) for m in NEW_SIZES_OF_M])

    def new_addresses():
        fresh = Op(artifact, driver)
        return median_us([partial(fresh, a[:64], b, out[at : at + 64]) for at in range(CALLS)])

    def open_and_call():
        Op(read_artifact(path), driver)(a, b, out)

    unranked = replace(artifact, manifest=replace(artifact.manifest, ranked_units=0))
    routes = len(artifact.manifest.routes)
    return {
        "a bound launch": partial(median_us, [op.bind(a, b, out)] * CALLS),
        "the same tensors": partial(median_us, [partial(op, a, b, out)] * CALLS),
        "an address never seen": new_addresses,
        f"a first call at a new M, {routes} routes": partial(first_calls, artifact),
        "the same, on another count of SMs": partial(first_calls, unranked),
        "opening the artifact, and one call": partial(median_us, [open_and_call] * 3),
    }


def first_calls_of(name, driver):
    """For a file of specs/ whose calls have more tensors."""
    artifact = read_artifact(kcc.compile(spec_of(Case(name, 0, WIDTH, WIDTH))))

    def tensors_at(m):
        sizes = {"m": m, "n": WIDTH, "k": WIDTH}
        return {
            rule.name: torch.empty(
                [evaluate(extent, sizes) for extent in rule.shape],
                dtype=getattr(torch, DTYPES[rule.dtype].array_name),
            )
            for rule in artifact.manifest.tensors
        }

    def turn():
        fresh = Op(artifact, driver)
        return median_us([partial(fresh, **each | weights) for each in calls])

    calls = [tensors_at(m) for m in NEW_SIZES_OF_M]
    weights = {name: each for name, each in calls[0].items() if name in ("b", "b_scale")}
    return turn


def main():
    path = kcc.compile(spec_of(Case("bf16", 0, WIDTH, WIDTH)))
    with tempfile.TemporaryDirectory() as folder:
        driver = idle_driver(folder)
        turns = measurements(path, driver)
        for name in "fp8_blockwise", "rope":
            turns[f"a first call at a new M, {name}"] = first_calls_of(name, driver)
        for name, turn in turns.items():
            print(f"{min(turn() for _ in range(TURNS)):8.1f} µs  {name}")


if __name__ == "__main__":
    main()
