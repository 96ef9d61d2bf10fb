"""An epilogue's text as a graph, read apart from the compiler so that no mistake is shared.

It follows docs/reference/programs.md. The text comes from an artifact, so it is parsed and never
executed. It is not held to the compiler's limits on what a tile can do.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import pairwise
from math import lcm
from typing import Any

from kcc.errors import Error
from kcc.verification.epilogue import APPROXIMATIONS

_MOST_CHARACTERS, _MOST_DEPTH = 2**14, 128
_MOST_RUN, _MOST_HALVINGS = 256, 16

_OPERATORS: Mapping[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_OPERANDS = {"where": 3, "clamp": 3, "abs": 1, "relu": 1} | {
    str(name): 1 for name in APPROXIMATIONS
}
_WIDENINGS = {"first": Fraction(1, 2), "last": Fraction(1, 2), "join": Fraction(2)}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`first` and `last` are the two results of a split."""

    operation: str
    operands: tuple["Node", ...] = ()
    detail: Any = None
    """A number, an input's name, a type to round to, or a run. A run of None is half the row."""
    line: int = 0

    @cached_property
    def widening(self) -> Fraction:
        """Its width over that of its operands."""
        return _WIDENINGS.get(self.operation, Fraction(1))

    @cached_property
    def width(self) -> Fraction | None:
        """As a fraction of N. With None, it takes the width of whatever it meets."""
        if self.operation == "acc":
            return Fraction(1)
        return next((each.width * self.widening for each in self.operands if each.width), None)

    @cached_property
    def depth(self) -> int:
        return 1 + max((each.depth for each in self.operands), default=0)

    @property
    def is_by_halves(self) -> bool:
        return self.operation in _WIDENINGS and self.detail is None

    @cached_property
    def stretches(self) -> Fraction:
        """How many separate stretches of its row come from each stretch of acc's."""
        of_operands = next((each.stretches for each in self.operands if each.width), Fraction(1))
        return of_operands * self.widening if self.is_by_halves else of_operands


@dataclass(frozen=True)
class Program:
    results: Mapping[str, Node]

    def width(self, result: str) -> Fraction:
        return self.results[result].width or Fraction(1)

    @cached_property
    def uses(self) -> Sequence[tuple[Node, Fraction]]:
        """Each node that a result needs, with each width that it has there."""
        found = [(node, self.width(name)) for name, node in self.results.items()]
        seen = set(found)
        for node, width in found:
            for use in ((each, width / node.widening) for each in node.operands):
                if use not in seen:
                    seen.add(use)
                    found.append(use)
        return found

    @cached_property
    def input_widths(self) -> Mapping[str, Fraction]:
        return {node.detail: width for node, width in self.uses if node.operation == "input"}

    @cached_property
    def thresholds(self) -> Sequence[float]:
        """In order, the numbers that it might compare `column` with."""
        nodes = [node for node, _ in self.uses]
        reads_column = any(each.operation == "column" for each in nodes)
        return sorted({it.detail for it in nodes if it.operation == "number" and reads_column})

    @cached_property
    def tile_stretches(self) -> int:
        """2 if a tile takes its columns from both halves of N, as a split by halves needs."""
        return max(node.stretches.denominator for node, _ in self.uses)

    @cached_property
    def multiple(self) -> int:
        """Of N, so that every run is whole."""
        return lcm(*((width / _period(node)).denominator for node, width in self.uses))


def _period(node: Node) -> int:
    """What its width must be a multiple of."""
    if node.operation in ("first", "last", "block_sum", "block_max"):
        return int(node.detail or 1)
    return 2 * int(node.detail or 1) if node.operation == "join" else 1


def program_of(spec: Mapping[str, Any]) -> Program:
    keys = spec.get("epilogue", {})
    if "program" in keys:
        text, inputs = keys["program"], tuple(spec.get("inputs", ()))
    else:
        text, inputs = "\n".join(_spelt_out(keys)), ("bias", "residual")
    if not isinstance(text, str) or len(text) > _MOST_CHARACTERS:
        raise Error(f"epilogue.program must be a text of at most {_MOST_CHARACTERS:,} characters")
    return parse(text, inputs, ("out", *spec.get("outputs", ())))


def _spelt_out(keys: Mapping[str, Any]) -> Iterator[str]:
    linear = "acc + bias" if keys.get("bias") else "acc"
    yield f"gate, up = split({linear})" if keys.get("gated") else f"gate = {linear}"
    yield "out = {}(gate){}{}".format(
        keys.get("activation") or "",
        " * up" if keys.get("gated") else "",
        " + residual" if keys.get("residual") else "",
    )


@lru_cache(maxsize=64)
def parse(text: str, inputs: tuple[str, ...] = (), results: tuple[str, ...] = ("out",)) -> Program:
    reader = _Reader(inputs)
    try:
        for statement in ast.parse(text).body:
            reader.assign(statement)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise Error(f"the artifact's epilogue.program cannot be read: {error}") from None
    if missing := [name for name in results if name not in reader.names]:
        raise Error(f"the artifact's epilogue.program never assigns {', '.join(missing)}")
    program = Program({name: reader.names[name] for name in results})
    for node, width in program.uses:
        if any(each.width not in (None, width / node.widening) for each in node.operands):
            raise _fault(node.line, "the widths of these operands disagree")
        if not 2**-_MOST_HALVINGS <= width <= 1:
            raise _fault(node.line, f"no value can be {width} times as wide as acc")
    return program


def _fault(line: int, reason: str) -> Error:
    return Error(f"the artifact's epilogue.program, line {line}: {reason}")


class _Reader:
    def __init__(self, inputs: Sequence[str]) -> None:
        self.names = {name: Node("input", (), name) for name in inputs}
        self.names |= {"acc": Node("acc"), "column": Node("column")}

    def assign(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                pairs = [(name, self._value(value))]
            case ast.Assign(
                [ast.Tuple([ast.Name(first), ast.Name(last)])],
                ast.Call(ast.Name("split"), [whole, *run], []) as call,
            ):
                operand, detail = self._value(whole), _run(call, run)
                pairs = [
                    (name, _node(call, half, [operand], detail))
                    for name, half in ((first, "first"), (last, "last"))
                ]
            case _:
                raise _fault(statement.lineno, "this is no assignment to a name, nor a split")
        for name, node in pairs:
            if name in self.names:
                raise _fault(statement.lineno, f"{name} has a value already")
            if name != "_":
                self.names[name] = node

    def _value(self, place: ast.expr) -> Node:
        match place:
            case ast.Constant(int() | float() as number):
                return Node("number", (), float(number))
            case ast.Name(name):
                if name not in self.names:
                    raise _fault(place.lineno, f"{name} has no value")
                return self.names[name]
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._value(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return self._apply(place, "negate", [operand])
            case ast.BinOp(x, sign, y) if type(sign) in _OPERATORS:
                return self._apply(place, _OPERATORS[type(sign)], [x, y])
            case ast.Compare(x, relations, others) if all(
                type(it) in _OPERATORS for it in relations
            ):
                values = [self._value(each) for each in (x, *others)]
                links = [
                    _node(place, _OPERATORS[type(relation)], pair)
                    for relation, pair in zip(relations, pairwise(values), strict=True)
                ]
                return _node(place, "min", links)
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as operands, []):
                return self._apply(place, name, operands)
            case ast.Call(ast.Name("round"), [x, ast.Constant("bf16" | "f16" as dtype)], []):
                return self._apply(place, "round", [x], dtype)
            case ast.Call(ast.Name("join"), [x, y, *run], []):
                return self._apply(place, "join", [x, y], _run(place, run))
            case ast.Call(ast.Name("block_sum" | "block_max" as name), [x, columns], []):
                return self._apply(place, name, [x], _run(place, [columns]))
            case ast.Call(ast.Name(name), operands, []) if _OPERANDS.get(name) == len(operands):
                return self._apply(place, name, operands)
        raise _fault(place.lineno, f"this kcc has no reference for `{ast.unparse(place):.60}`")

    def _apply(
        self, place: ast.expr, operation: str, operands: Sequence[ast.expr], detail: object = None
    ) -> Node:
        return _node(place, operation, [self._value(each) for each in operands], detail)


def _node(place: ast.expr, operation: str, operands: Sequence[Node], detail: object = None) -> Node:
    node = Node(operation, tuple(operands), detail, place.lineno)
    if node.depth > _MOST_DEPTH:
        raise _fault(place.lineno, f"more than {_MOST_DEPTH} operations form a chain")
    return node


def _run(place: ast.expr, given: Sequence[ast.expr]) -> int | None:
    match given:
        case []:
            return None
        case [ast.Constant(int(run))] if 0 < run <= _MOST_RUN and run.bit_count() == 1:
            return run
    raise _fault(place.lineno, f"a run must be a power of two, up to {_MOST_RUN}")
