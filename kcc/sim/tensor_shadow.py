"""The race detector for one writable tensor, which does no more work than its accesses need.

Reads cannot race with each other, so the shadow hears of none until there is a write. And while
every access is of whole chunks, the elements of a chunk share a history, and so one cell.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kcc.sim.arrays import Flags, Integers, any_nonzero
from kcc.sim.footprint import CHUNK_BYTES
from kcc.sim.order import Access, History, timeline_of
from kcc.sim.shadow import Kind, Shadow

_MOST_FIRST_READS = 2**15
"""It bounds the memory that they take."""


class TensorShadow:
    """An access gives its offsets in bytes, as if the tensor had no gaps."""

    def __init__(self, name: str, array: NDArray[Any], written: Flags, history: History) -> None:
        self._describe = partial(_describe, name, array.shape)
        self._item_bytes = array.itemsize
        self._cell_bytes = self._item_bytes if array.nbytes % CHUNK_BYTES else CHUNK_BYTES
        elements = self._cell_bytes // self._item_bytes
        self._shadow = Shadow(array.size // elements, history, partial(self._describe, elements))
        self._written: Flags = written.reshape(-1, elements)
        self._first_reads: list[tuple[Integers, int, int, Integers | int, int]] | None = []

    def touch(self, kind: Kind, offsets: Integers, width_bytes: int, access: Access) -> None:
        if self._first_reads is not None:
            if kind == "read" and len(self._first_reads) < _MOST_FIRST_READS:
                known = access.clock.latest(timeline_of(access.stamp))
                self._first_reads.append((offsets, width_bytes, access.stamp, access.lanes, known))
                return
            reads, self._first_reads = self._first_reads, None
            for places, size_bytes, stamp, lanes, known in reads:
                self._shadow.record_read(self._cells(places, size_bytes), stamp, lanes, known)
        cells = self._cells(offsets, width_bytes)
        self._shadow.touch(kind, cells, access)
        if kind != "read":
            self._written[cells] = True

    def _cells(self, offsets: Integers, width_bytes: int) -> Integers:
        if self._cell_bytes > self._item_bytes and (
            width_bytes % CHUNK_BYTES or any_nonzero(offsets & CHUNK_BYTES - 1)
        ):
            self._shadow.split(self._cell_bytes // self._item_bytes, partial(self._describe, 1))
            self._cell_bytes, self._written = self._item_bytes, self._written.reshape(-1)
        firsts = (offsets // self._cell_bytes)[:, None]
        if width_bytes <= self._cell_bytes:
            return firsts
        return firsts + np.arange(-(-width_bytes // self._cell_bytes))


def _describe(name: str, shape: tuple[int, ...], elements: int, cells: Integers) -> str:
    """Each cell has so many elements."""
    places = cells.min() * elements, (cells.max() + 1) * elements - 1
    ends = (np.unravel_index(place, shape) for place in places)
    return " to ".join(f"{name}{[int(index) for index in end]}" for end in ends)
