"""A call's inputs, whose product is exact, and the reference that says what its results are.

Once scaled, every value is a small integer times one power of two. Enough of them are zero that
every sum, and every partial sum, fits the significand of `out`. So no order of summation changes
the result and no rounding hides an error. The exceptions are in `preparation.py` and
`full_range.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import sqrt
from typing import Any

import numpy as np

from kcc.dtypes import DTYPES
from kcc.errors import Error
from kcc.verification.epilogue import SMOOTH
from kcc.verification.evaluation import Source, evaluate, remembering
from kcc.verification.formats import (
    Spec,
    batch_of,
    finfo,
    groups_of,
    leading,
    numpy_dtype,
    refuse_unmodelled,
)
from kcc.verification.full_range import full_range_draws
from kcc.verification.groups import batch_spans, group_spans, uneven_offsets
from kcc.verification.indices import Indices, Integers, Rows, make_rows
from kcc.verification.inputs import Input, draw_inputs
from kcc.verification.intervals import Array, Interval, exactly
from kcc.verification.matrices import Draw, Operand, Panels, SmallIntegers, make_operand
from kcc.verification.preparation import TERMS, Prepared, draw_prepared, draw_shared, is_prepared
from kcc.verification.program import Program, program_of
from kcc.verification.results import Result, results_of

_MAGNITUDES = np.array([1, 1, 1, 1, 1, 1, 2, 3])
_SIGNED = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_DEVIATIONS = 8
"""Between zero and the first sum that would round: one sum in 10¹⁴ lies beyond."""
_ACCUMULATOR_BITS = 13
"""Hopper keeps about 14 bits when it sums fp8 products (DeepSeek-V3's report, 3.3.2)."""
_GATED_BITS = 8
"""The product of two sums is exact in f32, and finite in f16."""
_SMOOTH_BITS = 7
"""In eighths, such sums have a deviation of 2: that is where the activations differ."""
_ROUNDED_SUM = 3000
"""Too long for the significands of f16 and bf16, and short enough for that accumulator."""
_ROW_GAINS = {16: (1, 4, 1 / 4, 16), 8: (1, 4, 1), 4: (1,)}
"""By the bits of A. A program may clamp or cap anywhere, so its rows differ as the type allows."""
_GLOBAL_SCALE, _ROUNDED_GLOBAL_SCALE, _SMOOTH_GLOBAL_SCALE = 2.0**-4, 0.75, 0.5
"""The second is no power of two, so it shows whether a sum is scaled before it is rounded."""
_GLOBAL_FACTORS = 1, 2, -1, -2
"""For one group after another."""
_LONGEST_GAP = 256
"""Columns that lie closer are multiplied together, with those between."""


@dataclass(frozen=True)
class Operands:
    a: Operand | Prepared
    b: Operand | Panels
    a_rows: Rows
    """In a batch, each is a row of its group's own plane."""
    out_rows: Rows
    """In a batch, they are counted through all the planes."""
    global_scale: Array | None
    offsets: Sequence[int] | None
    program: Program
    inputs: Mapping[str, Input]
    results: Mapping[str, Result]
    rounds_weights_to: str | None = None
    """The type that weight × scale is rounded to, if it is."""
    counts: Sequence[int] | None = None

    @cached_property
    def spans(self) -> list[range]:
        """The positions of each group."""
        m, out = len(self.a_rows.index), self.results["out"]
        if out.batch:
            return batch_spans(self.counts, out.batch, out.rows)
        return group_spans(self.offsets or [m], m)

    @cached_property
    def destinations(self) -> Rows:
        """As `out_rows`, but a position that is in no group has none."""
        index = np.full_like(self.out_rows.index, -1)
        for span in self.spans:
            index[span.start : span.stop] = self.out_rows.index[span.start : span.stop]
        return replace(self.out_rows, index=index)

    @property
    def out(self) -> np.dtype[Any]:
        """The type of that argument."""
        return self.results["out"].dtype

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.results["out"].shape

    def arguments(self) -> dict[str, Array]:
        """All that are read, but those of a B that is in panels."""
        others = {
            "a_rows": self.a_rows.index if self.a_rows.is_given else None,
            "out_rows": self.out_rows.index if self.out_rows.is_given else None,
            "global_scale": self.global_scale,
            "offsets": None if self.offsets is None else np.array(self.offsets, np.int32),
            "counts": None if self.counts is None else _narrowest(self.counts),
        }
        given = {name: array for name, array in others.items() if array is not None}
        given |= {name: each.values for name, each in self.inputs.items()}
        for name, result in self.results.items():
            given |= result.recipe.arguments(name)
        weights = self.b.arguments("b") if isinstance(self.b, Operand) else {}
        return self.a.arguments("a") | weights | given

    def expected(self, positions: slice, columns: slice) -> Array:
        """Rows of an `out` that is not quantised, before any scatter, rounded once."""
        numbers = np.arange(*columns.indices(self.out_shape[-1]))
        return self.value("out", positions, numbers).middle.astype(self.out)

    def value(
        self, result: str, positions: slice, columns: Integers, acc: Source | None = None
    ) -> Interval:
        """What the program gives there before it is stored; with `acc`, from other sums."""
        numbers = np.arange(*positions.indices(len(self.a_rows.index)))
        groups = self._groups_at(numbers)
        rows = self.out_rows.index[positions].clip(0, self.out_rows.count - 1)
        rows %= self.results["out"].rows
        sources: dict[str, Source] = {"acc": acc or remembering(partial(self.sums, positions))}
        sources |= {name: partial(each.at, groups, rows) for name, each in self.inputs.items()}
        found = evaluate(self.program, result, self.b.rows, columns, sources)
        return found.each(lambda end: np.broadcast_to(end, (len(numbers), len(columns))))

    def sums(self, positions: slice, columns: Integers, of_parts: bool = False) -> Interval:
        """`acc`. With `of_parts`, bounds on the sum of any of its terms."""
        first, last, _ = positions.indices(len(self.a_rows.index))
        sums = np.zeros((last - first, len(columns)), np.float32)
        errors = np.zeros_like(sums) if of_parts or isinstance(self.a, Prepared) else None
        edges = [0, *np.flatnonzero(np.diff(columns) > _LONGEST_GAP) + 1, len(columns)]
        for group in np.unique(self._groups_at(np.arange(first, last))).tolist():
            span, a = self.spans[group], self.a.of_group(group)
            if (start := max(span.start, first)) >= (stop := min(span.stop, last)):
                continue
            inside, sources = self.a_rows.within(slice(start, stop))
            factor = 1 if self.global_scale is None else self.global_scale[group]
            for near in map(slice, edges[:-1], edges[1:]):
                b = self._weights(group, columns[near])
                found, error = a.product(sources, b)
                if of_parts:  # Half way between the sum of the positive terms, and of the rest.
                    found, error = found / 2, a.magnitudes(sources) @ np.abs(b.T) / 2
                place = start - first + np.flatnonzero(inside), near
                sums[place] = found * factor
                if errors is not None and error is not None:
                    errors[place] = error * abs(factor)
        return exactly(sums) if errors is None else Interval(sums - errors, sums + errors)

    def _groups_at(self, positions: Integers) -> Integers:
        """One that is in no group gets a neighbour's."""
        return np.searchsorted(self._group_ends[:-1], positions, "right")

    @cached_property
    def _group_ends(self) -> Integers:
        return np.array([span.stop for span in self.spans])

    def _weights(self, group: int, rows: Integers) -> Array:
        covering = self.b.scaled_in(group, slice(int(rows[0]), int(rows[-1]) + 1))
        weights = covering if len(covering) == len(rows) else covering[rows - rows[0]]
        if self.rounds_weights_to:
            return weights.astype(numpy_dtype(self.rounds_weights_to)).astype(np.float32)
        return weights


def make_operands(
    spec: Spec,
    shape: tuple[int, int, int],
    rounds: bool = False,
    indices: Indices = Indices.STRAY,
    global_scale: bool = False,
    offsets: Sequence[int] | None = None,
    *,
    counts: Sequence[int] | None = None,
    in_panels: bool = False,
    full_range: bool = False,
) -> Operands:
    """With `rounds`, each row has one sign, so that sums grow until `out` has to round them.

    A gate or a smooth activation is rounded anyway, and keeps its short sums. `indices`,
    `global_scale`, `offsets` and `counts` matter only if the spec takes such tensors. With
    `full_range`, A and B are as `full_range.py` says.
    """
    refuse_unmodelled(spec)
    (m, n, k), groups, program = shape, groups_of(spec), program_of(spec)
    if n % program.multiple:
        raise Error(f"the epilogue needs N to be a multiple of {program.multiple}, and it is {n}")
    random, batch = np.random.default_rng(shape), batch_of(spec)
    offsets = (offsets or uneven_offsets(groups, m)) if groups and not batch else None
    ends = [span.stop for span in group_spans(offsets or [m], m)]
    a_rows, out_rows = (
        make_rows(indices, m, name == "out", random, ends)
        if spec[name].get(key)
        else Rows.in_order(m)
        for name, key in (("a", "gather"), ("out", "scatter"))
    )
    a_shape, rows = (*leading(batch), a_rows.count, k), out_rows.count
    if batch:
        a_rows = replace(a_rows, index=np.tile(a_rows.index, batch))
        out_rows = Rows.in_order(batch * m)
    sums = _Sums.of(spec, rounds)
    unit, factors = 2.0 ** sum(sums.exponents), None
    if global_scale and any(spec[name].get("scale") == "nvfp4" for name in "ab"):
        factors = (sums.global_scale * np.resize(_GLOBAL_FACTORS, groups or 1)).astype(np.float32)
        unit *= sums.global_scale
        if sums.limit:
            sums = replace(sums, limit=sums.limit * sums.global_scale / np.abs(factors).max())
    a: Operand | Prepared
    weights: Draw
    if is_prepared(spec["a"]):
        a = draw_shared(spec, a_shape) if in_panels else draw_prepared(spec, a_shape, random)
        weights = sparse_weights(spec["b"], k, sums.exponents[1], random)
    else:
        draw, weights = full_range_draws(spec) if full_range else sums.draws(spec, k, random)
        a = make_operand(draw, a_shape, random)
    b_shape = *leading(groups), n, k
    b = Panels(weights, b_shape) if in_panels else make_operand(weights, b_shape, random)
    inputs = draw_inputs(spec, program, rows, n, unit, random)
    results = results_of(spec, program, rows, n)
    operands = Operands(a, b, a_rows, out_rows, factors, offsets, program, inputs, results)
    return replace(operands, counts=counts) if batch else operands


def _narrowest(counts: Sequence[int]) -> Array:
    wide = np.array(counts, np.int64)
    return narrow if np.array_equal(narrow := wide.astype(np.int32), wide) else wide


def is_free_form(spec: Spec) -> bool:
    """Whether no choice of inputs is sure to leave each result exact in the type of `out`."""
    is_quantised = DTYPES[spec["out"]["dtype"]].bits <= 8
    return "program" in spec.get("epilogue", {}) or is_quantised or is_prepared(spec["a"])


def sparse_weights(keys: Spec, k: int, exponent: int, random: np.random.Generator) -> SmallIntegers:
    """For an A whose values have too many bits for long sums: see `preparation.py`."""
    return SmallIntegers(keys, _pool(_SIGNED, TERMS / k, random), exponent)


@dataclass(frozen=True)
class _Sums:
    """How large the sums are, which depends on what follows them."""

    limit: float | None
    """In units. With None they are long, so that `out` has to round them."""
    exponents: tuple[int, int]
    global_scale: float
    gains: Sequence[float] = (1,)
    """Of one row of A after another."""

    @staticmethod
    def of(spec: Spec, rounds: bool) -> "_Sums":
        steps = spec.get("epilogue", {})
        smooth, gated = steps.get("activation") in SMOOTH, steps.get("gated", False)
        rounds &= not smooth and not gated
        if is_free_form(spec):
            exponents, gains = _exponents(spec, True), _ROW_GAINS[DTYPES[spec["a"]["dtype"]].bits]
            if rounds:
                return _Sums(None, exponents, _ROUNDED_GLOBAL_SCALE)
            return _Sums(2**_GATED_BITS, exponents, _SMOOTH_GLOBAL_SCALE, gains)
        exponents = _exponents(spec, smooth)
        if rounds:
            return _Sums(None, exponents, _ROUNDED_GLOBAL_SCALE)
        bits = _SMOOTH_BITS if smooth else _GATED_BITS if gated else _ACCUMULATOR_BITS
        limit = 2 ** min(bits, finfo(numpy_dtype(spec["out"]["dtype"])).nmant + 1)
        return _Sums(limit, exponents, _SMOOTH_GLOBAL_SCALE if smooth else _GLOBAL_SCALE)

    def draws(self, spec: Spec, k: int, random: np.random.Generator) -> tuple[Draw, Draw]:
        """For A and for B."""
        a_pool, b_pool = _pools(spec, k, self.limit, random)
        a = SmallIntegers(spec["a"], a_pool, self.exponents[0], self.gains)
        return a, SmallIntegers(spec["b"], b_pool, self.exponents[1])


def _exponents(spec: Spec, smooth: bool) -> tuple[int, int]:
    """Of the power of two that A's integers are multiplied by, and of B's.

    So a scale for a whole tensor is neither 1, nor the other's, nor the other's inverse. A smooth
    activation needs sums in eighths, scales or not, and an unscaled 4-bit type has little to give.
    An unscaled int8 has nothing.
    """
    a, b = (
        "scale" in keys or (smooth and DTYPES[keys["dtype"]].bits > 4 and keys["dtype"] != "int8")
        for keys in (spec["a"], spec["b"])
    )
    if not a and spec["a"]["dtype"] == "int8":
        return 0, (-3 if smooth else -2) * b
    if smooth and not b:
        return -3 if a else -1, 0
    return -1 if a or smooth else 0, -2 * b


def _pools(spec: Spec, k: int, limit: float | None, random: np.random.Generator) -> list[Array]:
    """The integers that A and B are drawn from: with sums below `limit`, or else long ones."""
    if limit is None:
        magnitudes = [np.arange(1, _largest_integer(spec[name]["dtype"]) + 1) for name in "ab"]
        products = _ROUNDED_SUM / (magnitudes[0].mean() * magnitudes[1].mean())
    else:
        magnitudes = [_SIGNED] * 2
        products = (limit / _DEVIATIONS / np.square(_MAGNITUDES).mean()) ** 2
    return [_pool(each, sqrt(products / k), random) for each in magnitudes]


def _pool(integers: Array, density: float, random: np.random.Generator) -> Array:
    pool: Array = random.choice(integers, 2**16) * (random.random(2**16) < density)
    return pool.astype(np.float32)


def _largest_integer(dtype: str) -> int:
    if dtype in ("int4", "int8"):
        return 8 if dtype == "int4" else 15
    return int(2 ** min(finfo(numpy_dtype(dtype)).nmant + 1, 4) - 1)
