"""Evaluate a program at some columns of a result, from only the columns of acc that those need.

Each value is asked for by its columns' true numbers, so nothing here knows of tiles. A split or a
join is a change of those numbers, and a block asks for the rest of itself.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np

from kcc.verification import intervals
from kcc.verification.epilogue import APPROXIMATIONS, approximate
from kcc.verification.formats import numpy_dtype
from kcc.verification.indices import Integers
from kcc.verification.intervals import Array, Interval, exactly, monotonic
from kcc.verification.program import Node, Program

Source = Callable[[Integers], Interval]
"""Gives a matrix at some columns, which ascend. It may have one row or column for all."""

_maximum, _minimum = partial(monotonic, np.maximum), partial(monotonic, np.minimum)
_ELEMENTWISE: Mapping[str, Callable[..., Interval]] = {
    "+": partial(monotonic, np.add),
    "-": partial(monotonic, np.subtract),
    "*": partial(monotonic, np.multiply),
    "/": intervals.divide,
    "negate": partial(monotonic, np.negative),
    "<": intervals.less,
    "<=": intervals.at_most,
    ">": lambda x, y: intervals.less(y, x),
    ">=": lambda x, y: intervals.at_most(y, x),
    "==": intervals.equal,
    "!=": lambda x, y: monotonic(np.subtract, exactly(1), intervals.equal(x, y)),
    "where": intervals.where,
    "min": lambda *operands: reduce(_minimum, operands),
    "max": lambda *operands: reduce(_maximum, operands),
    "clamp": lambda x, low, high: _minimum(_maximum(x, low), high),
    "abs": intervals.absolute,
    "relu": lambda x: _maximum(x, exactly(0)),
    **{str(name): partial(approximate, str(name)) for name in APPROXIMATIONS},
}


def evaluate(
    program: Program, result: str, n: int, columns: Integers, sources: Mapping[str, Source]
) -> Interval:
    """`sources` has `acc` and each input. A result that depends on no row has only one."""
    with np.errstate(all="ignore"):
        width = int(n * program.width(result))
        return _Evaluation(sources).filled(program.results[result], width, columns)


def remembering(source: Source) -> Source:
    """For a costly one. A program may ask for each half of some columns, and then for them all."""
    parts: list[tuple[Integers, Interval]] = []

    def at(columns: Integers) -> Interval:
        known = np.concatenate([columns[:0], *(numbers for numbers, _ in parts)])
        if (missing := np.setdiff1d(columns, known, assume_unique=True)).size or not parts:
            parts.append((missing, source(missing)))
            if missing.size == columns.size:
                return parts[-1][1]
        order = np.argsort(numbers := np.concatenate([known, missing]))
        places = order[np.searchsorted(numbers, columns, sorter=order)]
        ends = range(1 if all(found.is_exact for _, found in parts) else 2)
        joined = [np.hstack([found[end] for _, found in parts])[:, places] for end in ends]
        return Interval(joined[0], joined[-1])

    return at


class _Evaluation:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        self._known: dict[tuple[Node, int, bytes], Interval] = {}

    def filled(self, node: Node, width: int, columns: Integers) -> Interval:
        """With an element for each column."""

        def fill(end: Array) -> Array:
            return np.broadcast_to(end, (len(end), len(columns)))

        return self._value(node, width, columns).each(fill)

    def _value(self, node: Node, width: int, columns: Integers) -> Interval:
        if (key := (node, width, columns.tobytes())) not in self._known:
            self._known[key] = self._compute(node, width, columns)
        return self._known[key]

    def _compute(self, node: Node, width: int, columns: Integers) -> Interval:
        match node.operation:
            case "acc":
                return self._sources["acc"](columns)
            case "input":
                return self._sources[node.detail](columns)
            case "number":
                return exactly([[node.detail]])
            case "column":
                return exactly(columns[None])
            case "first" | "last":
                run = node.detail or width
                places = columns + (columns // run + (node.operation == "last")) * run
                return self._value(node.operands[0], 2 * width, places)
            case "join":
                return self._join(node, width, columns)
            case "block_sum" | "block_max":
                return self._block(node, width, columns)
        operands = [self._value(each, width, columns) for each in node.operands]
        if node.operation == "round":
            return intervals.rounded(operands[0], numpy_dtype(node.detail))
        return _ELEMENTWISE[node.operation](*operands)

    def _join(self, node: Node, width: int, columns: Integers) -> Interval:
        run = node.detail or width // 2
        runs, within = np.divmod(columns, run)
        needed, places = np.unique(runs // 2 * run + within, return_inverse=True)
        x, y = (
            self.filled(each, width // 2, needed).part(np.s_[:, places]) for each in node.operands
        )
        return intervals.choose(runs % 2 == 0, x, y)

    def _block(self, node: Node, width: int, columns: Integers) -> Interval:
        run, operation = node.detail, np.add if node.operation == "block_sum" else np.maximum
        blocks, places = np.unique(columns // run, return_inverse=True)
        needed = (blocks[:, None] * run + np.arange(run)).ravel()
        whole = self.filled(node.operands[0], width, needed)
        return intervals.in_pairs(operation, whole, run).part(np.s_[:, places])
