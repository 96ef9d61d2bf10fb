"""Global memory: nothing but the elements of the caller's arrays, read and written in place.

The gaps of a view do not exist, and shadows are kept by element, so a pitch costs nothing.
"""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kcc.runtime.driver import Tensor
from kcc.sim.arrays import Bytes, Flags, Integers, Memory, all_set, any_set, sparse_zeros
from kcc.sim.order import Access, History
from kcc.sim.shadow import Kind
from kcc.sim.tensor_shadow import TensorShadow

_SIGNED, _UNSIGNED = np.dtype(np.int64), np.dtype(np.uint64)
_4_GIB = 1 << 32
_FIRST_ADDRESS, _LAST_ADDRESS = 1 << 40, 1 << 47
_ALLOCATION_ALIGNMENT_BYTES = 256  # as cudaMalloc's and hipMalloc's
_MOST_KEPT_LOADS, _LARGEST_KEPT_LOAD_BYTES = 8192, 512


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An input that is too large to hold, whose bytes are made as a kernel reads them."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Integers, int], Bytes]
    """A row of so many bytes from each offset. Offsets count as if there were no gaps."""


class _Allocation(NamedTuple):
    offset: int
    """From the host's addresses to the device's."""
    written: dict[tuple[object, ...], NDArray[np.bool_]]
    """For each view."""


class AddressSpace:
    """Gives each buffer an address far from any other. Its views keep their offsets.

    A buffer starts just below a multiple of 4 GiB, so that a lost carry shows at once.
    """

    def __init__(self) -> None:
        self._allocations: dict[int, _Allocation] = {}
        self._next = _FIRST_ADDRESS

    def locate(self, array: NDArray[Any] | LazyArray) -> int:
        if isinstance(array, LazyArray):
            return self._reserve(array, 0, array.shape[0] * array.strides[0]).offset
        return array.ctypes.data + self._allocation(array).offset

    def written(self, array: NDArray[Any]) -> NDArray[np.bool_]:
        """Which elements of this view have been written so far."""
        masks = self._allocation(array).written
        if (view := (array.ctypes.data, array.shape, array.strides)) not in masks:
            masks[view] = sparse_zeros(array.shape, np.bool_)
        return masks[view]

    def _allocation(self, array: NDArray[Any]) -> _Allocation:
        buffer = array
        link: object = array
        while (link := getattr(link, "base", None)) is not None:
            if isinstance(link, np.ndarray):
                buffer = link
        return self._reserve(buffer, buffer.ctypes.data, buffer.nbytes)

    def _reserve(self, buffer: object, host_address: int, size_bytes: int) -> _Allocation:
        if id(buffer) not in self._allocations:
            if self._next > _LAST_ADDRESS:
                self._next = _FIRST_ADDRESS
            offset = self._next - _ALLOCATION_ALIGNMENT_BYTES - host_address
            self._allocations[id(buffer)] = _Allocation(offset, {})
            self._next += (size_bytes // _4_GIB + 4) * _4_GIB
            weakref.finalize(buffer, self._allocations.pop, id(buffer))
        return self._allocations[id(buffer)]


class _Region:
    """One tensor, as rows of contiguous bytes."""

    def __init__(self, name: str, tensor: Tensor, space: AddressSpace, history: History) -> None:
        array = tensor.owner
        assert isinstance(array, np.ndarray | LazyArray)
        self.name, self.address = name, tensor.address
        self._item_bytes = self._row_bytes = array.dtype.itemsize
        axes = []  # stride in bytes, extent, stride in elements
        for axis in reversed(range(len(array.shape))):
            stride, extent = array.strides[axis], array.shape[axis]
            step = math.prod(array.shape[axis + 1 :])
            if stride == self._row_bytes == step * array.dtype.itemsize:
                self._row_bytes *= extent
            elif stride and extent > 1:
                axes.append((stride, extent, step))
        # As arrays, which NumPy is quicker with: each stride, last index, and gap in bytes.
        self._axes = [
            (
                np.array(stride, _UNSIGNED),
                np.array(extent - 1, _UNSIGNED),
                np.array(stride - step * self._item_bytes),
            )
            for stride, extent, step in sorted(axes, reverse=True)
        ]
        span = self._row_bytes + sum(stride * (extent - 1) for stride, extent, _ in axes)
        self.size_bytes, self.shadow = span, None
        self._lazy = array if isinstance(array, LazyArray) else None
        if isinstance(array, np.ndarray):
            memory = (ctypes.c_uint8 * span).from_address(array.ctypes.data)
            self.windows = Memory(np.frombuffer(memoryview(memory), np.uint8))
            if tensor.writable:
                self.shadow = TensorShadow(name, array, space.written(array), history)

    def overlaps(self, other: "_Region") -> bool:
        return -other.size_bytes < other.address - self.address < self.size_bytes

    def read(self, part: "_Part", width_bytes: int) -> Bytes:
        if self._lazy:
            return self._lazy.read(part.packed, width_bytes)
        return self.windows[width_bytes].read(part.offsets)

    def find(self, offsets: Integers, width_bytes: int) -> tuple[Flags, Integers]:
        """Which accesses lie wholly inside, and where each would start if there were no gaps."""
        packed, rest = offsets, offsets.view(_UNSIGNED)  # so a negative one is too large
        for stride, last, gap in self._axes:
            index = np.minimum(rest // stride, last)
            rest, packed = rest - index * stride, packed - index.view(_SIGNED) * gap
        return rest <= self._row_bytes - width_bytes, packed

    def touch(self, kind: Kind, packed: Integers, width_bytes: int, access: Access) -> None:
        if self.shadow:
            self.shadow.touch(kind, packed, width_bytes, access)


def _of_rows(access: Access, rows: Integers) -> Access:
    return access if isinstance(access.lanes, int) else access.by(access.lanes[rows])


class _Part(NamedTuple):
    """The rows of an access that lie in one tensor, and their offsets in it."""

    region: _Region
    rows: Integers | slice
    offsets: Integers
    packed: Integers
    """The offsets, were there no gaps."""


class GlobalMemory:
    """Accesses give one address for each active lane, and a row of bytes for each address."""

    def __init__(
        self, tensors: Mapping[str, Tensor], space: AddressSpace, history: History
    ) -> None:
        self._history = history
        # Where two arguments overlap, the writable one must see the accesses to both.
        ordered = sorted(tensors.items(), key=lambda item: not item[1].writable)
        self._regions = [_Region(*item, space, history) for item in ordered if all(item[1].shape)]
        outputs = [each for each in self._regions if each.shadow]
        self._constant = {it for it in self._regions if not any(map(it.overlaps, outputs))}
        self.has_aliases = any(a.overlaps(b) for a in outputs for b in self._regions if a is not b)
        self._loads: dict[tuple[bytes, int], Bytes] = {}
        """Small ones from tensors that cannot change. Many warps load the same offset or scale."""

    def load(self, addresses: Integers, width_bytes: int, access: Access) -> Bytes:
        """The result must not be changed."""
        if (kept := self._loads.get(key := (addresses.tobytes(), width_bytes))) is not None:
            return kept
        parts = self._resolve("read", addresses, width_bytes, access)
        if len(parts) == 1:
            data = parts[0].region.read(parts[0], width_bytes)
            if data.size <= _LARGEST_KEPT_LOAD_BYTES and parts[0].region in self._constant:
                if len(self._loads) == _MOST_KEPT_LOADS:
                    self._loads.clear()
                data.flags.writeable, self._loads[key] = False, data
            return data
        data = np.empty((addresses.size, width_bytes), np.uint8)
        for part in parts:
            data[part.rows] = part.region.read(part, width_bytes)
        return data

    def peek(self, addresses: Integers, width_bytes: int) -> bytes:
        """What a load that has been made would give now. It is no access."""
        if (kept := self._loads.get((addresses.tobytes(), width_bytes))) is not None:
            return kept.tobytes()
        data = np.zeros((addresses.size, width_bytes), np.uint8)
        for part in self._parts(self._regions, addresses, width_bytes):
            data[part.rows] = part.region.read(part, width_bytes)
        return data.tobytes()

    def holds_constant(self, addresses: Integers, data: Bytes) -> bool:
        """Whether these rows lie there, in tensors that cannot change. It is no access."""
        width_bytes, found = data.shape[1], np.zeros(addresses.size, np.bool_)
        for part in self._parts(self._constant, addresses, width_bytes):
            if part.region.read(part, width_bytes).tobytes() != data[part.rows].tobytes():
                return False
            found[part.rows] = True
        return all_set(found)

    def store(self, addresses: Integers, data: Bytes, access: Access) -> None:
        for region, chosen, offsets, _ in self._resolve("write", addresses, data.shape[1], access):
            windows, rows = region.windows[data.shape[1]], data[chosen]
            windows.write(offsets, rows)
            if any_set(lost := windows.read(offsets) != rows):
                where = f"byte {offsets[lost.any(axis=1)][0]} of {region.name}"
                problem = f"two lanes write different values: {where}"
                raise self._history.hazard(problem, access.stamp)

    def atomic(
        self,
        addresses: Integers,
        values: NDArray[Any],
        access: Access,
        expected: NDArray[Any] | None = None,
    ) -> NDArray[Any]:
        """Add a row of `values` at each address, in their dtype, and return what was there.

        With `expected`, swap them in instead, where that is what was there.
        """
        width_bytes, before = values.shape[1] * values.itemsize, np.empty_like(values)
        for region, chosen, offsets, _ in self._resolve("atomic", addresses, width_bytes, access):
            windows, chosen = region.windows[width_bytes], np.arange(addresses.size)[chosen]
            while chosen.size:  # lanes that share an address take turns
                _, turn = np.unique(offsets, return_index=True)
                lanes = chosen[turn]
                before[lanes] = old = windows.read(offsets[turn]).view(values.dtype)
                if expected is None:
                    new = old + values[lanes]
                else:
                    new = np.where(old == expected[lanes], values[lanes], old)
                windows.write(offsets[turn], new.view(np.uint8))
                chosen, offsets = np.delete(chosen, turn), np.delete(offsets, turn)
        return before

    @staticmethod
    def _parts(
        regions: Iterable[_Region], addresses: Integers, width_bytes: int
    ) -> Iterator[_Part]:
        least, greatest = int(addresses.min()), int(addresses.max())
        for region in regions:
            if least < region.address + region.size_bytes and greatest >= region.address:
                offsets = addresses - region.address
                inside, packed = region.find(offsets, width_bytes)
                if all_set(inside):
                    yield _Part(region, slice(None), offsets, packed)
                elif (rows := np.flatnonzero(inside)).size:
                    yield _Part(region, rows, offsets[rows], packed[rows])

    def _resolve(
        self, kind: Kind, addresses: Integers, width_bytes: int, access: Access
    ) -> list[_Part]:
        """Check and record an access."""
        if not addresses.size:
            return []
        first = addresses.item(0)
        for region in self._regions:
            if 0 <= first - region.address < region.size_bytes:
                offsets = addresses - region.address
                inside, packed = region.find(offsets, width_bytes)
                if inside[0]:
                    break
        else:
            where = self._describe(first, width_bytes)
            raise self._history.hazard(f"an access is out of bounds: {where}", access.stamp)
        if kind != "read" and region.shadow is None:
            where = self._describe(first, width_bytes)
            raise self._history.hazard(f"an input is written: {where}", access.stamp)
        if all_set(inside):
            region.touch(kind, packed, width_bytes, access)
            return [_Part(region, slice(None), offsets, packed)]
        here, rest = np.flatnonzero(inside), np.flatnonzero(~inside)
        region.touch(kind, packed[here], width_bytes, _of_rows(access, here))
        others = self._resolve(kind, addresses[rest], width_bytes, _of_rows(access, rest))
        return [
            _Part(region, here, offsets[here], packed[here]),
            *(part._replace(rows=rest[part.rows]) for part in others),
        ]

    def _describe(self, address: int, width_bytes: int) -> str:
        where = f"global bytes {address:#x}..{address + width_bytes - 1:#x}"
        if not self._regions:
            return where
        near = min(self._regions, key=lambda it: abs(address - it.address - it.size_bytes // 2))
        return f"{where}, at byte {address - near.address} of {near.name}"
