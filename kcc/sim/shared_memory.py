"""One workgroup's shared memory (LDS): its bytes, who touched them, and which are undefined.

Most traffic moves aligned 16-byte chunks, so a chunk is one cell of the shadow until a narrower
access splits it into a cell for each byte.

Undefined data may be moved. Its *origin* travels with it: the line that first read it, or 0 for
data that is defined.

The shadow of a range that a copy engine wrote may lag behind; `copies.py` says how. So may that of
bytes that lanes wrote, as `sectors.py` says.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from kcc.sim.arrays import Bytes, Flags, Integers, Memory, all_set, any_set
from kcc.sim.copies import Copies, Reads
from kcc.sim.footprint import CHUNK_BYTES, FIRST_BYTE_CELL, Footprint
from kcc.sim.order import Access, Clock, History
from kcc.sim.sectors import Sectors
from kcc.sim.shadow import Shadow

Origins = NDArray[np.int32]

_NEVER_WRITTEN = -1
_GAP_ALIGNMENT_BYTES = 128
"""That of a box. A matrix instruction reads a part of each row, and the next one another part."""


class SharedMemory:
    """Accesses give one address for each active lane, and a row of bytes for each address.

    `load` and `store` take the addresses, and `read` and `write` a footprint that is made of them.
    """

    def __init__(
        self, size_bytes: int, history: History, owner: str, fences_reads: bool = False
    ) -> None:
        self.size_bytes = size_bytes
        self._history = history
        self._owner = owner
        chunks = -(-size_bytes // CHUNK_BYTES)
        cells = FIRST_BYTE_CELL + chunks * CHUNK_BYTES
        self._chunks = np.full((chunks, CHUNK_BYTES), 0xFF, np.uint8)
        self._bytes = self._chunks.reshape(-1)
        self._windows = Memory(self._bytes)
        self._is_split = np.zeros(chunks, np.bool_)
        # A byte's cell means nothing until its chunk is split, nor an origin unless it is doubtful.
        self._is_doubtful, self._origins = np.empty(cells, np.bool_), np.empty(cells, np.int32)
        self._is_doubtful[:chunks], self._origins[:chunks] = True, _NEVER_WRITTEN
        self._describe = partial(_describe, owner)
        self._shadow = Shadow(cells, history, self._describe, fences_reads)
        self._copies, self._sectors = Copies(), Sectors()

    def load(
        self, addresses: Integers, width_bytes: int, access: Access
    ) -> tuple[Bytes, Origins | None]:
        return self.read(Footprint(addresses, width_bytes), access)

    def store(
        self, addresses: Integers, data: Bytes, access: Access, origins: Origins | None = None
    ) -> None:
        self.write(Footprint(addresses, data.shape[1]), data, access, origins)

    def read(self, footprint: Footprint, access: Access) -> tuple[Bytes, Origins | None]:
        """Return the bytes, and the origin of each if any is undefined."""
        if access.async_proxy:
            reads = Reads(footprint.start, footprint.stop, ((footprint, 0),))
            if footprint.is_whole_chunks and _is_engine(access) and self.read_copied(reads, access):
                data, blanks = self.peek(footprint), self.blanks(footprint)
                if blanks is None:
                    return data, None
                line = np.int32(self._history.site(access.stamp)[0])
                return data, (blanks * line).repeat(CHUNK_BYTES).reshape(data.shape)
        elif self._shadow.has_one_writer_for_each_cell and self._sectors.load(footprint, access):
            self._shadow.defer_read(footprint.byte_cells, access)
            return self._bytes.take(footprint.byte_offsets), None
        cells = self._cells(footprint, access)
        self._shadow.touch("read", cells, access)
        if cells is footprint.chunks:
            data = self.peek(footprint)
        else:
            data = self._bytes.take(footprint.byte_offsets)
        if not any_set(is_doubtful := self._is_doubtful[cells]):
            return data, None
        origins = self._origins[cells] * is_doubtful
        origins[origins == _NEVER_WRITTEN] = self._history.site(access.stamp)[0]
        return data, np.broadcast_to(origins, data.shape)

    def read_copied(self, reads: Reads, access: Access) -> int:
        """Record an engine's reads of copies that it may see, and return the last one's stamp.

        They may take in gaps, some of which may be `blanks`. For any other reads, return 0.
        """
        if stamp := self._copies.read(reads, access):
            return stamp
        return self._copies.read(reads, access) if self._add_gaps(reads.start, reads.stop) else 0

    def blanks(self, footprint: Footprint) -> Flags | None:
        """Which chunks were never written, if any, of those that `read_copied` has vouched for."""
        blanks = self._is_doubtful.take(footprint.chunk_list, mode="clip")
        return blanks if any_set(blanks) else None

    def peek(self, footprint: Footprint) -> Bytes:
        """Whole chunks, with no check and no record. Those out of bounds are arbitrary."""
        return self._chunks.take(footprint.chunk_list, axis=0, mode="clip")

    def write(
        self, footprint: Footprint, data: Bytes, access: Access, origins: Origins | None = None
    ) -> None:
        windows, addresses = self._windows[footprint.width_bytes], footprint.addresses
        is_copy = _is_engine(access) and origins is None and footprint.fills_range
        if is_copy and self._copies.rewrite(footprint, access):
            self._fill(footprint, data)
            return
        split = origins is not None and not all_set(origins == origins[:, :1])
        cells = self._cells(footprint, access, split)

        def find_repeats() -> Flags:
            unchanged = (windows.read(addresses) == data).reshape(*cells.shape, -1).all(axis=2)
            repeats: Flags = unchanged & ~self._is_doubtful[cells]
            return repeats

        may_repeat = origins is None and not isinstance(access.lanes, int)
        self._shadow.touch("write", cells, access, find_repeats if may_repeat else None)
        if origins is None:
            self._is_doubtful[cells] = False
        else:
            origins = origins[:, : cells.shape[1]]  # A whole chunk has only one.
            self._is_doubtful[cells], self._origins[cells] = origins != 0, origins
        if cells is not footprint.chunks:
            if may_repeat:
                self._sectors.store(footprint, access.stamp)
            else:
                self._sectors.overwrite(footprint)
        if is_copy:
            self._fill(footprint, data)
        else:
            windows.write(addresses, data)
        if is_copy and cells is footprint.chunks:
            self._copies.add(footprint, int(access.marks()))
        if footprint.overlaps and any_set(lost := windows.read(addresses) != data):
            where = self._describe(cells[lost.any(axis=1)])
            raise self._history.hazard(f"two lanes write different values: {where}", access.stamp)

    def last_write(self, address: int, width_bytes: int) -> int:
        """The stamp of the latest write to any of these bytes, which an earlier store has split."""
        return self._shadow.last_write(FIRST_BYTE_CELL + address + np.arange(width_bytes))

    def release(self, clock: Clock) -> None:
        """Give the memory up. `clock` joins what all the workgroup's warps knew as they ended."""
        self._copies.drop_finished(Access(0, clock))
        self._settle(0, self.size_bytes)
        if found := self._shadow.outstanding(clock):
            stamp, where = found
            problem = f"a workgroup may exit while its shared memory is still in use: {where}"
            raise self._history.hazard(problem, stamp)

    def _add_gaps(self, start: int, stop: int) -> bool:
        """Have `_copies` keep what it lacks of a read, and say whether it now has all of it."""
        start, stop = start - start % _GAP_ALIGNMENT_BYTES, stop + -stop % _GAP_ALIGNMENT_BYTES
        if start < 0 or stop > self.size_bytes:
            return False
        for gap in self._copies.gaps(start, stop):
            chunks = slice(gap.start // CHUNK_BYTES, gap.stop // CHUNK_BYTES)
            if (
                any_set(self._is_split[chunks])
                or (stamp := self._shadow.only_write(chunks)) is None
            ):
                return False
            if stamp and any_set(self._is_doubtful[chunks]):
                return False
            self._copies.add(
                Footprint(np.arange(gap.start, gap.stop, CHUNK_BYTES), CHUNK_BYTES), stamp
            )
        return True

    def _fill(self, footprint: Footprint, data: Bytes) -> None:
        """Write a range of whole chunks. NumPy gathers rows far quicker than it scatters them."""
        chunks = slice(footprint.start // CHUNK_BYTES, footprint.stop // CHUNK_BYTES)
        data.take(footprint.order, axis=0, out=self._chunks[chunks], mode="clip")

    def _cells(self, footprint: Footprint, access: Access, split: bool = False) -> Integers:
        if footprint.start < 0 or footprint.stop > self.size_bytes:
            addresses, width_bytes = footprint.addresses, footprint.width_bytes
            first = int(addresses[(addresses < 0) | (addresses > self.size_bytes - width_bytes)][0])
            raise self._history.hazard(
                f"an access is out of bounds: shared bytes {first:#x}..{first + width_bytes - 1:#x}"
                f" of {self._owner}, which has {self.size_bytes:#x}",
                access.stamp,
            )
        if self._copies.overlap(footprint.start, footprint.stop):
            self._settle(footprint.start, footprint.stop)
        is_split = self._is_split[footprint.chunks]
        if footprint.is_whole_chunks and not split and not any_set(is_split):
            return footprint.chunks
        if not all_set(is_split):
            self._split(footprint.chunks[~is_split][:, None])
        needs_fence = access.async_proxy and self._shadow.fences_reads
        if needs_fence or not self._sectors.loads_precede(footprint, access):
            self._shadow.catch_up()
        return footprint.byte_cells

    def _settle(self, start: int, stop: int) -> None:
        """Bring the shadow of these bytes up to date."""
        for copy in self._copies.remove(start, stop):
            self._shadow.record("write", copy.footprint.chunks, copy.stamp)
            for reads, access in copy.reads:
                for footprint, earlier in reads.parts:
                    self._shadow.record("read", footprint.chunks, int(access.marks()) - earlier)

    def _split(self, chunks: Integers) -> None:
        cells = chunks * CHUNK_BYTES + np.arange(FIRST_BYTE_CELL, FIRST_BYTE_CELL + CHUNK_BYTES)
        self._shadow.copy(chunks, cells)
        self._is_doubtful[cells] = self._is_doubtful[chunks]
        self._origins[cells] = self._origins[chunks]
        self._is_split[chunks] = True


def _is_engine(access: Access) -> bool:
    """Whether TMA or a tensor core makes it."""
    return access.async_proxy and isinstance(access.lanes, int)


def _describe(owner: str, cells: Integers) -> str:
    is_chunk = cells < FIRST_BYTE_CELL
    first = np.where(is_chunk, cells * CHUNK_BYTES, cells - FIRST_BYTE_CELL)
    last = first + is_chunk * (CHUNK_BYTES - 1)
    return f"shared bytes {first.min():#x}..{last.max():#x} of {owner}"
