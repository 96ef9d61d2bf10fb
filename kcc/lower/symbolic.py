"""Arithmetic that gives a number while planning, and a manifest expression for the loader.

    >>> ceil_div(300, 128), expression(ceil_div(Symbolic("m"), 128))
    (3, ('ceil_div', 'm', 128))

So the cost model is written once, and the loader picks a kernel exactly as the planner would.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias, overload

from kcc.expression import OPERATORS, Expression
from kcc.ir import Value

Number: TypeAlias = "int | Symbolic"

_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1, "ceil_div": 1}


@dataclass(frozen=True)
class Symbolic:
    tree: Expression

    def __add__(self, other: Number) -> Number:
        return _apply("add", self, other)

    def __sub__(self, other: Number) -> Number:
        return _apply("sub", self, other)

    def __rsub__(self, other: int) -> Number:
        return _apply("sub", other, self)

    def __mul__(self, other: Number) -> Number:
        return _apply("mul", self, other)

    def __floordiv__(self, other: Number) -> Number:
        return _apply("div", self, other)

    def __rfloordiv__(self, other: int) -> Number:
        return _apply("div", other, self)

    def __mod__(self, other: Number) -> Number:
        return _apply("mod", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


M, N, K = map(Symbolic, "mnk")


def expression(number: Number) -> Expression:
    return number if isinstance(number, int) else number.tree


def number_of(given: Expression) -> Number:
    return given if isinstance(given, int) else Symbolic(given)


@overload
def ceil_div(left: Value, right: int) -> Value: ...
@overload
def ceil_div(left: Number, right: Number) -> Number: ...
def ceil_div(left: "Number | Value", right: Number) -> "Number | Value":
    """It also takes a kernel's value, so that a kernel and its loader can share a formula."""
    if isinstance(left, Value):
        assert isinstance(right, int)
        return (left + (right - 1)) // right
    return _apply("ceil_div", left, right)


def minimum(*numbers: Number) -> Number:
    return _extreme(min, numbers)


def maximum(*numbers: Number) -> Number:
    return _extreme(max, numbers)


def blend(*numbers: Number) -> Number:
    return reduce(partial(_apply, "blend"), numbers)


def equal(left: Number, right: Number) -> Number:
    return _apply("eq", left, right)


def at_most(left: Number, right: Number) -> Number:
    return _apply("le", left, right)


def substituted(given: Expression, value_of: Callable[[str], "Number | str"]) -> Number:
    """With a number or another name in place of each variable, and constants folded."""
    if isinstance(given, int):
        return given
    if isinstance(given, str):
        value = value_of(given)
        return Symbolic(value) if isinstance(value, str) else value
    name, left, right = given
    return _apply(str(name), substituted(left, value_of), substituted(right, value_of))


def _extreme(pick: Callable[[Any], Number], numbers: tuple[Number, ...]) -> Number:
    try:
        return pick(numbers)  # Plain integers are by far the commonest case.
    except TypeError:
        return reduce(partial(_apply, pick.__name__), numbers)


def _apply(name: str, left: Number, right: Number) -> Number:
    if isinstance(right, int):
        if isinstance(left, int):
            return OPERATORS[name](left, right)
        if _RIGHT_IDENTITY.get(name) == right:
            return left
    elif left == 0 and name == "add":
        return right
    return Symbolic((name, expression(left), expression(right)))
