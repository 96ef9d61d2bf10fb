"""Integer expressions as JSON: how a manifest says what depends on the call.

An expression is an integer, a variable's name, or `[operator, left, right]`:

    >>> evaluate(["ceil_div", "m", 128], {"m": 300})
    3

Values fit 64 signed bits and no dividend is negative, so C computes the same results.
Comparisons give 0 or 1; `min` and `max` of those serve as "and" and "or".
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Expression: TypeAlias = "int | str | Sequence[Expression]"

Formula: TypeAlias = Callable[[Mapping[str, int]], int]
"""An expression as a function of the variables."""

Operators: TypeAlias = Mapping[str, Callable[[int, int], int]]


def _blend(low: Any, high: Any) -> Any:
    """The larger, and up to a sixth more as the smaller comes near it."""
    ratio = low * 256 // (high + 1)
    return high + low * (ratio * ratio * ratio // 65536) // (6 * 256)


OPERATORS: Operators = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "ceil_div": lambda left, right: (left + right - 1) // right,
    "min": min,
    "max": max,
    "blend": lambda left, right: _blend(min(left, right), max(left, right)),
    "eq": lambda left, right: int(left == right),
    "le": lambda left, right: int(left <= right),
}


def array_operators(numpy: Any) -> Mapping[str, Any]:
    """The same for arrays. The caller brings NumPy, which the loader must not import."""
    return {
        **OPERATORS,
        "min": numpy.minimum,
        "max": numpy.maximum,
        "blend": lambda left, right: _blend(numpy.minimum(left, right), numpy.maximum(left, right)),
        "eq": lambda left, right: numpy.equal(left, right).astype(numpy.int64),
        "le": lambda left, right: numpy.less_equal(left, right).astype(numpy.int64),
    }


def evaluate(
    expression: Expression, variables: Mapping[str, int], operators: Operators = OPERATORS
) -> int:
    if isinstance(expression, int):
        return expression
    if isinstance(expression, str):
        return variables[expression]
    name, left, right = expression
    apply = operators[str(name)]
    return apply(evaluate(left, variables, operators), evaluate(right, variables, operators))


def evaluate_once(expression: Expression, values: dict[Any, Any], operators: Operators) -> Any:
    """For arrays. It adds each part to the variables' `values`, since a cost repeats most parts."""
    if isinstance(expression, int):
        return expression
    if expression not in values:
        name, left, right = expression
        operands = (evaluate_once(each, values, operators) for each in (left, right))
        values[expression] = operators[str(name)](*operands)
    return values[expression]


def formula(expression: Expression) -> Formula:
    """For an expression that is evaluated often. It is made of closures, so no text is executed."""
    if isinstance(expression, int):
        return lambda variables: expression
    if isinstance(expression, str):
        return operator.itemgetter(expression)
    name, left, right = expression
    apply = OPERATORS[str(name)]
    # Calls are most of the cost, so the commonest operands get none of their own.
    match name, left, right:
        case "eq", ["mod", str(variable), int(modulus)], 0:
            return lambda variables: 0 if variables[variable] % modulus else 1
        case _, str(variable), int(number):
            return lambda variables: apply(variables[variable], number)
        case _, _, int(number):
            only = formula(left)
            return lambda variables: apply(only(variables), number)
    first, second = formula(left), formula(right)
    return lambda variables: apply(first(variables), second(variables))


def formulas(expressions: Sequence[Expression]) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
    """As `formula`, for several at once."""
    if len(expressions) > 1 and all(isinstance(each, str) for each in expressions):
        return operator.itemgetter(*expressions)
    constants = [each if isinstance(each, int) else 0 for each in expressions]
    others = [(at, formula(it)) for at, it in enumerate(expressions) if not isinstance(it, int)]

    def values(variables: Mapping[str, int]) -> tuple[int, ...]:
        found = constants.copy()
        for place, value_of in others:
            found[place] = value_of(variables)
        return tuple(found)

    return values


def variables_of(expression: Expression) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    elif not isinstance(expression, int):
        for operand in expression[1:]:
            yield from variables_of(operand)
