"""Time many kernels on one shape, each in one short graph, to about 1%.

`kcc.bench.timing` is three times as precise, and takes a hundred times as long.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from random import Random
from typing import Any

import torch

import kcc
from bench.cases import Case, spec_of
from kcc.bench.tensors import random_tensors
from kcc.bench.timing import ROTATING_BYTES
from kcc.runtime.op import Op

_GRAPH_US, _FEWEST_LAUNCHES, _MOST_LAUNCHES = 200, 2, 16
_GRAPH_START_US = 2
"""What a graph takes beside its kernels."""
_LONGEST_AFTER_ORDINARY_US, _LONGEST_AFTER_KCC_US = 25, 100
_EARLIER = Case("bf16", 64, 8192, 1024)
_EARLIER_SCHEDULE = {"tile": [64, 64, 128], "stages": 6}
"""Its workgroups each fill an SM, so the next kernel's must wait for them to leave, one by one."""
_WALL_PER_BUSY = 3
_HEAD_START_CYCLES = 120_000
_AGREEMENT = 0.03
"""Of the largest result."""

_Events = tuple[Any, Any, Any]
"""A graph, which must outlive its run, and the events before and after it."""


class BriefTimer:
    def __init__(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        self._large, small = (torch.zeros(it, device="cuda") for it in (30 * 2**20, 1))
        spec = kcc.Spec(**spec_of(_EARLIER), schedule=_EARLIER_SCHEDULE)
        tensors = random_tensors(spec.canonical(), *_EARLIER.shape, seed=0)
        self._earlier: dict[str, Callable[[], object]] = {
            "itself": lambda: None,
            "ordinary": partial(small.add_, 1),
            "kcc": kcc.load(kcc.compile(spec)).bind(**tensors.named()),
        }
        """What a kernel may follow."""

    def times_us(
        self, ops: Mapping[str, Op], shape: tuple[int, int, int], expected_us: float
    ) -> dict[str, tuple[float, ...]]:
        """The times of a `Trial`, for each op that is not wrong."""
        first = next(iter(ops.values()))
        launches = min(max(round(_GRAPH_US / expected_us), _FEWEST_LAUNCHES), _MOST_LAUNCHES)
        draw = partial(random_tensors, first.artifact.manifest.spec, *shape)
        sets = [draw(seed=seed) for seed in range(launches + 1)]
        arguments = [
            {key: first.pack(key, it) for key, it in each.named().items()} for each in sets
        ]
        fits_l2 = launches * sets[0].input_bytes < ROTATING_BYTES
        first(**arguments[0])
        out, expected = sets[0].out, sets[0].out.clone()
        modes = ["itself"] + ["ordinary"] * (expected_us < _LONGEST_AFTER_ORDINARY_US)
        modes += ["kcc"] * (expected_us < _LONGEST_AFTER_KCC_US)
        runs, errors = {}, {}
        for name in Random(0).sample(list(ops), len(ops)):
            calls = [partial(ops[name], **each) for each in arguments]
            out.fill_(float("nan"))
            for mode in modes:
                rested = time.monotonic() + _WALL_PER_BUSY * 2e-6 * expected_us * len(calls)
                runs[name, mode] = self._run(calls, mode, fits_l2)
                time.sleep(max(0, rested - time.monotonic()))
            errors[name] = out.sub_(expected).abs_().max()
        torch.cuda.synchronize()
        us = {
            key: round((start.elapsed_time(end) * 1000 - _GRAPH_START_US) / launches, 2)
            for key, (_, start, end) in runs.items()
        }
        limit = _AGREEMENT * expected.abs().max().item()
        wrong = [name for name, error in errors.items() if not error.item() <= limit]
        for name in wrong:
            print(f"at {shape}, this differs from the first: {name}", file=sys.stderr)
        right = (name for name in ops if name not in wrong)
        return {name: tuple(us.get((name, mode), 0) for mode in self._earlier) for name in right}

    def _run(self, calls: Sequence[Callable[[], object]], mode: str, fits_l2: bool) -> _Events:
        """The first call is not timed. It brings the kernel's code back into the caches."""
        (warm_up, *timed), graph = calls, torch.cuda.CUDAGraph()
        warm_up()
        graph.capture_begin()
        for call in timed:
            self._earlier[mode]()
            call()
        graph.capture_end()
        graph.replay()  # A graph's first run is slow.
        if fits_l2:
            self._large.sum()
        torch.cuda._sleep(_HEAD_START_CYCLES)
        warm_up()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        return graph, start, end
