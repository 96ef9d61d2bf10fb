"""Happens-before: what a warp is entitled to believe has finished.

Every access takes effect as soon as it is issued, so values never show a race. Instead, each access
is *stamped* on a *timeline*: anything whose events complete in order, such as a warp's own accesses
or one of its asynchronous queues. A *clock* holds the latest stamp of each timeline that its owner
knows to be complete. Waits advance clocks and barriers join them. Two accesses to one byte race
unless the clock of the second covers the stamp of the first, whichever of them ran first.

    stamp = history.stamp(loads, line, "wave 0")    # issue a copy
    clock.covers(stamp)                             # False: reading its bytes is a hazard
    clock.learn(stamp)                              # wait for it

A stamp is one integer, so that NumPy can check many at once. From its high bits to its low:

    cluster   counts *down*, so that no clock covers the stamp of an earlier cluster
    event     counts up within a cluster
    timeline
    lane      accesses with the same timeline and lane follow each other without any wait
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kcc.errors import HazardError
from kcc.sim.arrays import Flags, Integers, any_set
from kcc.sim.listing import Listing

__all__ = [
    "ANY_LANE",
    "MAX_CLUSTERS",
    "STAMP_STEP",
    "Access",
    "Clock",
    "History",
    "Integers",
    "timeline_of",
]

_TIMELINE_SHIFT, _EVENT_SHIFT, _CLUSTER_SHIFT = 7, 20, 46
_TIMELINES = 1 << _EVENT_SHIFT - _TIMELINE_SHIFT
_TIMELINE_MASK = _TIMELINES - 1
_EVENTS = 1 << _CLUSTER_SHIFT - _EVENT_SHIFT
_EVENT_BITS = _EVENTS - 1 << _EVENT_SHIFT

MAX_CLUSTERS = (1 << 63 - _CLUSTER_SHIFT) - 1

STAMP_STEP = 1 << _EVENT_SHIFT
"""From a stamp to the next that is issued, if that is on the same timeline."""

ANY_LANE = (1 << _TIMELINE_SHIFT) - 1
"""The lane of an access that follows nothing by itself: a copy engine's, or several lanes'."""

# NumPy takes twice as long over an operand that is a Python integer.
_SHIFT_ARRAY, _MASK_ARRAY = np.array(_TIMELINE_SHIFT), np.array(_TIMELINE_MASK)


def timeline_of(stamp: int) -> int:
    return stamp >> _TIMELINE_SHIFT & _TIMELINE_MASK


class Clock:
    """For each timeline, the latest stamp known to be complete."""

    __slots__ = ("_items", "_rows")

    def __init__(self, rows: Integers) -> None:
        self._rows, self._items = rows, rows.data  # A memoryview is far quicker with one item.

    @property
    def complete(self) -> Integers:
        row: Integers = self._rows[0]
        return row

    @property
    def fenced(self) -> Integers:
        """What is also visible to NVIDIA's async proxy, through which TMA and wgmma work."""
        row: Integers = self._rows[1]
        return row

    def latest(self, timeline: int) -> int:
        return self._items[0, timeline]

    def covers(self, stamp: int, fenced: bool = False) -> bool:
        return self._items[fenced, stamp >> _TIMELINE_SHIFT & _TIMELINE_MASK] >= stamp

    def learn(self, stamp: int, *, fenced: bool = True) -> None:
        """Know that `stamp` is complete, and so all before it on its timeline. 0 is no stamp."""
        rows, timeline = self._items, stamp >> _TIMELINE_SHIFT & _TIMELINE_MASK
        if rows[0, timeline] < stamp:
            rows[0, timeline] = stamp
        if fenced and rows[1, timeline] < stamp:
            rows[1, timeline] = stamp

    def join(self, other: "Clock") -> None:
        np.maximum(self._rows, other._rows, out=self._rows)

    def copy(self) -> "Clock":
        return Clock(self._rows.copy())


@dataclass(slots=True)
class Access:
    """Who touches memory, and what they know as they do."""

    stamp: int
    clock: Clock
    lanes: Integers | int = 0
    """The lane of each address. With one number for all, the timeline's accesses are in order."""
    async_proxy: bool = False

    def by(self, lanes: Integers | int) -> "Access":
        return Access(self.stamp, self.clock, lanes, self.async_proxy)

    def knowing(self, clock: Clock) -> "Access":
        return Access(self.stamp, clock, self.lanes, self.async_proxy)

    def in_async_proxy(self) -> "Access":
        return Access(self.stamp, self.clock, self.lanes, True)

    def marks(self) -> Integers | int:
        """The stamp of each address, as a column."""
        lanes = self.lanes if isinstance(self.lanes, int) else self.lanes[:, None]
        return lanes + (self.stamp - ANY_LANE)

    def misses(self, stamps: Integers, known: Integers) -> Flags | None:
        """Which `stamps`, a row for each address, may not precede this access; None if all do."""
        raw = stamps.tobytes()
        if raw and raw == raw[: stamps.itemsize] * stamps.size:  # often one copy wrote them all
            stamp = stamps.item(0)
            if stamp <= known.item(timeline_of(stamp)):
                return None
        late: Flags = stamps > known[stamps >> _SHIFT_ARRAY & _MASK_ARRAY]
        if not any_set(late):
            return None
        late &= ((stamps ^ self.marks()) & ~_EVENT_BITS != 0) | (stamps & ANY_LANE == ANY_LANE)
        return late if any_set(late) else None


class History:
    """Issues the stamps of one launch, a cluster at a time, and remembers whose they were."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._events: list[tuple[list[int], list[str]]] = []
        self._timelines = self._capacity = self._cluster_bits = 0

    def begin_cluster(self, timelines: int) -> None:
        """Forget all timelines, and make room in each clock for this many new ones."""
        self._cluster_bits = MAX_CLUSTERS - len(self._events) << _CLUSTER_SHIFT
        self._events.append(([], []))
        self._timelines, self._capacity = 0, min(timelines, _TIMELINES)

    def timeline(self) -> int:
        if self._timelines == self._capacity:
            raise HazardError(f"cannot follow over {self._capacity} queues and barriers at once")
        self._timelines += 1
        return self._timelines - 1

    def clock(self) -> Clock:
        return Clock(np.zeros((2, self._capacity), np.int64))

    def stamp(self, timeline: int, line: int, warp: str) -> int:
        lines, warps = self._events[-1]
        if (event := len(lines)) >= _EVENTS:
            raise self.hazard(f"the kernel does not end after {event} accesses", (line, warp))
        lines.append(line)
        warps.append(warp)
        return self._cluster_bits | (event << _EVENT_SHIFT | timeline << _TIMELINE_SHIFT | ANY_LANE)

    def stamps(self, timeline: int, lines: Sequence[int], warp: str) -> range:
        """One for each line, in order."""
        all_lines, warps = self._events[-1]
        all_lines += lines[:-1]
        warps += [warp] * (len(lines) - 1)
        last = self.stamp(timeline, lines[-1], warp)
        return range(last - (len(lines) - 1) * STAMP_STEP, last + 1, STAMP_STEP)

    def site(self, stamp: int) -> tuple[int, str]:
        """The line and the warp that a stamp was issued to."""
        lines, warps = self._events[MAX_CLUSTERS - (stamp >> _CLUSTER_SHIFT)]
        event = (stamp & _EVENT_BITS) >> _EVENT_SHIFT
        return lines[event], warps[event]

    def hazard(self, problem: str, *culprits: int | tuple[int, str]) -> HazardError:
        """Describe a problem, quoting each culprit: a stamp, or a line and a warp."""
        sites = (each if isinstance(each, tuple) else self.site(int(each)) for each in culprits)
        quotes = (f"  {warp}, {self._listing.quote(line)}" for line, warp in sites)
        return HazardError("\n".join((problem, *quotes)))
