"""A kernel is a tree: blocks hold operations, and `for` and `if` hold blocks.

`for start, stop, step, initial...` has one block, whose arguments are the index and the carried
values. `if condition` has two. What a block yields becomes the next trip's carried values or the
operation's results. A loop marked `while_first` also ends once its first carried value is false.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kcc.ir.tensor_copies import Box, Buffer
from kcc.ir.values import Value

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
