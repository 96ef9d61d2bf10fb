"""Linear layouts, which say where each element of a tile is.

The inner part of every layout is linear over GF(2): each bit of an index contributes a fixed
number, and the contributions combine by XOR. Transposes and swizzles are both such maps:

    >>> swap = Linear((2, 1))      # bit 0 is worth 2, and bit 1 is worth 1
    >>> [swap(index) for index in range(4)]
    [0, 2, 1, 3]

Around that part is a grid of plain multiples, because a size such as 96 rows has no such map.
Everything here takes ints while planning, and IR values while building a kernel.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from kcc.ir import Index
from kcc.targets.facts import Bases, Fragment


def bit_count(size: int) -> int:
    """How many bits index `size` things, a power of two. Any other size is rounded down to one."""
    return size.bit_length() - 1


def largest_power_of_two_in(number: int, limit: int) -> int:
    return min(number & -number, limit)


@dataclass(frozen=True)
class Linear:
    bases: tuple[int, ...]
    """What each bit of the index contributes, lowest first. Higher bits contribute nothing."""

    def __call__(self, index: Index) -> Index:
        result: Index = 0
        for distance, mask in self._moves.items():
            bits = index & mask
            result = result ^ (bits << distance if distance >= 0 else bits >> -distance)
        return result

    @cached_property
    def _moves(self) -> dict[int, int]:
        """The bits that move by each distance, so that one mask and one shift serve them all."""
        masks: dict[int, int] = defaultdict(int)
        for source, base in enumerate(self.bases):
            for destination in range(base.bit_length()):
                if base >> destination & 1:
                    masks[destination - source] |= 1 << source
        return masks


@dataclass(frozen=True)
class Spread:
    """A linear map from an index, such as a lane, to a (row, column)."""

    bases: Bases

    def __call__(self, index: Index) -> tuple[Index, Index]:
        rows = Linear(tuple(row for row, _ in self.bases))
        columns = Linear(tuple(column for _, column in self.bases))
        return rows(index), columns(index)

    @cached_property
    def positions(self) -> tuple[tuple[int, int], ...]:
        found = [(0, 0)]
        for row, column in self.bases:
            found += [(row ^ earlier_row, column ^ earlier) for earlier_row, earlier in found]
        return tuple(found)

    @property
    def run(self) -> int:
        """How many consecutive indices hold consecutive columns: the widest vector access."""
        length = 1
        for base in self.bases:
            if base != (0, length):
                break
            length *= 2
        return length


def transposed(fragment: Fragment) -> Fragment:
    return Fragment(*(tuple((column, row) for row, column in bases) for bases in fragment))
