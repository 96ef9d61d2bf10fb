"""Index tensors, which may be int32 or int64 from one call to the next.

An index becomes an i32. A large int64 must not pass for the small number in its low word.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kcc.ir import Index, Value
from kcc.ir.types import I32, I64
from kcc.lower.kernel.scope import Scope
from kcc.lower.problem.grouping import Slots, SortedSlots

_WORD_BYTES = 4
_LARGEST = 2**31 - 1


class IndexVector:
    def __init__(self, scope: Scope, tensor: str) -> None:
        self._build, self._start = scope.build, scope.parameters[tensor]
        self._element_bytes = scope.parameters[f"{tensor}_element_bytes"]

    def load(self, position: Index) -> Value:
        """The result is negative if the index is, or if it does not fit. It needs no branch."""
        return self._narrowed(*self._words(position))

    def load_clamped(self, position: Index) -> Value:
        """The nearest i32 that is not negative."""
        build, (low, high) = self._build, self._words(position)
        return build.select(high < 0, 0, build.value("umin", self._narrowed(low, high), _LARGEST))

    def load_ahead(self, positions: Sequence[Index]) -> list[Value]:
        """As `load`, but for int32 there is one load each, and nothing waits for it yet."""
        return self._build.branch(
            self._element_bytes.equals(_WORD_BYTES),
            lambda: [self._word(self._address(each, _WORD_BYTES)) for each in positions],
            lambda: [self.load(each) for each in positions],
        )

    def _words(self, position: Index) -> tuple[Value, Value]:
        """Its first and its last. For an int32, those are the same word."""
        first = self._address(position, self._element_bytes.to(I64))
        last = self._build.value("offset", first, (self._element_bytes - _WORD_BYTES).to(I64))
        return self._word(first), self._word(last)

    def _narrowed(self, low: Value, high: Value) -> Value:
        return self._build.select(high.equals(0) | self._element_bytes.equals(_WORD_BYTES), low, -1)

    def _address(self, position: Index, element_bytes: Index) -> Value:
        offset = self._build.lift(position).to(I64) * element_bytes
        return self._build.value("offset", self._start, offset)

    def _word(self, address: Value) -> Value:
        return self._build.value("global.load", address, result=I32)


class ExpertIds:
    """A *slot* is one choice of one token. Slots are numbered token by token."""

    def __init__(self, scope: Scope, count: int, choices: int) -> None:
        self._build, self._ids = scope.build, IndexVector(scope, Slots.indices)
        self._count, self._choices = count, choices
        self._pitch = scope.parameters[f"{Slots.indices}_pitch"]

    def key(self, slot: Value) -> Value:
        """Its expert, or `count` if that is not held here. Seen as unsigned, -1 is too large."""
        position = slot // self._choices * self._pitch + slot % self._choices
        return self._build.value("umin", self._ids.load(position), self._count)


def sorted_row(scope: Scope, slot: Value) -> Value:
    """Where kcc's sort has put it, or -1 if its expert is not held."""
    start, build = scope.parameters[SortedSlots.positions], scope.build
    address = build.value("offset", start, slot.to(I64) * _WORD_BYTES)
    return build.value("global.load", address, result=I32)


class Tokens(NamedTuple):
    """As an `IndexVector` of each slot's token, which needs no memory."""

    choices: int

    def load(self, slot: Value) -> Value:
        return slot // self.choices

    def load_ahead(self, slots: Sequence[Value]) -> list[Value]:
        return list(map(self.load, slots))
