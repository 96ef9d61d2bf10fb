"""A short cut through the race detector, for the way that a pipeline uses shared memory.

A copy engine fills a range, matrix instructions read parts of it, and a later copy fills it again.
While nothing else happens to the range, it needs no stamp for each cell: one for the copy, and one
for each timeline that has read any of it, prove that there is no race. Whatever they cannot prove
is never an error here. The range's accesses go to the shadow, which has the last word.

A copy may fill only the first rows of what is read. The rest is a *gap*, which is kept here too
while it holds what one earlier write left, or has never been written.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kcc.sim.footprint import Footprint
from kcc.sim.order import Access, timeline_of


class Reads(NamedTuple):
    """Those of one range by some instructions, which count as the last of them until one races."""

    start: int
    stop: int
    parts: tuple[tuple[Footprint, int], ...]
    """What each reads, in whole chunks, and by how much its stamp is less than the last."""


@dataclass(slots=True)
class Copy:
    """The last write to a range of whole chunks, which left them all defined."""

    footprint: Footprint
    stamp: int
    """With its lane, as the shadow would hold it. It is 0 for a gap that was never written."""
    reads: list[tuple[Reads, Access]] = field(default_factory=list)
    """Those since."""
    last_reads: dict[int, int] = field(default_factory=dict)
    """On each timeline."""

    def precedes(self, access: Access) -> bool:
        """Whether the copy and all its reads do."""
        covers = access.clock.covers
        return covers(self.stamp, access.async_proxy) and all(map(covers, self.last_reads.values()))


class Copies:
    """Ranges that do not overlap, in order."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self._copies: list[Copy] = []

    def add(self, footprint: Footprint, stamp: int) -> None:
        """Note a write that the shadow has checked and recorded."""
        place = bisect_right(self.starts, footprint.start)
        self.starts.insert(place, footprint.start)
        self._copies.insert(place, Copy(footprint, stamp))

    def rewrite(self, footprint: Footprint, access: Access) -> bool:
        """Note a write, if it fills just one range and follows all that happened there."""
        place = bisect_right(self.starts, footprint.start) - 1
        if place < 0 or (old := self._copies[place]).footprint is not footprint:
            return False
        if not old.precedes(access):
            return False
        self._copies[place] = Copy(footprint, int(access.marks()))
        return True

    def read(self, reads: Reads, access: Access) -> int:
        """Note a read, if it lies within ranges whose copies it follows.

        Return the stamp of the latest of those copies, which is at least 1, or else 0.
        """
        place = bisect_right(self.starts, reads.start) - 1
        if place < 0:
            return 0
        copy, stamp = self._copies[place], access.stamp
        if copy.footprint.stop >= reads.stop:  # Nearly always, one range holds it all.
            if not access.clock.covers(copy.stamp, access.async_proxy):
                return 0
            copy.reads.append((reads, access))
            copy.last_reads[timeline_of(stamp)] = stamp
            return copy.stamp or 1
        first, latest = place, 1
        while True:
            copy = self._copies[place]
            if not access.clock.covers(copy.stamp, access.async_proxy):
                return 0
            latest, place = max(latest, copy.stamp), place + 1
            if copy.footprint.stop >= reads.stop:
                break
            if self.starts[place : place + 1] != [copy.footprint.stop]:
                return 0
        timeline = timeline_of(access.stamp)
        for copy in self._copies[first:place]:
            copy.reads.append((reads, access))
            copy.last_reads[timeline] = access.stamp
        return latest

    def gaps(self, start: int, stop: int) -> list[range]:
        """The parts of these bytes that lie in no range."""
        gaps, first = [], max(bisect_right(self.starts, start) - 1, 0)
        for copy in self._copies[first : bisect_right(self.starts, stop - 1)]:
            gaps.append(range(start, copy.footprint.start))
            start = max(start, copy.footprint.stop)
        return list(filter(None, [*gaps, range(start, stop)]))

    def overlap(self, start: int, stop: int) -> bool:
        place = bisect_right(self.starts, stop - 1) - 1
        return place >= 0 and self._copies[place].footprint.stop > start

    def remove(self, start: int, stop: int) -> Iterator[Copy]:
        """Give up those that overlap these bytes."""
        place = bisect_right(self.starts, stop - 1) - 1
        while place >= 0 and self._copies[place].footprint.stop > start:
            del self.starts[place]
            yield self._copies.pop(place)
            place -= 1

    def drop_finished(self, access: Access) -> None:
        """Forget those that are wholly over, at a workgroup's end."""
        self._copies = [copy for copy in self._copies if not copy.precedes(access)]
        self.starts = [copy.footprint.start for copy in self._copies]
