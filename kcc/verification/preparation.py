"""An A that kcc normalises or quantises before it multiplies, and bounds on the product.

The prepared A is never seen, and its values have too many bits for long sums to be exact. So the
sums are short instead: B is sparse, and the rows of A are of several densities. Many sums then have
one term, which shows one prepared value to within f32's rounding. The longest have about sixteen,
which between them meet nearly all of K, and a bound that is far less than any one of them.
"""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import log2, prod, sqrt

import numpy as np

from kcc.dtypes import DTYPES
from kcc.verification.epilogue import approximate
from kcc.verification.formats import Spec, numpy_dtype
from kcc.verification.indices import Integers
from kcc.verification.intervals import Array, Interval, exactly, monotonic
from kcc.verification.quantising import Recipe

TERMS = 16
"""The values in a row of B that are not zero, on average."""
_DENSITIES = 1 / 4, 1, 1 / 12
_ROWS_AT_ONCE = 256
_SHARED_ROWS = 48
"""A multiple of the periods with which rows differ."""
_WEIGHT_ROWS_AT_ONCE = 8
"""So few rows of a sparse B are zero in nearly all of K, which is then left out."""
_ROUNDING = 2.0**-24
_MEAN_ROUNDINGS = 4
"""The sum of squares is exact. It may meet a rounded 1 / K, and eps may be added in one step."""
_SCALING_ROUNDINGS = 6
"""As a sum meets the scales of A and of B, the two global scales, and their products."""
_TRUNCATIONS = 3
"""A further term costs the matrix instruction one in itself, in the sum so far, and in the new."""
_KEPT_BITS = {True: 13, False: 22}
"""After the point, by whether A is narrow. See `_ACCUMULATOR_BITS` in `operands.py`."""


def is_prepared(keys: Spec) -> bool:
    return "norm" in keys or keys.get("source", keys["dtype"]) != keys["dtype"]


def bounded_product(a: Interval, b: Array, dtype: str) -> tuple[Array, Array]:
    """The rows of an A of that type times those of B, in f64; and the most that a right kernel may
    differ by."""
    return _bounded(_terms(a), b, dtype)


def _terms(a: Interval) -> Array:
    """For each place along K: the middle of each row's value, its radius, size, and 1 unless 0."""
    low, high = (np.ascontiguousarray(end.T, np.float64) for end in a)
    sizes = np.maximum(-low, high)
    return np.stack([(low + high) / 2, (high - low) / 2, sizes, np.sign(sizes)])


def _bounded(terms: Array, b: Array, dtype: str) -> tuple[Array, Array]:
    sums, is_used = np.empty((len(terms), len(b), terms.shape[2])), b != 0
    is_sparse = np.count_nonzero(is_used) * 4 * _WEIGHT_ROWS_AT_ONCE < b.size
    step = _WEIGHT_ROWS_AT_ONCE if is_sparse else max(len(b), 1)
    for rows in (slice(first, first + step) for first in range(0, len(b), step)):
        used = np.flatnonzero(is_used[rows].any(axis=0))
        weights = b[rows].take(used, axis=1).astype(np.float64)
        sizes = np.abs(weights)
        factors = np.stack([weights, sizes, sizes, np.sign(sizes)])
        np.matmul(factors, terms.take(used, axis=1), out=sums[:, rows])
    middle, radius, size, count = sums
    truncation = 2.0 ** -_KEPT_BITS[DTYPES[dtype].bits <= 8]
    lost = _SCALING_ROUNDINGS * _ROUNDING + _TRUNCATIONS * truncation * (count - 1).clip(0)
    return middle.T, (radius + lost * size).T


@dataclass(frozen=True)
class Prepared:
    values: Array
    """As the caller has them."""
    recipe: Recipe
    gain: Array | None = None
    eps: float = 0
    _latest: dict[bytes, Array] = field(default_factory=dict, init=False, compare=False)
    """The `_terms` of the rows last asked for, which meet one window of B after another."""

    def arguments(self, name: str) -> dict[str, Array]:
        gain = {} if self.gain is None else {f"{name}_gain": self.gain}
        return {name: self.values} | gain | self.recipe.arguments(name)

    def of_group(self, group: int) -> "Prepared":
        """Only in a batch do the groups differ in their A."""
        return self._planes[group] if self.values.ndim == 3 else self

    def product(self, rows: Integers, b: Array) -> tuple[Array, Array]:
        if (key := rows.tobytes()) not in self._latest:
            self._latest.clear()
            self._latest[key] = _terms(self._prepared.part(rows))
        return _bounded(self._latest[key], b, self.recipe.dtype)

    def magnitudes(self, rows: Integers) -> Array:
        low, high = self._prepared.part(rows)
        return np.asarray(np.maximum(-low, high))

    @cached_property
    def _planes(self) -> list["Prepared"]:
        planes = enumerate(self.values)
        return [replace(self, values=it, recipe=self.recipe.of_plane(at)) for at, it in planes]

    @cached_property
    def _prepared(self) -> Interval:
        """What the matmul takes each value for, with its scales applied."""
        low, high = (np.empty(self.values.shape, np.float32) for _ in range(2))
        for first in range(0, len(low), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            with np.errstate(all="ignore"):
                low[rows], high[rows] = self.recipe.round_trip(self._normalised(self.values[rows]))
        return Interval(low, high)

    def _normalised(self, values: Array) -> Interval:
        x = exactly(values)
        if self.gain is None:
            return x
        mean = np.square(x.low, dtype=np.float64).mean(axis=1, keepdims=True)
        mean += np.float32(self.eps)
        ends = (mean * (1 + sign * _MEAN_ROUNDINGS * _ROUNDING) for sign in (-1, 1))
        factor = approximate("rsqrt", Interval(*(end.astype(np.float32) for end in ends)))
        return monotonic(np.multiply, monotonic(np.multiply, x, exactly(self.gain)), factor)


def draw_prepared(spec: Spec, shape: tuple[int, ...], random: np.random.Generator) -> Prepared:
    """Once normalised, if they are, the values have a deviation of about 1."""
    rows = _draw_rows(spec, (prod(shape[:-1]), shape[-1]), random)
    return replace(rows, values=rows.values.reshape(shape))


def draw_shared(spec: Spec, shape: tuple[int, ...]) -> Prepared:
    """Likewise, but a row is the same whatever M is. Then it need be simulated only once."""
    count, k = prod(shape[:-1]), shape[-1]
    text = json.dumps(spec)
    parts = [_shared_rows(text, first, k) for first in range(0, count, _SHARED_ROWS)]
    values = np.concatenate([each.values for each in parts])[:count]
    return replace(parts[0], values=values.reshape(shape))


@lru_cache(maxsize=16)
def _shared_rows(spec: str, first: int, k: int) -> Prepared:
    return _draw_rows(json.loads(spec), (_SHARED_ROWS, k), np.random.default_rng((k, first)))


def _draw_rows(spec: Spec, shape: tuple[int, int], random: np.random.Generator) -> Prepared:
    keys, (rows, k) = spec["a"], shape
    dtype, recipe = numpy_dtype(keys.get("source", keys["dtype"])), Recipe.of(spec, keys, 1)
    values = random.standard_normal(shape, np.float32)
    densities = np.resize(_DENSITIES, (rows, 1)).clip(min(2 / k, 1))
    values *= random.random(shape, np.float32) < densities
    if "norm" not in keys:
        return Prepared((values * _envelope(shape, random)).astype(dtype), recipe)
    # Short integers, so that a row's sum of squares is exact in any order.
    deviation, eps = min(32, 2**10 / sqrt(k)), keys["norm"]["eps"]
    values = np.rint(values * deviation).clip(-255, 255)
    # Half the rows have a mean square near eps, and the rest are far greater.
    near_eps = round(log2(sqrt(eps) / deviation))
    exponents = np.resize([near_eps + 1, -4, near_eps - 1, 1], (rows, 1))
    values *= np.exp2(exponents.clip(-14 if dtype == np.float16 else -40, 7))
    gain = random.standard_normal((1, k), np.float32) * _envelope((1, k), random)
    return Prepared(values.astype(dtype), recipe, gain[0].astype(numpy_dtype("bf16")), eps)


def _envelope(shape: tuple[int, int], random: np.random.Generator) -> Array:
    """Blocks differ in size. A few values are tiny: only those show too great an fp8 scale."""
    rows, k = shape
    exponents = random.integers(-2, 2, (rows, -(-k // 16)), np.int8).repeat(16, axis=1)[:, :k]
    tiny = random.integers(0, 64, shape, np.int8)
    return np.asarray(np.exp2(exponents - np.where(tiny < 8, 13 + tiny % 4, 0), dtype=np.float32))
