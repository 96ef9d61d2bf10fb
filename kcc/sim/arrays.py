"""Quick ways with small arrays.

A warp has only 32 or 64 lanes, so the simulator's time goes on the number of NumPy calls that it
makes, and hardly on their sizes. These take the fewest and cheapest calls.
"""

import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]

_BYTE = np.dtype(np.uint8)
_LEAST_MAPPED_BYTES = 2**20


def any_set(flags: Flags) -> bool:
    """`flags.any()`, in a tenth of the time."""
    return 1 in flags.tobytes()


def all_set(flags: Flags) -> bool:
    return 0 not in flags.tobytes()


def any_nonzero(values: NDArray[np.integer]) -> bool:
    raw = values.tobytes()
    return raw != bytes(len(raw))


def sparse_zeros(shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """Zeros that take memory only where they are written, a small page at a time.

    NumPy asks for huge pages, so one tile of a wide matrix would take 2 MiB for each of its rows.
    """
    size_bytes = prod(shape) * np.dtype(dtype).itemsize
    if size_bytes < _LEAST_MAPPED_BYTES:
        return np.zeros(shape, dtype)
    try:
        pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # The system has no huge pages.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


class Windows:
    """Every run of `width_bytes` in a memory, so that one index moves a whole access."""

    def __init__(self, memory: Bytes, width_bytes: int) -> None:
        count, self._item = max(0, memory.size - width_bytes + 1), np.dtype((np.void, width_bytes))
        self._items: NDArray[Any] = np.ndarray((count,), self._item, memory, 0, (1,))

    def read(self, offsets: Integers) -> Bytes:
        """A row of bytes for each offset."""
        return self._items[offsets][:, None].view(_BYTE)

    def write(self, offsets: Integers, rows: Bytes) -> None:
        self._items[offsets] = np.ascontiguousarray(rows).view(self._item)[:, 0]


class Memory(dict[int, Windows]):
    """Some bytes, as their windows of each width."""

    def __init__(self, contents: Bytes) -> None:
        self._contents = contents

    def __missing__(self, width_bytes: int) -> Windows:
        return self.setdefault(width_bytes, Windows(self._contents, width_bytes))
