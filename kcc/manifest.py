"""The manifest: all that a loader must know to check a call and launch it.

The planner writes it and the loader obeys it, so the loader knows no kernel by name. Its
expressions (see `kcc.expression`) may use these variables:

    a.address, a.shape0, a.shape1, ...   for each tensor; shapes count array elements
    a.stride0, ...                       in bytes, for each axis but the last, which is contiguous
                                         unless the tensor is `strided`
    bias.dtype, bias.element_bytes       for a tensor with `other_dtypes`: which it has, counting
                                         its `dtype` as 0; and that one's size
    m, n, k                              each `Size`
    units                                the device's SMs or compute units
    resident                             in a route: how many workgroups of its matmul the
                                         device holds at once
    workspace.address                    in a scalar's value or a tensor map's address: the route's
                                         scratch memory, on a 16-byte boundary

The stride of an axis with one element means nothing, so the loader gives the length of that
element, rounded up to the tensor's alignment.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kcc.expression import Expression

FORMAT_VERSION = 2
"""Version 1 lacked `TensorRule`'s last four fields and their variables, `Route`'s last three,
`Manifest.ranked_units`, the operator `blend`, and the dtypes int8 and uint8. The sides of its boxes
were numbers."""


@dataclass(frozen=True)
class Size:
    """A size of the problem, read off the tensors. If one is 0, nothing is launched."""

    name: str
    value: Expression
    minimum: int
    maximum: int
    multiple: int

    def allows(self, extent: int) -> bool:
        return self.minimum <= extent <= self.maximum and extent % self.multiple == 0


@dataclass(frozen=True)
class PackStep:
    """One step of `op.pack`. `values` may use `shape0`, `shape1`, ... of the unpacked tensor.

    `pad` appends zeros up to a shape, `reshape` is row-major, and `permute` orders the axes.
    `nibbles` orders the 4-bit values in each run of that many, low nibbles first.
    """

    action: Literal["pad", "reshape", "permute", "nibbles"]
    values: tuple[Expression, ...]


@dataclass(frozen=True)
class TensorRule:
    """What one tensor argument must be. `shape` is that of the packed form, if there is one."""

    name: str
    dtype: str
    shape: tuple[Expression, ...]
    alignment_bytes: int
    """Of its address and of every stride."""
    written: bool
    packing: tuple[PackStep, ...]
    optional: bool = False
    """A call may omit it. Then all its variables are 0."""
    may_be: str = ""
    """A written tensor that this one may be exactly: with its address, shape and strides."""
    other_dtypes: tuple[str, ...] = ()
    """Types that it may have instead. It is then aligned to its own elements, and no more."""
    strided: bool = False
    """Its last axis need not be contiguous, and so has a stride variable too."""
    squeezes: bool = False
    """Axes of length 1 may be added or left out. Its variables are as if it had `shape`."""
    unpacked_shape: tuple[Expression, ...] = ()
    """If it is packed, the shape that it had before."""


@dataclass(frozen=True)
class Scalar:
    """A kernel argument that is a little-endian integer or address."""

    size_bytes: int
    value: Expression


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument that is a 128-byte TMA descriptor, or zeros where `when` is 0.

    Axes are innermost first, and the innermost has no stride. Out-of-range elements read as zero.
    """

    when: Expression
    element_bytes: int
    """0 for 4-bit values that take a byte each once loaded. `extents` and `box` count values."""
    address: Expression
    extents: tuple[Expression, ...]
    strides_bytes: tuple[Expression, ...]
    box: tuple[Expression, ...]
    swizzle_bytes: int
    fetches_ahead: Expression = 1
    """Whether a miss in L2 fetches 256 bytes, and not just its own line."""


@dataclass(frozen=True)
class Resources:
    """What the assembler reported for one kernel."""

    registers: int
    spills: int
    """32-bit registers spilled."""
    stack_bytes: int
    static_shared_bytes: int


@dataclass(frozen=True)
class Kernel:
    symbol: str
    schedule: Mapping[str, Any]
    """Every `schedule` key that applies to the target, as chosen or pinned."""
    threads: int
    cluster_size: int
    """Consecutive workgroups along x that form a cluster."""
    dynamic_shared_bytes: int
    starts_early: bool
    """It may start before the stream's previous kernel ends, and waits for that one itself."""
    resources: Resources
    warnings: tuple[str, ...]
    subtile_schedule: tuple[str, ...] = ()
    """Lines of text for people: the order of one trip round the K loop, if it has such an order."""


@dataclass(frozen=True)
class Launch:
    symbol: str
    grid: tuple[Expression, ...]
    """Workgroups along x, y and z."""
    arguments: tuple[Scalar | TensorMap, ...]


@dataclass(frozen=True)
class Requirement:
    holds: Expression
    message: str


LAST_RESORT_COST = 2**60
"""Added to the cycles of a route that is only for the calls that the others refuse."""


@dataclass(frozen=True)
class Route:
    """One way to serve a call. Of those whose requirements hold, the first cheapest is taken."""

    requirements: tuple[Requirement, ...]
    cost: Expression
    launches: tuple[Launch, ...]
    workspace_bytes: Expression = 0
    """Scratch memory for its launches, which may hold anything when the first starts.

    It uses only sizes, `units` and `resident`, and never falls as those two rise.
    """
    matmul: int = 0
    """Which launch multiplies. Those before it prepare its operands, and those after finish."""
    wins: tuple[int, ...] = ()
    """The ranges of M, each as its start and then its stop, in which no route that could serve the
    call comes before this one on a device of `ranked_units`. They only save weighing the costs."""
    second_matmul: int = 0
    """In an expert layer, the launch that multiplies by `b2`. The last one then sums the slots."""


@dataclass(frozen=True)
class Manifest:
    name: str
    target: str
    spec: Mapping[str, Any]
    toolchain: Mapping[str, str]
    sizes: tuple[Size, ...]
    tensors: tuple[TensorRule, ...]
    kernels: tuple[Kernel, ...]
    routes: tuple[Route, ...]
    ranked_units: int = 0
    """The `units` for which the routes' `wins` hold."""
