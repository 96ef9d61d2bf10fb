"""What the formula of `fitted` misses, learnt from the same times by `python -m bench.fit`.

A card has many small effects, such as neighbours that do or do not share their loads. A term for
each would make the formula unreadable, so a sum of small decision trees corrects it instead. They
see how a plan cuts a layer into tiles, and never the layer's sizes.

That needs N and K to be fixed. The correction then depends only on the count of rows of tiles, so
the loader gets it as a few steps along M.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kcc.lower.parts import parts_of
from kcc.lower.plan import Plan
from kcc.lower.symbolic import Number, at_most

TREES = Path(__file__).with_name("h100_trees.json")
WHOLE = 1000
"""Corrections are in thousandths."""
_EXACT_SPANS = 16
_SPANS = np.array([*range(1, _EXACT_SPANS + 1), 17, 24, 32, 48, 64, 96, 128])
"""The counts of rows of clusters at which a step may start."""
_LEAST_STEP = 4


class Steps(dict[int, int]):
    """What the correction rises by, at each M where it changes."""

    def applied_to(self, cycles: Number, m: Number) -> Number:
        return cycles * sum((at_most(at, m) * rise for at, rise in self.items()), WHOLE) // WHOLE


class Tree(NamedTuple):
    """Every path through it asks the same questions, so their answers are a leaf's number."""

    questions: Sequence[tuple[str, int]]
    """Whether this feature exceeds this value. The first gives the lowest bit."""
    leaves: Sequence[int]


def features(plan: Plan, m: Any, n: Any, k: Any) -> dict[str, Any]:
    """M is an array, and so may the other sizes be."""
    schedule, tiling, (a, b) = plan.schedule, plan.tiling, plan.problem.operands
    (height, width, depth), (down, across) = schedule.tile, schedule.cluster
    spans = _SPANS[np.searchsorted(_SPANS, -(-m // (height * down)), "right") - 1]
    rows, columns = spans * down, -(-n // (width * across)) * across
    tiles, is_exact = rows * columns * schedule.split_k, spans <= _EXACT_SPANS
    return {
        "a_bits": a.dtype.bits,
        "b_bits": b.dtype.bits,
        "promoted": tiling.promotion_depth > 0,
        "height": height,
        "width": width,
        "depth": depth,
        "odd_width": width % 16,
        "ragged_width": width % 64,
        "intensity": height * width // (height + width),
        "swapped": tiling.swapped,
        "warps": tiling.tile_warps,
        "turns": tiling.turns,
        "resident": plan.warps.resident_workgroups,
        "stages": schedule.stages,
        "ring_kib": schedule.stages * plan.memory.stage_bytes // 1024,
        "pieces": plan.memory.staging.pieces,
        "early": any(part.fetches_early(plan) for part in parts_of(plan).all),
        "down": down,
        "across": across,
        "chunks": schedule.split_k,
        "cluster": tiling.cluster_size,
        "trips": -(-k // (depth * schedule.split_k)),
        "rows": rows,
        "odd_rows": rows % 2 * is_exact,
        "columns": columns,
        "tiles": tiles,
        "idle": -tiles % plan.target.card.units * is_exact,
    }


class Forest:
    def __init__(self, trees: Sequence[Tree]) -> None:
        questions = [each.questions for each in trees]
        self._names = sorted({name for each in questions for name, _ in each})
        self._asked = np.array([[self._names.index(it) for it, _ in each] for each in questions])
        self._limits = np.array([[limit for _, limit in each] for each in questions])
        self._leaves = np.array([each.leaves for each in trees])

    def thousandths(self, found: dict[str, Any]) -> Any:
        """What to add to a time, for each element of the features' arrays."""
        table = np.empty((len(found["rows"]), len(self._names)), np.int64)
        for column, name in enumerate(self._names):
            table[:, column] = found[name]
        numbers = (table[:, self._asked] > self._limits) @ 2 ** np.arange(self._asked.shape[1])
        return self._leaves[np.arange(len(self._leaves)), numbers].sum(1)

    def steps(self, plan: Plan) -> Steps:
        _, n, k = (each.maximum for each in plan.problem.extents.values())
        starts = (_SPANS - 1) * plan.tiling.tile_grid.span[0] + 1
        levels, steps = self.thousandths(features(plan, starts, n, k)).tolist(), Steps()
        for start, level in zip(starts.tolist(), levels, strict=True):
            if abs(rise := level - sum(steps.values())) >= _LEAST_STEP:
                steps[start] = rise
        return steps


@cache
def h100_forest() -> Forest:
    return Forest([Tree(*each) for each in json.loads(TREES.read_bytes())])
