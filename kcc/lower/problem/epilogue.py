"""The epilogue as data: a graph of f32 values, from the sums to each tensor that is stored.

The graph is a program's (see `kcc.frontend.program`), with A's and B's scales added before it and
quantising after it. What a kernel loads, the registers that it needs, and whether K may be split
atomically are all read off it.

It runs in two phases. The first works on each sum where the matrix instruction left it, and gives
one value for each. Those are *staged* in shared memory, where any lane can reach any column of a
row. The second phase does the rest.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from kcc.dtypes import DTYPES, DType
from kcc.frontend.program.nodes import Apply, Node, Number, Split, Sum, rewritten, walk
from kcc.frontend.program.widths import Width, Widths, measure
from kcc.lower.layouts import ScaleBlocks
from kcc.lower.problem.tensors import Tensor

_MOST_EARLY_OPERATIONS = 24
"""The first phase's code is repeated for every sum that a lane holds. The second's is a loop."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Load(Node):
    """A tensor's elements, repeated along whichever of the rows and the columns it lacks."""

    tensor: Tensor
    default: float = 0.0
    """The value if the tensor is optional, and the call omits it."""


@dataclass(frozen=True, eq=False)
class Chunk(Node):
    """Where K is split: the number of the chunk that the sum covers."""


@dataclass(frozen=True, eq=False)
class Staged(Node):
    """In the second phase: what the first one gave."""


@dataclass(frozen=True, eq=False)
class Given(Node):
    """One number for a whole row, which the kernel has worked out beforehand."""

    name: str = ""


class Output(NamedTuple):
    tensor: Tensor
    value: Node
    block: int = 1
    """One value is stored for each run of this many columns."""
    packing: ScaleBlocks | None = None


@dataclass(frozen=True, eq=False)
class Epilogue:
    outputs: tuple[Output, ...]
    """`out` comes first."""
    store: Literal["set", "add"] = "set"
    ends_early: tuple[bool, bool] = (False, False)
    """Whether a tile's valid rows, and its valid columns, can end before the tensor's do."""

    @property
    def tensor(self) -> Tensor:
        return self.outputs[0].tensor

    @property
    def is_scattered(self) -> bool:
        return bool(self.tensor.rows.indexed)

    @cached_property
    def widths(self) -> Widths:
        return measure([each.value for each in self.outputs])

    @property
    def multiple(self) -> int:
        """What N must be a multiple of, so that no stored element straddles an end of a half."""
        multiples, widths = [self.widths.multiple], self.widths
        for output, width in zip(self.outputs, widths.of_results, strict=True):
            unit = 2 * output.block if widths.halves(width) > 1 else 1
            multiples.append(unit * output.tensor.values_in_an_element << width.halvings)
        return max(multiples)

    @cached_property
    def first_phase(self) -> Node:
        """The last value through which all uses of the sums pass, of those that can be early."""
        values = [each.value for each in self.outputs]
        return next(
            node
            for node in reversed(walk(values))
            if not any(isinstance(each, Sum) for each in walk(values, [node]) if each is not node)
            and self._can_be_early(node)
        )

    @cached_property
    def second_phase(self) -> tuple[Node, ...]:
        """Each output's value."""
        values, first = (each.value for each in self.outputs), self.first_phase
        return tuple(rewritten(values, lambda node: Staged() if node is first else None))

    @cached_property
    def early_loads(self) -> tuple[Load, ...]:
        return loads_in([self.first_phase])

    @cached_property
    def late_loads(self) -> tuple[Load, ...]:
        return loads_in(self.second_phase)

    @property
    def loads_rows_ahead(self) -> bool:
        """Whether it loads runs of each row's own inputs before the sums are ready."""
        return False

    @cached_property
    def merged_halves(self) -> int:
        """2 if the first phase makes one value from both halves of N, as a gate does."""
        (width,) = self.widths.of_nodes[self.first_phase]
        return 1 + width.by_halves

    @cached_property
    def is_copy(self) -> bool:
        """Whether the second phase only rounds, after adding at most one matrix like `out`."""
        if len(self.outputs) > 1 or self.tensor.dtype.bits < 16:
            return False
        match self.second_phase[0]:
            case Apply(function="add", arguments=terms):
                others = [each for each in terms if not isinstance(each, Staged)]
                return len(others) == 1 and self._is_like_out(others[0])
            case value:
                return isinstance(value, Staged)

    @property
    def staged(self) -> DType:
        """The type between the phases. A value is rounded only once, at the end."""
        return self.tensor.dtype if self.is_copy and not self.late_loads else DTYPES["f32"]

    def _is_like_out(self, node: Node) -> bool:
        if isinstance(node, Apply) and node.function == "in_first_chunk":
            node = node.arguments[0]
        own = self.tensor.axes, self.tensor.dtype
        return isinstance(node, Load) and (node.tensor.axes, node.tensor.dtype) == own

    def _can_be_early(self, value: Node) -> bool:
        nodes = walk([value])
        operations = sum(isinstance(each, Apply) for each in nodes)
        # A matrix part may free its sums only once they have all been read.
        sides = {it.side for it in nodes if isinstance(it, Split) and uses_sum(it)}
        is_whole = len(sides) != 1 and operations <= _MOST_EARLY_OPERATIONS
        return is_whole and all(map(self._is_at_hand, nodes))

    def _is_at_hand(self, node: Node) -> bool:
        """Whether a lane can work it out from its own sums, and from vectors like their scales."""
        match node:
            case Load(tensor=tensor) if (columns := tensor.columns) is not None:
                fits = columns.size == "n" and self.widths.of_nodes[node] == {Width()}
                return fits and not tensor.is_matrix
            case Split(run=run):
                return run == 0
        return isinstance(node, Sum | Number | Apply | Load | Chunk)


def loads_in(values: Iterable[Node]) -> tuple[Load, ...]:
    """One for each tensor."""
    loads = (each for each in walk(values) if isinstance(each, Load))
    return tuple({each.tensor.name: each for each in loads}.values())


def uses_sum(value: Node) -> bool:
    return any(isinstance(each, Sum) for each in walk([value]))


def is_affine(value: Node) -> bool:
    """Whether it only scales the sum and adds to it, so that it can be applied chunk by chunk."""
    for node in filter(uses_sum, walk([value])):
        varying = sum(map(uses_sum, node.arguments))
        function = node.function if isinstance(node, Apply) else ""
        if varying > {"add": 2, "multiply": 1, "from_integer": 1}.get(function, 0):
            return False
    return True
