"""A short cut through the race detector, for the small values that lanes pass to each other.

One warp stores scales, or stages a tile, and others load them a word at a time. The shadow has a
cell for each such byte, so a load would cost it several NumPy calls. Here, each *sector* of a few
bytes keeps just the latest store and load of each timeline. A load that follows all the stores to
its sectors cannot race, and the shadow need hear of it only if a later access may not follow it.

As in `copies.py`, whatever this cannot prove is never an error here, but goes to the shadow.
"""

from dataclasses import dataclass, field

from kcc.sim.footprint import Footprint
from kcc.sim.order import Access, timeline_of


@dataclass(slots=True)
class _Sector:
    stored: int = 0
    """A bit for each byte whose last write is among `stores`, and left it defined."""
    stores: dict[int, int] = field(default_factory=dict)
    """The latest on each timeline."""
    loads: dict[int, int] = field(default_factory=dict)
    """The same, of those that took the short cut."""


class Sectors:
    """It must be told of every write to chunks that are split into bytes."""

    def __init__(self) -> None:
        self._sectors: dict[int, _Sector] = {}
        self._all = _Sector()
        """The latest accesses to any. Just after a barrier, a warp follows them all."""

    def load(self, footprint: Footprint, access: Access) -> bool:
        """Note a load, if lanes stored all its bytes and it follows those stores."""
        sectors, covers = self._sectors, access.clock.covers
        if not sectors:
            return False
        found = []
        for number, mask in footprint.sectors:
            if (sector := sectors.get(number)) is None or mask & ~sector.stored:
                return False
            found.append(sector)
        if len(found) == 1 or not all(map(covers, self._all.stores.values())):
            stamps = {stamp for sector in found for stamp in sector.stores.values()}
            if not all(map(covers, stamps)):
                return False
        stamp, timeline = access.stamp, timeline_of(access.stamp)
        for sector in self._all, *found:
            if sector.loads.get(timeline, 0) < stamp:
                sector.loads[timeline] = stamp
        return True

    def store(self, footprint: Footprint, stamp: int) -> None:
        """Note a store of defined values that the shadow has checked and recorded."""
        timeline = timeline_of(stamp)
        self._all.stores[timeline] = max(stamp, self._all.stores.get(timeline, 0))
        for number, mask in footprint.sectors:
            sector = self._sectors.get(number) or self._sectors.setdefault(number, _Sector())
            sector.stored |= mask
            sector.stores[timeline] = max(stamp, sector.stores.get(timeline, 0))

    def overwrite(self, footprint: Footprint) -> None:
        """Note any other write."""
        for sector, mask in self._under(footprint):
            sector.stored &= ~mask

    def loads_precede(self, footprint: Footprint, access: Access) -> bool:
        """Whether an access follows all the loads of these bytes that took the short cut."""
        covers = access.clock.covers
        if all(map(covers, self._all.loads.values())):
            return True
        return all(all(map(covers, it.loads.values())) for it, _ in self._under(footprint))

    def _under(self, footprint: Footprint) -> list[tuple[_Sector, int]]:
        sectors = self._sectors
        if not sectors:
            return []
        return [(sectors[number], mask) for number, mask in footprint.sectors if number in sectors]
