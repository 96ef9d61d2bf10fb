"""The race detector: for each cell of a memory, its last write and each timeline's last read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from kcc.errors import HazardError
from kcc.sim.arrays import Flags, Integers, all_set, any_set, sparse_zeros
from kcc.sim.order import ANY_LANE, Access, Clock, History, timeline_of

Kind = Literal["read", "write", "atomic"]

_RACES: dict[tuple[Kind, Kind], str] = {
    ("write", "read"): "a read may come before a write has landed",
    ("write", "write"): "two writes may land in either order",
    ("write", "atomic"): "an atomic may come before a write has landed",
    ("read", "write"): "a write may come before a read has finished",
    ("read", "atomic"): "an atomic may come before a read has finished",
    ("atomic", "read"): "a read may come before an atomic has landed",
    ("atomic", "write"): "a write may come before an atomic has landed",
}
_MOST_DEFERRED_READS = 2**14
"""On one timeline. It bounds the memory that they take."""


def _lane_of_each_cell(cells: Integers, lanes: Integers) -> Integers:
    """`ANY_LANE` for a cell that several lanes name. Accesses of one pattern share the answer."""
    return _lanes_in_pattern((cells - cells.item(0)).tobytes(), lanes.tobytes())


@lru_cache(maxsize=1024)
def _lanes_in_pattern(cells: bytes, lanes: bytes) -> Integers:
    column = np.frombuffer(lanes, np.int64)[:, None]
    _, places, counts = np.unique(
        np.frombuffer(cells, np.int64), return_inverse=True, return_counts=True
    )
    return np.where(counts[places].reshape(len(column), -1) > 1, ANY_LANE, column)


@dataclass
class _Visits:
    """For each cell, the last access of one kind on one timeline."""

    kind: Kind
    timeline: int
    size: int
    latest: int = 0
    """No stamp is greater, so whoever knows this one need not look at the others."""
    deferred: list[tuple[Integers, int, Integers | int, int]] = field(default_factory=list)
    """The arguments of each `add` that is still to be done."""

    @cached_property
    def stamps(self) -> Integers:
        """Made late, since a timeline whose reads are all deferred never needs them."""
        return sparse_zeros((self.size,), np.int64)

    def add(self, cells: Integers, stamp: int, lanes: Integers | int, known: int) -> None:
        """`known` is the latest stamp of this timeline that the access follows."""
        stamps, latest = self.stamps, self.latest
        self.latest = max(latest, stamp)
        if isinstance(lanes, int):
            mark = stamp - ANY_LANE + lanes
            stamps[cells] = mark if mark >= latest else np.maximum(stamps[cells], mark)
            return
        # A cell keeps one stamp for a timeline, so it must say when several lanes have been there.
        marks = _lane_of_each_cell(cells, lanes) + (stamp - ANY_LANE)
        if latest > known:
            before = stamps[cells]
            if any_set(recent := before > known):
                shared = recent & ((before ^ marks) & ANY_LANE != 0)
                marks = np.maximum(before, marks | shared * ANY_LANE)
        stamps[cells] = marks

    def catch_up(self) -> None:
        for arguments in self.deferred:
            self.add(*arguments)
        self.deferred.clear()


class Shadow:
    """`cells` always has a row for each address of an access. `describe` puts some into words."""

    def __init__(
        self,
        size: int,
        history: History,
        describe: Callable[[Integers], str],
        fences_reads: bool = False,
    ) -> None:
        """With `fences_reads`, a write by the async proxy needs a fence after a read too."""
        self._history, self.fences_reads = history, fences_reads
        self._describe = describe
        self._writes: Integers = sparse_zeros((size,), np.int64)
        self._latest_writes: dict[int, int] = {}
        """On each timeline."""
        self._visits: dict[tuple[Kind, int], _Visits] = {}
        self._rivals: dict[Kind, list[_Visits]] = {"read": [], "write": [], "atomic": []}
        """For each kind of access, the visits that it may race with."""

    def touch(
        self,
        kind: Kind,
        cells: Integers,
        access: Access,
        find_repeats: Callable[[], Flags] | None = None,
    ) -> None:
        """Record an access, or raise if it races with an earlier one.

        `find_repeats` marks the cells that a lane's store leaves as they were. Lanes that store the
        same value need no order among themselves, but every other access must then follow them all.
        """
        complete = access.clock.complete
        visible = access.clock.fenced if access.async_proxy else complete
        writes = self._writes[cells]
        if (unordered := access.misses(writes, visible)) is not None:
            late = unordered
            if find_repeats:
                late = late & ~(find_repeats() & (writes & ANY_LANE != ANY_LANE))
            if any_set(late):
                raise self._race("write", kind, writes, late, cells, access)
        for visits in self._rivals[kind]:
            known = visible if visits.kind == "write" or self.fences_reads else complete
            if visits.latest <= (limit := known.item(visits.timeline)):
                continue
            stamps = visits.stamps[cells]
            if any_set(stamps > limit) and (missed := access.misses(stamps, known)) is not None:
                if visits.kind == "write" and find_repeats:
                    missed &= ~find_repeats()
                if any_set(missed):
                    raise self._race(visits.kind, kind, stamps, missed, cells, access)
        if kind == "write" or unordered is not None:
            marks, timeline = access.marks(), timeline_of(access.stamp)
            self._writes[cells] = marks if unordered is None else np.where(unordered, writes, marks)
            self._latest_writes[timeline] = max(access.stamp, self._latest_writes.get(timeline, 0))
        if kind != "write" or unordered is not None:
            self._visit(kind, cells, access)

    def record(self, kind: Kind, cells: Integers, stamp: int) -> None:
        """Record an access that is known not to race. Later ones may have been recorded."""
        timeline = timeline_of(stamp)
        if kind == "write":
            self._writes[cells] = stamp
            self._latest_writes[timeline] = max(stamp, self._latest_writes.get(timeline, 0))
        else:
            visits = self._visits.get((kind, timeline)) or self._add_visits(kind, timeline)
            visits.stamps[cells] = np.maximum(visits.stamps[cells], stamp)
            visits.latest = max(visits.latest, stamp | ANY_LANE)

    def record_read(self, cells: Integers, stamp: int, lanes: Integers | int, known: int) -> None:
        """One that cannot race. `known` is the latest stamp of its timeline that it followed."""
        timeline = timeline_of(stamp)
        visits = self._visits.get(("read", timeline)) or self._add_visits("read", timeline)
        visits.add(cells, stamp, lanes, known)

    @property
    def has_one_writer_for_each_cell(self) -> bool:
        """Whether a read that follows a cell's last write has nothing else to race with."""
        return not self._rivals["read"]

    def defer_read(self, cells: Integers, access: Access) -> None:
        """As `touch`, for a read that is known not to race, but left for `catch_up` to record.

        That must come before any access to these cells that may not follow the read.
        """
        timeline = timeline_of(access.stamp)
        visits = self._visits.get(("read", timeline)) or self._add_visits("read", timeline)
        visits.deferred.append((cells, access.stamp, access.lanes, access.clock.latest(timeline)))
        if len(visits.deferred) == _MOST_DEFERRED_READS:
            visits.catch_up()

    def catch_up(self) -> None:
        for visits in self._visits.values():
            visits.catch_up()

    def only_write(self, cells: slice) -> int | None:
        """The stamp of these cells' last write, if they share one. 0 if there was none."""
        writes = self._writes[cells]
        is_shared = self.has_one_writer_for_each_cell and all_set(writes == writes[0])
        return writes.item(0) if is_shared else None

    def last_write(self, cells: Integers) -> int:
        return int(self._writes[cells].max()) | ANY_LANE

    def copy(self, source: Integers, destination: Integers) -> None:
        """Onto cells that have not been used."""
        for stamps in self._writes, *(it.stamps for it in self._visits.values() if it.latest):
            if np.count_nonzero(held := stamps[source]):  # Writing zeros would cost a page.
                stamps[destination] = held

    def split(self, parts: int, describe: Callable[[Integers], str]) -> None:
        """Make each cell into so many, which share its history. No read may be deferred."""

        def finer(stamps: Integers, is_used: bool) -> Integers:
            found = sparse_zeros((stamps.size, parts), np.int64)
            if is_used:
                cells = np.flatnonzero(stamps)
                found[cells] = stamps[cells, None]
            return found.reshape(-1)

        self._writes, self._describe = finer(self._writes, bool(self._latest_writes)), describe
        for visits in self._visits.values():
            visits.stamps, visits.size = finer(visits.stamps, True), self._writes.size

    def outstanding(self, clock: Clock) -> tuple[int, str] | None:
        """The stamp and the bytes of some access that `clock` does not cover."""
        for visits in self._visits.values():
            if not all(clock.covers(stamp) for _, stamp, _, _ in visits.deferred):
                visits.catch_up()
        suspects = [] if all(map(clock.covers, self._latest_writes.values())) else [self._writes]
        suspects += [it.stamps for it in self._visits.values() if not clock.covers(it.latest)]
        for stamps in suspects:
            made = stamps[np.flatnonzero(stamps)]
            if (late := Access(0, clock).misses(made, clock.complete)) is not None:
                stamp = int(made[late][0]) | ANY_LANE
                return stamp, self._describe(np.flatnonzero(stamps | ANY_LANE == stamp))
        return None

    def _visit(self, kind: Kind, cells: Integers, access: Access) -> None:
        timeline = timeline_of(access.stamp)
        visits = self._visits.get((kind, timeline)) or self._add_visits(kind, timeline)
        visits.add(cells, access.stamp, access.lanes, access.clock.latest(timeline))

    def _add_visits(self, kind: Kind, timeline: int) -> _Visits:
        visits = self._visits[kind, timeline] = _Visits(kind, timeline, self._writes.size)
        for later, rivals in self._rivals.items():
            if (kind, later) in _RACES:
                rivals.append(visits)
        return visits

    def _race(
        self,
        earlier: Kind,
        later: Kind,
        stamps: Integers,
        late: Flags,
        cells: Integers,
        access: Access,
    ) -> HazardError:
        stamp = int(stamps[late][0]) | ANY_LANE
        problem = _RACES[earlier, later]
        if access.clock.covers(stamp):
            problem = f"no proxy fence lies between a {earlier} and an asynchronous {later}"
        where = self._describe(cells[late & (stamps | ANY_LANE == stamp)])
        return self._history.hazard(f"{problem}: {where}", stamp, access.stamp)
