"""A kernel is a tree: blocks hold operations, and `for` and `if` hold blocks.

`for start, stop, step, initial...` has one block, whose arguments are the index and the carried
values. `if condition` has two. What a block yields becomes the next trip's carried values or the
operation's results. A loop marked `while_first` also ends once its first carried value is false.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kcc.ir.values import Value


class Box(NamedTuple):
    """The most that one instruction moves through a tensor map, as it lies in shared memory."""

    rows: int
    row_bytes: int
    swizzle_bytes: int
    element_bits: int


class Buffer(NamedTuple):
    """A workgroup's part of a tile, in its shared memory."""

    rows: int
    row_bytes: int
    swizzle_bytes: int
    cluster: tuple[tuple[int, int], ...] = ()
    """For each bit of the rank, the (row, column) that it moves this part by. (0, 0) is a copy."""

    def __str__(self) -> str:
        spread = "".join(f"/{row},{column}" for row, column in self.cluster)
        return f"{self.rows}x{self.row_bytes}B^{self.swizzle_bytes}{spread}"

    @property
    def copies(self) -> int:
        return 1 << self.cluster.count((0, 0))


Attribute = int | str | tuple[int, ...] | Buffer


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    operands: tuple[Value, ...] = ()
    results: tuple[Value, ...] = ()
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    blocks: tuple["Block", ...] = ()

    @property
    def count(self) -> int | None:
        """Of a counted wait."""
        count = self.attributes.get("count")
        return count if isinstance(count, int) else None


@dataclass(frozen=True, eq=False)
class Block:
    arguments: tuple[Value, ...]
    operations: tuple[Operation, ...]
    yields: tuple[Value, ...]

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for block in operation.blocks:
                yield from block.walk()


@dataclass(frozen=True, eq=False)
class Kernel:
    symbol: str
    threads: int
    cluster_size: int
    shared_bytes: int
    body: Block
    """Its arguments are the kernel's parameters."""
    boxes: Mapping[Value, Box]
    """Of those that are tensor maps."""
    resident_workgroups: int = 1
    """How many must fit on a unit at once, which bounds its registers."""
