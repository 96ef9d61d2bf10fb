"""The state of a running cluster: its workgroups (CTAs), their warps, and the address spaces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kcc.errors import HazardError
from kcc.sim.launch import Launch, Pause
from kcc.sim.order import Access, Clock, Integers
from kcc.sim.ptx.knowledge import ALL, Knowledge, Private, Queue
from kcc.sim.ptx.registers import STORAGE, WARP_SIZE, Registers, Values
from kcc.sim.ptx.tensor_fences import TensorFences
from kcc.sim.shared_memory import SharedMemory

if TYPE_CHECKING:
    from kcc.sim.ptx.decoding import Step
    from kcc.sim.ptx.lanewise import Stretch
    from kcc.sim.ptx.mbarrier import Mbarrier
    from kcc.sim.ptx.passages import Passage
    from kcc.sim.ptx.searches import Found
    from kcc.sim.ptx.tensor_memory import Allocation
    from kcc.sim.ptx.wgmma import Fragment, Product

__all__ = [
    "EVERY_LANE",
    "LANE_IDS",
    "RANK_SHIFT",
    "RESERVED_SHARED_BYTES",
    "WARP_SIZE",
    "WINDOWS",
    "Cluster",
    "Lanes",
    "Meeting",
    "Undefined",
    "Values",
    "Warp",
    "Workgroup",
    "common_values",
    "doubt_among",
    "doubts_of",
    "guarded",
    "lane_values",
    "merged",
]

LANE_IDS = np.arange(WARP_SIZE)

# As on the card, a shared address holds its workgroup's rank in the cluster, and starts after the
# kilobyte that the system reserves (CUDA's programming guide, compute capability 9.0).
RANK_SHIFT = 24
RESERVED_SHARED_BYTES = 1024
# Where `cvta` puts each state space among generic addresses. Any outside global memory would do.
WINDOWS = {"global": 0, "shared": 1 << 48, "shared::cluster": 1 << 48, "param": 2 << 48}


@dataclass(frozen=True, eq=False, slots=True)
class Lanes:
    """A set of lanes, in each of the forms that come in handy."""

    bits: int
    mask: NDArray[np.bool_]
    ids: Integers

    def where(self, condition: Values) -> Lanes:
        return guarded(self.bits, condition.tobytes(), False)

    def among(self, bits: int) -> Lanes:
        return _lanes_in(self.bits & bits)

    def each(self) -> Iterator[Lanes]:
        return (self.among(1 << number) for number in self.ids.tolist())


@lru_cache(maxsize=4096)
def guarded(lanes: int, flags: bytes, negated: bool) -> Lanes:
    """Those of these lanes whose flag is set, or else clear."""
    bits = sum(1 << lane for lane, flag in enumerate(flags) if flag)
    return _lanes_in(lanes & (~bits if negated else bits))


@lru_cache(maxsize=4096)
def _lanes_in(bits: int) -> Lanes:
    mask = bits >> LANE_IDS & 1 != 0
    return Lanes(bits, mask, np.flatnonzero(mask))


EVERY_LANE = _lanes_in(ALL)


def lane_values(raw: bytes, lanes: int) -> Values:
    """What some lanes hold, given the bytes of a register."""
    values = np.frombuffer(raw, STORAGE[8 * len(raw) // WARP_SIZE])
    return values if lanes == ALL else values[_lanes_in(lanes).ids]


@lru_cache(maxsize=4096)
def _common_value(raw: bytes, lanes: int) -> int | None:
    first, *others = lane_values(raw, lanes).tolist()
    return first if others.count(first) == len(others) else None


@lru_cache(maxsize=4096)
def common_values(lanes: int, *registers: bytes) -> tuple[int, ...] | None:
    """None unless these lanes agree on each register."""
    values = [value for raw in registers if (value := _common_value(raw, lanes)) is not None]
    return tuple(values) if len(values) == len(registers) else None


@lru_cache(maxsize=4096)
def merged(new: bytes, old: bytes, lanes: int) -> bytes:
    """A register once these lanes of it are written."""
    storage = STORAGE[8 * len(new) // WARP_SIZE]
    sides = np.frombuffer(new, storage), np.frombuffer(old, storage)
    return np.where(_lanes_in(lanes).mask, *sides).tobytes()


class Undefined(NamedTuple):
    """The lanes of a value that come from uninitialised data, and the line that first read it."""

    lanes: int
    origin: int


def doubts_of(origins: Values, lanes: Lanes = EVERY_LANE) -> list[Undefined | None]:
    """Given a row for each register, with the origin or 0 of each of these lanes."""
    masks, latest = ((origins != 0) << lanes.ids).sum(axis=1), origins.max(axis=1)
    pairs = zip(masks.tolist(), latest.tolist(), strict=True)
    return [Undefined(bits, origin) if bits else None for bits, origin in pairs]


def doubt_among(
    undefined: dict[int, Undefined], registers: Iterable[int], lanes: int, line: int
) -> Undefined | None:
    """As `Warp.doubt`. The statement at `line` is the origin of what was never written."""
    bits = origin = 0
    for register in registers:
        if (found := undefined.get(register)) and found.lanes & lanes:
            bits, origin = bits | found.lanes & lanes, found.origin or line
    return Undefined(bits, origin) if bits else None


@dataclass
class Meeting:
    """One use of a barrier."""

    clock: Clock
    threads: int | None
    """How many it waits for; None for all that have not exited."""
    arrivals: dict[Warp, int] = field(default_factory=dict)
    """The stamp of each."""
    previous: tuple[int, ...] = ()
    """The arrivals of the barrier's previous use."""


class Cluster:
    def __init__(
        self, launch: Launch, parameters: bytes, first_line: int, has_tensor_fences: bool
    ) -> None:
        self.launch = launch
        self.parameters = parameters
        self.has_tensor_fences = has_tensor_fences
        self.workgroups: list[Workgroup] = []
        self.passages: dict[Passage, int] = defaultdict(int)
        """How often each has run whole."""
        self.searches: dict[object, Found] = {}
        self.meeting = Meeting(launch.history.clock(), None)
        self.previous_grid = 0
        """The stamp that `griddepcontrol.wait` waits for, if the kernel starts early."""
        if launch.configuration.starts_early:
            self.previous_grid = launch.history.stamp(launch.history.timeline(), first_line, "")

    def dissolve(self) -> None:
        """Break its cycles, so that the next cluster reuses its memory with no collection."""
        for workgroup in self.workgroups:
            for parts in workgroup.warps, workgroup.mbarriers, workgroup.meetings:
                parts.clear()
            del workgroup.shared
        self.workgroups.clear()
        self.meeting.arrivals.clear()


class Workgroup:
    def __init__(
        self,
        cluster: Cluster,
        position: tuple[int, int, int],
        shared_bytes: int,
        fences_reads: bool,
    ) -> None:
        self.cluster = cluster
        self.position = position
        self.rank = len(cluster.workgroups)
        self.name = f"workgroup {position}"
        self.shared = SharedMemory(shared_bytes, cluster.launch.history, self.name, fences_reads)
        self.warps: list[Warp] = []
        self.meetings: dict[int, Meeting] = {}
        """The latest use of each named barrier."""
        self.mbarriers: dict[int, Mbarrier] = {}
        self.mbarrier_timelines: dict[int, int] = defaultdict(cluster.launch.history.timeline)
        self.spare_registers = 0
        """For each lane, those that `setmaxnreg` has given back."""
        self.products: dict[int, list[Product]] = defaultdict(list)
        """For each warpgroup, each wgmma that it has issued."""
        self.allocations: list[Allocation] = []
        """Of tensor memory."""
        self.allocation_requests: list[tuple[str, int]] = []
        """Each alloc and dealloc so far, and its columns."""
        self.may_allocate = True
        self.cancel_requests: list[int] = []
        """The stamp of each `try_cancel` that it has issued."""
        self.seen_refusal = 0
        """The stamp of a query that found that one had failed."""


class Warp:
    values: Registers
    undefined: dict[int, Undefined]
    """`RegisterFile.reset` gives it these two."""

    def __init__(self, workgroup: Workgroup, running: int, register_limit: int) -> None:
        self.workgroup, self.cluster = workgroup, workgroup.cluster
        self.launch = self.cluster.launch
        self.history = history = self.launch.history
        self.index = len(workgroup.warps)
        self.name = f"{workgroup.name} warp {self.index}"
        self.line = 0
        self.running = running
        self.register_limit = register_limit

        self.knowledge = Knowledge(history)
        self._accesses, self._signals = history.timeline(), history.timeline()
        self.copies, self.products = Queue(history), Queue(history)
        self.bulk_stores: dict[int, tuple[Queue, Queue]] = {}
        """For each lane that has issued any, their reads and their writes."""
        self.issued_copies = Private()
        """Each `cp.async`, for an mbarrier to track."""
        self.tensor_moves: dict[str, Queue] = defaultdict(lambda: Queue(history))
        """Its `tcgen05.ld`, and its `tcgen05.st`."""
        self.pipelines: dict[int, Queue] = defaultdict(lambda: Queue(history))
        """For each lane, its `tcgen05.mma`, `.cp` and `.commit`."""
        self.commits: dict[tuple[int, int], int] = defaultdict(history.timeline)
        """For each lane and rank, the timeline on which that lane's commits land there."""
        self.tensor_fences = TensorFences(
            history, self.knowledge, required=self.cluster.has_tensor_fences
        )

        self.inits = history.timeline()
        """A timeline of mbarrier inits alone, which is all that a relaxed arrive carries."""
        self.unfenced_inits: list[tuple[int, int]] = []
        self.fenced_init = 0
        self.cluster_meeting: Meeting | None = None
        self.has_met_cluster = False
        self.failed_waits: dict[int, tuple[int, int]] = {}
        """For a set of lanes, the address and parity of their last try, if it failed."""

        self.fragments: dict[int, Fragment] = {}
        """By the first register of each."""
        self.held: set[int] = set()
        """All their registers."""
        self.since_wgmma_fence: set[Step | Stretch] = set()
        self.has_wgmma_fence = False
        self.product_count = 0

    def hazard(self, problem: str, *earlier: int | tuple[int, str]) -> HazardError:
        """Blame the current instruction, and any `earlier` ones."""
        return self.history.hazard(problem, *earlier, (self.line, self.name))

    def pause(self, until: Callable[[], bool], reason: Callable[[], str]) -> Pause:
        return Pause(self.line, self.name, until, reason)

    def stamp(self, timeline: int) -> int:
        return self.history.stamp(timeline, self.line, self.name)

    def issue(self, queue: Queue) -> int:
        queue.latest = stamp = self.history.stamp(queue.timeline, self.line, self.name)
        return stamp

    def signal(self) -> int:
        """Stamp an operation on a barrier. It moves no data, so any lane may vouch for it."""
        stamp = self.history.stamp(self._signals, self.line, self.name)
        self.knowledge.learn(ALL, stamp)
        return stamp

    def access(self, lanes: Lanes) -> Access:
        """Stamp an ordinary load, store or atomic."""
        stamp = self.history.stamp(self._accesses, self.line, self.name)
        self.knowledge.accesses.add(lanes.bits, stamp)
        return Access(stamp, self.knowledge.common(lanes.bits), lanes.ids)

    def require_lanes(self, lanes: Lanes, members: int = ALL) -> None:
        """A collective instruction must be run by those of its `members` that have not exited."""
        if lanes.bits != members & self.running:
            wanted = members & self.running
            raise self.hazard(f"lanes {wanted:#x} must run this together, but {lanes.bits:#x} do")

    def require_previous_grid(self, clock: Clock) -> None:
        if not clock.covers(self.cluster.previous_grid):
            raise self.hazard("global memory is accessed before griddepcontrol.wait")

    def write(self, register: int, value: Values, lanes: Lanes, doubt: Undefined | None) -> None:
        stored = value.astype(STORAGE[self.values.bits[register]], copy=False)
        self.write_bytes(register, stored.tobytes(), lanes.bits, doubt)

    def write_bytes(
        self, register: int, value: bytes, lanes: int, doubt: Undefined | None = None
    ) -> None:
        raw = self.values.raw
        raw[register] = value if lanes == ALL else merged(value, raw[register], lanes)
        if doubt or register in self.undefined:
            self.redefine(register, lanes, doubt)

    def redefine(self, register: int, lanes: int, doubt: Undefined | None = None) -> None:
        """Note that these lanes of a register have been written, with a value that has `doubt`."""
        old = self.undefined.pop(register, None)
        if old and (kept := old.lanes & ~lanes):
            if doubt:
                doubt = Undefined(kept | doubt.lanes, doubt.origin)
            else:
                doubt = old if kept == old.lanes else Undefined(kept, old.origin)
        if doubt:
            self.undefined[register] = doubt

    def define(self, registers: Iterable[int], lanes: int) -> None:
        """As `redefine` with no doubt, for registers that are all undefined in some lane."""
        if lanes == ALL:
            for register in registers:
                del self.undefined[register]
        else:
            for register in registers:
                self.redefine(register, lanes)

    def doubt(self, registers: Iterable[int], lanes: int) -> Undefined | None:
        """In which of these lanes any of the registers is undefined."""
        return doubt_among(self.undefined, registers, lanes, self.line)

    def defined(self, register: int, lanes: Lanes, use: str) -> Values:
        """Read a register whose value matters now."""
        self.defined_bytes(register, lanes, use)
        return self.values[register]

    def defined_bytes(self, register: int, lanes: Lanes, use: str) -> bytes:
        if (doubt := self.undefined.get(register)) and doubt.lanes & lanes.bits:
            raise self.uninitialised(use, doubt.origin or self.line)
        return self.values.raw[register]

    def uninitialised(self, use: str, origin: int) -> HazardError:
        return self.hazard(f"uninitialised data reaches {use}", (origin, "first read"))

    def uniform(self, register: int, lanes: Lanes) -> int:
        """Read an operand on which the lanes must agree."""
        if register in self.undefined:
            self.defined_bytes(register, lanes, "an operand")
        value = _common_value(self.values.raw[register], lanes.bits)
        if value is None:
            raise self.hazard("the lanes of a warp disagree on an operand that must be uniform")
        return value

    def uniforms(self, registers: Sequence[int], lanes: Lanes) -> tuple[int, ...]:
        """As `uniform`, for several at once."""
        if self.undefined.keys().isdisjoint(registers) and (
            values := common_values(lanes.bits, *map(self.values.raw.__getitem__, registers))
        ):
            return values
        return tuple(self.uniform(register, lanes) for register in registers)

    def group(self, size: int) -> list[Workgroup]:
        """The workgroups that an instruction with this `cta_group` works on."""
        if len(self.cluster.workgroups) % size:
            raise self.hazard("cta_group::2 needs a cluster that is made of pairs")
        first = self.workgroup.rank - self.workgroup.rank % size
        return self.cluster.workgroups[first : first + size]

    def multicast(self, mask: int, lane: Lanes) -> list[Workgroup]:
        """The workgroups whose bits are set in a register."""
        ranks, peers = self.uniform(mask, lane), self.cluster.workgroups
        if not 0 < ranks < 1 << len(peers):
            raise self.hazard(f"multicast mask {ranks:#b} does not fit a cluster of {len(peers)}")
        return [peer for peer in peers if ranks >> peer.rank & 1]

    def locate(self, address: int, *, remote: bool) -> tuple[Workgroup, int]:
        """The workgroup and offset of a shared address, which may be a peer's if `remote`."""
        rank, offset = divmod(address & ALL, 1 << RANK_SHIFT)
        peers: Sequence[Workgroup] = self.cluster.workgroups
        if rank != self.workgroup.rank and not (remote and rank < len(peers)):
            owner = "the cluster" if remote else self.workgroup.name
            raise self.hazard(f"an access is out of bounds: {address:#x} is not in {owner}")
        return peers[rank], offset - RESERVED_SHARED_BYTES
