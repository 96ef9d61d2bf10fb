"""What the loader needs from CUDA, HIP or the simulator.

The loader does all the checking, choosing and packing. A driver only finds memory, loads code and
launches it, so a kernel in the simulator gets the very arguments that it would get on a card.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kcc.runtime.artifact import Artifact

Run = Callable[[int], None]
"""Launches on a stream, given as the driver's handle."""


@dataclass(frozen=True)
class Tensor:
    """A caller's array, as a device sees it."""

    address: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    dtype: str
    """As PyTorch and NumPy name it, such as "bfloat16"."""
    device: int
    writable: bool
    owner: object
    """Whatever keeps the memory alive."""


class TiledView(NamedTuple):
    """A manifest's `TensorMap` with its expressions evaluated. Axes are innermost first."""

    element_bytes: int
    address: int
    extents: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    fetches_ahead: bool = True

    @property
    def span_bytes(self) -> int:
        """From its first byte to its last."""
        row, *outer = self.extents
        row_bytes = row * self.element_bytes or (row + 1) // 2
        steps = zip(outer, self.strides_bytes, strict=True)
        return row_bytes + sum((extent - 1) * stride for extent, stride in steps)


class Function(Protocol):
    """One kernel, loaded on one device."""

    @property
    def resident_workgroups(self) -> int:
        """How many of its workgroups the device holds at once, in whole clusters."""

    def prepare(
        self, grid: Sequence[int], arguments: Sequence[bytes], tensors: Mapping[str, Tensor]
    ) -> Run:
        """`tensors` is the memory that the kernel may touch; only those `writable` may be written.

        The simulator holds every access to it. A card ignores it, and may be given none.
        """


class Device(Protocol):
    """One that can be divided also has `partitions`: see `kcc.runtime.partitions`.

    One that runs earlier targets also has `shared_bytes`, the most that a workgroup may use.
    """

    @property
    def target(self) -> str:
        """Its architecture, such as "sm_90a". `kcc.runtime.compatibility` says what that runs."""

    @property
    def units(self) -> int:
        """Its SMs or compute units."""

    def load(self, artifact: Artifact) -> Mapping[str, Function]:
        """Load every kernel of the manifest, by symbol."""

    def tensor_map_encoder(self, view: TiledView) -> Callable[[int], bytes]:
        """A function that gives the descriptor of this view, moved to an address."""

    def allocate(self, size_bytes: int, stream: int) -> int:
        """The address of memory for the work that is queued on `stream` between this and `free`."""

    def free(self, address: int, stream: int) -> None: ...


class Driver(Protocol):
    def describe(self, name: str, array: object) -> Tensor:
        """Locate the argument `name`, or raise `LaunchError` if this driver cannot reach it."""

    def device(self, ordinal: int) -> Device: ...
