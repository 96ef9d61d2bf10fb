"""The functions that an epilogue can apply, in f32.

Each keeps the form of its definition, so that NaN and infinity come out as they do in NumPy.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from math import e, frexp, log, log2, pi, sqrt
from typing import NamedTuple

from kcc.ir import Type, Value
from kcc.ir.types import F32, I32
from kcc.lower.output.encoding import EXPONENT, FRACTION_BITS, rounded_to_minifloat

# Abramowitz and Stegun, 7.1.26: erfc to within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_GELU_CUBIC = 0.044715
_TANH_SERIES_LIMIT, _TANH_TERMS = 0.25, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
"""Taylor's series, which up to there errs by less than 1e-8."""
_SAFE_DIVISORS = 2.0**-64, 2.0**64


def _operation(name: str) -> Callable[..., Value]:
    return lambda *values: values[0].builder.value(name, *values)


def _comparison(name: str, order: int = 1, truth: float = 1.0) -> Callable[[Value, Value], Value]:
    def compare(x: Value, y: Value) -> Value:
        holds = x.builder.value(name, *(x, y)[::order])
        return x.builder.select(holds, x.builder.constant(truth, F32), 1 - truth)

    return compare


def _where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    build = condition.builder
    return build.select(build.value("feq", condition, 0.0), otherwise, chosen)


def _quotient(x: Value, y: Value, reciprocal: Value, *, is_finite: bool = False) -> Value:
    """x / y, correctly rounded, from the correctly rounded 1 / y.

    Brisebarre, Muller and Raina, "Accelerating correctly rounded floating-point division when the
    divisor is known in advance" (2004). An infinite y or estimate makes the correction NaN, and
    needs none. `is_finite` promises that there is neither.
    """
    op = x.builder.value
    estimate = op("fmul", x, reciprocal)
    excess = op("fma", estimate, y, op("fneg", x))
    corrected = op("fma", op("fneg", excess), reciprocal, estimate)
    if is_finite:
        return corrected
    return x.builder.select(op("feq", corrected, corrected), corrected, estimate)


def _divide(x: Value, y: Value) -> Value:
    """A true division takes a branch on NVIDIA's GPUs, which a known divisor can do without."""
    build, (low, high) = x.builder, _SAFE_DIVISORS
    if y.constant is None or not low <= abs(y.constant) <= high:
        return build.value("fdiv", x, y)
    if abs(frexp(y.constant)[0]) == 0.5:
        return build.value("fmul", x, 1 / y.constant)
    return _quotient(x, y, build.value("fdiv", build.constant(1.0, F32), y))


def _relu(x: Value) -> Value:
    return x.builder.select(x.builder.value("flt", x, 0.0), 0.0, x)


def _exp(x: Value) -> Value:
    return x.builder.value("exp2", x.builder.value("fmul", x, log2(e)))


def _log(x: Value) -> Value:
    return x.builder.value("fmul", x.builder.value("log2", x), log(2))


def _logistic(minus_log2: Value) -> Value:
    """1 / (1 + 2^argument)."""
    op = minus_log2.builder.value
    return op("reciprocal", op("fadd", op("exp2", minus_log2), 1.0))


def _sigmoid(x: Value) -> Value:
    return _logistic(x.builder.value("fmul", x, -log2(e)))


def _tanh(x: Value) -> Value:
    """Twice the logistic of 2x, less 1. Near 0 that would cancel, so a series serves there."""
    op = x.builder.value
    square, (first, second, *rest) = op("fmul", x, x), _TANH_TERMS
    series = reduce(
        lambda sum, term: op("fma", sum, square, term), rest, op("fma", square, first, second)
    )
    far = op("fma", _logistic(op("fmul", x, -2 * log2(e))), 2.0, -1.0)
    return x.builder.select(
        op("flt", op("fabs", x), _TANH_SERIES_LIMIT), op("fmul", x, series), far
    )


def _silu(x: Value) -> Value:
    return x.builder.value("fmul", x, _sigmoid(x))


def _gelu_tanh(x: Value) -> Value:
    """(1 + tanh u) / 2 is the logistic of 2u, which keeps its precision where it is small."""
    op, slope = x.builder.value, -2 * sqrt(2 / pi) * log2(e)
    factor = op("fma", op("fmul", x, x), slope * _GELU_CUBIC, slope)
    return op("fmul", x, _logistic(op("fmul", x, factor)))


def _gelu(x: Value) -> Value:
    op = x.builder.value
    t = op("reciprocal", op("fma", op("fabs", x), _ERFC_SLOPE / sqrt(2), 1.0))
    first, second, *rest = (term / 2 for term in _ERFC_TERMS)
    series = reduce(lambda sum, term: op("fma", sum, t, term), rest, op("fma", t, first, second))
    bell = op("exp2", op("fmul", op("fmul", x, x), -log2(e) / 2))
    tail = op("fmul", op("fmul", series, t), bell)
    return op("fmul", x, x.builder.select(op("flt", x, 0.0), tail, op("fma", tail, -1.0, 1.0)))


def _rounded(dtype: str, x: Value) -> Value:
    return x.to(Type(dtype)).to(F32)


def _power_of_two_scale(maximum: Value, threshold: Value, lowered_by: Value) -> Value:
    """The power of two in `maximum`, or the next if its significand reaches `threshold`, with its
    exponent lowered. It is at least 2^-127, and NaN if `maximum` is not finite."""
    assert threshold.constant is not None and lowered_by.constant is not None
    build, bits = maximum.builder, maximum.builder.value("fabs", maximum).view(I32)
    carry = round((2 - threshold.constant) * 2**FRACTION_BITS)
    lowered = (bits + (carry - (int(lowered_by.constant) << FRACTION_BITS))) & -(1 << FRACTION_BITS)
    least = 1 << (FRACTION_BITS - 1)
    return build.select(bits < EXPONENT, build.value("max", lowered, least), EXPONENT | least).view(
        F32
    )


def _in_first_chunk(x: Value, chunk: Value) -> Value:
    return x.builder.select(chunk.equals(0), x, 0)


class Function(NamedTuple):
    emit: Callable[..., Value]
    instructions: int = 1
    """About how many it takes, for the cost model."""


FUNCTIONS: Mapping[str, Function] = {
    "add": Function(_operation("fadd")),
    "subtract": Function(_operation("fsub")),
    "multiply": Function(_operation("fmul")),
    "divide": Function(_divide, 8),
    "negate": Function(_operation("fneg"), 0),
    "abs": Function(_operation("fabs"), 0),
    "min": Function(_operation("fmin")),
    "max": Function(_operation("fmax")),
    "less": Function(_comparison("flt")),
    "at_most": Function(_comparison("fle")),
    "greater": Function(_comparison("flt", order=-1)),
    "at_least": Function(_comparison("fle", order=-1)),
    "equal": Function(_comparison("feq")),
    "unequal": Function(_comparison("feq", truth=0.0)),
    "where": Function(_where, 2),
    "exp": Function(_exp, 5),
    "log": Function(_log, 5),
    "sqrt": Function(_operation("sqrt"), 5),
    "rsqrt": Function(_operation("rsqrt"), 5),
    "tanh": Function(_tanh, 16),
    "sigmoid": Function(_sigmoid, 8),
    "relu": Function(_relu),
    "silu": Function(_silu, 8),
    "gelu": Function(_gelu, 18),
    "gelu_tanh": Function(_gelu_tanh, 10),
    "round_to_bf16": Function(partial(_rounded, "bf16"), 2),
    "round_to_f16": Function(partial(_rounded, "f16"), 2),
    # A program cannot name these.
    "round_to_fp8_e4m3": Function(partial(rounded_to_minifloat, "fp8_e4m3"), 6),
    "quotient": Function(_quotient, 5),
    "finite_quotient": Function(partial(_quotient, is_finite=True), 3),
    "power_of_two_scale": Function(_power_of_two_scale, 5),
    "from_integer": Function(lambda bits: bits.builder.value("from_integer", bits.view(I32))),
    "in_first_chunk": Function(_in_first_chunk),
}
