"""Integer expressions as JSON: how a manifest says what depends on the call.

An expression is an integer, a variable's name, or `[operator, left, right]`:

    >>> evaluate(["ceil_div", "m", 128], {"m": 300})
    3

Values fit 64 signed bits and no dividend is negative, so C computes the same results.
Comparisons give 0 or 1; `min` and `max` of those serve as "and" and "or".
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import gcd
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
    """For an expression that is evaluated often. It is made of closures, so no text is executed.

    Calls are most of the cost, so the commonest forms take one closure for many operators.
    """
    if isinstance(expression, int):
        return lambda variables: expression
    if isinstance(expression, str):
        return operator.itemgetter(expression)
    if multiples := _multiples(expression):
        return _are_multiples(multiples)
    name, left, right = expression
    if isinstance(right, int):
        return _chain(expression)
    apply, first, second = OPERATORS[str(name)], formula(left), formula(right)
    return lambda variables: apply(first(variables), second(variables))


def _multiples(expression: Expression) -> list[tuple[str, int]]:
    """Each variable and its modulus, if all it asks is that they be multiples of those."""
    match expression:
        case "eq", ["mod", str(variable), int(modulus)], 0:
            return [(variable, modulus)]
        case "eq", ["mod", ["mul", str(variable), int(factor)], int(modulus)], 0 if modulus:
            return [(variable, modulus // gcd(factor, modulus))]
        case "min", left, right if (second := _multiples(right)) and (first := _multiples(left)):
            return first + second
    return []


def _are_multiples(multiples: Sequence[tuple[str, int]]) -> Formula:
    if len(multiples) == 1:
        ((name, modulus),) = multiples
        return lambda variables: 0 if variables[name] % modulus else 1

    def holds(variables: Mapping[str, int]) -> int:
        remainders = 0
        for name, modulus in multiples:
            remainders |= variables[name] % modulus
        return 0 if remainders else 1

    return holds


def _chain(expression: Expression) -> Formula:
    """For operators that each take the result so far, and a number."""
    steps: list[tuple[Callable[[int, int], int], int]] = []
    while not isinstance(expression, int | str) and isinstance(number := expression[2], int):
        name, expression, _ = expression
        if name == "ceil_div":  # Two built-in operators are quicker than one of ours.
            steps[:0] = (operator.add, number - 1), (operator.floordiv, number)
        else:
            steps.insert(0, (OPERATORS[str(name)], number))
    first = formula(expression)

    def value_of(variables: Mapping[str, int]) -> int:
        value = first(variables)
        for apply, number in steps:
            value = apply(value, number)
        return value

    return value_of


def formulas(expressions: Sequence[Expression]) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
    """As `formula`, for several at once."""
    if len(expressions) > 1 and all(isinstance(each, str) for each in expressions):
        return operator.itemgetter(*expressions)
    numbers = tuple(each if isinstance(each, int) else 0 for each in expressions)
    others = [(at, formula(it)) for at, it in enumerate(expressions) if not isinstance(it, int)]
    if not others:
        return lambda variables: numbers
    if len(others) == 1:
        ((place, only),) = others
        if len(numbers) == 1:
            return lambda variables: (only(variables),)
        before, after = numbers[:place], numbers[place + 1 :]
        return lambda variables: (*before, only(variables), *after)

    def values(variables: Mapping[str, int]) -> tuple[int, ...]:
        found = list(numbers)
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
