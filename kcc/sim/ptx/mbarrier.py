"""mbarriers: phases that complete when their arrivals and their bytes are all in.

One run shows only one interleaving, so three rules make sure that all others pair up alike:

1. An arrival or a copy must follow the end of the phase before its own.
2. A wait must follow the end of the phase before the one that it waits for, since parity cannot
   tell that one from the one before that.
3. A wait must precede the end of the phase after the one that it waits for, or it may miss it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from kcc.sim.arrays import Bytes
from kcc.sim.footprint import Footprint
from kcc.sim.launch import Pause
from kcc.sim.order import Clock, timeline_of
from kcc.sim.ptx.collectives import relaxed_release
from kcc.sim.ptx.decoding import Address, Execute, Operands, Table
from kcc.sim.ptx.warp import EVERY_LANE, WARP_SIZE, Lanes, Undefined, Warp, Workgroup, lane_values
from kcc.sim.shared_memory import Origins

TABLE = Table()

_SIZE_BYTES = 8
_MAX_COUNT = 2**20 - 1  # of arrivals and of bytes; PTX ISA, "Contents of the mbarrier object"
_OWN = r"\.shared(?:::cta)?\.b64"
_FALSE, _TRUE = b"\0" * WARP_SIZE, b"\1" * WARP_SIZE

_Groups = list[tuple[int, tuple[int, ...]]]
"""Sets of lanes, each with its operands."""


@dataclass(slots=True)
class _Phase:
    number: int
    clock: Clock
    pending: int
    expected_bytes: int = 0
    copied_bytes: int = 0
    arrivals: list[int] = field(default_factory=list)
    last: int = 0
    """The stamp of its latest arrival or copy."""
    end: int = 0

    def precedes(self, clock: Clock) -> bool:
        if clock.covers(self.end):
            return True
        return not self.copied_bytes and all(map(clock.covers, self.arrivals))


class Mbarrier:
    def __init__(self, warp: Warp, lane: int, offset: int, count: int, written: int) -> None:
        self._workgroup, self._history, self._offset = warp.workgroup, warp.history, offset
        self._name = f"the mbarrier at shared byte {offset:#x} of {warp.workgroup.name}"
        self.timeline = warp.workgroup.mbarrier_timelines[offset]
        """Of the copies that it tracks, and of the ends of its phases."""
        self._count = count
        self._creator, self._written, self._init = (warp, lane), written, warp.stamp(warp.inits)
        warp.unfenced_inits.append((lane, self._init))
        self._phase = _Phase(0, warp.history.clock(), count)
        self._ended: list[_Phase] = []
        self._waits: dict[Warp, int] = {}
        self._uses: dict[int, int] = {}
        """The latest on each timeline."""

    def require_init(self, warp: Warp, lanes: int, clock: Clock) -> None:
        is_creator = warp is self._creator[0] and lanes == 1 << self._creator[1]
        if not (is_creator or clock.covers(self._written) or clock.covers(self._init)):
            raise warp.hazard(f"{self._name} may be used before its init is visible", self._written)

    def arrive(self, warp: Warp, known: Clock, released: Clock, stamp: int, count: int) -> None:
        phase = self._enter(warp, known, stamp)
        if not 0 < count <= phase.pending:
            problem = f"{self._name} gets {count} arrivals, but awaits {phase.pending}"
            raise warp.hazard(problem, *phase.arrivals[-1:])
        phase.pending -= count
        phase.arrivals.append(stamp)
        phase.clock.join(released)
        self.use(stamp)
        self._advance(warp)

    def expect(self, warp: Warp, known: Clock, stamp: int, size_bytes: int) -> None:
        phase = self._enter(warp, known, stamp)
        phase.expected_bytes += size_bytes
        self.use(stamp)
        if phase.expected_bytes > _MAX_COUNT:
            raise warp.hazard(f"{self._name} cannot expect {phase.expected_bytes} bytes")

    def complete(self, warp: Warp, known: Clock, stamp: int, size_bytes: int) -> None:
        """Count a copy, stamped on this barrier's timeline."""
        phase = self._enter(warp, known, stamp)
        phase.copied_bytes += size_bytes
        phase.clock.join(known)
        self.use(stamp)
        self._advance(warp)

    def is_known(self, parity: int, clock: Clock) -> bool:
        """Whether a wait would pass under every interleaving."""
        return self.passes(parity) and (not self._ended or self._ended[-1].precedes(clock))

    def passes(self, parity: int) -> bool:
        return self._phase.number % 2 != parity

    def wait(self, warp: Warp, lanes: Lanes, parity: int) -> Iterator[Pause]:
        def is_over() -> bool:
            return self._phase.number > awaited

        awaited = self._phase.number - self.passes(parity)
        for phase in self._ended:
            if phase.number == awaited - 1 and not phase.precedes(
                warp.knowledge.common(lanes.bits)
            ):
                problem = f"a wait on {self._name} may pass at the wrong phase or miss its own"
                raise warp.hazard(problem, phase.last)
        if not is_over():
            self.use(warp.signal())
            yield warp.pause(is_over, self._describe)
        if self._phase.number > awaited + 1:
            raise warp.hazard(f"a wait on {self._name} may miss its phase", self._ended[-1].last)
        self._waits[warp] = self.use(warp.signal())
        if self._ended:
            warp.knowledge.acquire(lanes.bits, self._ended[-1].clock)

    def use(self, stamp: int) -> int:
        """Note something that must be over before the barrier is retired."""
        self._uses[timeline_of(stamp)] = stamp
        return stamp

    def retire(self, clock: Clock, event: str, *culprits: int) -> None:
        """Check that nothing can still reach the barrier, and that nothing has overwritten it."""
        for stamp in self._uses.values():
            if not clock.covers(stamp):
                problem = f"{event} while {self._name} is still in use"
                raise self._history.hazard(problem, stamp, *culprits)
        last = self._workgroup.shared.last_write(self._offset, _SIZE_BYTES)
        if last != self._written:
            raise self._history.hazard(f"{self._name} is overwritten", self._written, last)

    def _enter(self, warp: Warp, known: Clock, stamp: int) -> _Phase:
        if self._ended and not self._ended[-1].precedes(known):
            raise warp.hazard(
                f"an arrival or a copy may count towards the wrong phase of {self._name}:"
                " a wait is missing, or a phase expects too few arrivals or bytes",
                self._ended[-1].last,
            )
        self._phase.last = stamp
        return self._phase

    def _advance(self, warp: Warp) -> None:
        phase = self._phase
        if phase.pending or phase.copied_bytes < phase.expected_bytes:
            return
        if phase.copied_bytes > phase.expected_bytes:
            problem = f"{self._name} expects {phase.expected_bytes} bytes, but gets at least"
            raise warp.hazard(f"{problem} {phase.copied_bytes}", phase.arrivals[0])
        for stamp in self._waits.values():
            if not phase.clock.covers(stamp):
                raise warp.hazard(f"a wait on {self._name} may miss its phase", stamp)
        phase.end = warp.stamp(self.timeline)
        phase.clock.learn(phase.end)
        self._ended, self._waits = [*self._ended[-1:], phase], {}
        self._phase = _Phase(phase.number + 1, self._history.clock(), self._count)

    def _describe(self) -> str:
        phase = self._phase
        return (
            f"phase {phase.number} of {self._name}, which has {self._count - phase.pending} of"
            f" {self._count} arrivals and {phase.copied_bytes} of {phase.expected_bytes} bytes"
        )


def find(warp: Warp, lanes: int, workgroup: Workgroup, offset: int) -> Mbarrier:
    if (barrier := workgroup.mbarriers.get(offset)) is None:
        where = f"the mbarrier at shared byte {offset:#x} of {workgroup.name}"
        raise warp.hazard(f"{where} may be used before its init is visible")
    barrier.require_init(warp, lanes, warp.knowledge.common(lanes))
    return barrier


def _by_value(warp: Warp, lanes: Lanes, address: Address, register: int | None = None) -> _Groups:
    """Group the lanes whose address and other operand are the same."""
    columns = [warp.defined_bytes(address.base, lanes, "an address")]
    if register is not None:
        columns.append(warp.defined_bytes(register, lanes, "an operand"))
    return _groups(lanes.bits, address.offset, *columns)


@lru_cache(maxsize=4096)
def _groups(lanes: int, offset: int, *columns: bytes) -> _Groups:
    groups: dict[tuple[int, ...], int] = {}
    rows = zip(*(lane_values(column, lanes).tolist() for column in columns), strict=True)
    for lane, (base, *rest) in zip(EVERY_LANE.among(lanes).ids.tolist(), rows, strict=True):
        groups[base + offset, *rest] = groups.get((base + offset, *rest), 0) | 1 << lane
    return [(bits, row) for row, bits in groups.items()]


def _numbers(warp: Warp, lanes: Lanes, register: int) -> list[int]:
    numbers: list[int] = warp.defined(register, lanes, "an operand")[lanes.ids].tolist()
    return numbers


@lru_cache(maxsize=1024)
def _opaque(offset: int, line: int) -> tuple[Footprint, Bytes, Origins]:
    """What an init writes, none of which is defined."""
    origins = np.full((1, _SIZE_BYTES), line, np.int32)
    return Footprint(np.array([offset]), _SIZE_BYTES), origins.astype(np.uint8), origins


@TABLE.add(rf"mbarrier\.init{_OWN}")
def _init(operands: Operands) -> Execute:
    address, count = operands.address(), operands.source("u32")

    def execute(warp: Warp, lanes: Lanes) -> None:
        rows = lanes.ids.tolist(), address.of(warp, lanes).tolist(), _numbers(warp, lanes, count)
        for lane, place, arrivals in zip(*rows, strict=True):
            workgroup, offset = warp.locate(place, remote=False)
            if offset % _SIZE_BYTES or not 0 < arrivals <= _MAX_COUNT:
                raise warp.hazard(
                    f"no mbarrier can lie at {offset:#x} and await {arrivals} arrivals"
                )
            access = warp.access(lanes.among(1 << lane))
            if old := workgroup.mbarriers.get(offset):
                old.retire(access.clock, "an init may come", access.stamp)
            footprint, data, origins = _opaque(offset, warp.line)
            workgroup.shared.write(footprint, data, access, origins)
            workgroup.mbarriers[offset] = Mbarrier(warp, lane, offset, arrivals, access.stamp)

    return execute


@TABLE.add(rf"mbarrier\.inval{_OWN}")
def _invalidate(operands: Operands) -> Execute:
    address = operands.address()

    def execute(warp: Warp, lanes: Lanes) -> None:
        for bits, (place,) in _by_value(warp, lanes, address):
            workgroup, offset = warp.locate(place, remote=False)
            barrier, access = find(warp, bits, workgroup, offset), warp.access(lanes.among(bits))
            barrier.retire(access.clock, "an inval may come", access.stamp)
            opaque = np.full((bits.bit_count(), _SIZE_BYTES), warp.line, np.int32)
            offsets = np.full(len(opaque), offset)
            workgroup.shared.store(offsets, opaque.astype(np.uint8), access, opaque)
            del workgroup.mbarriers[offset]

    return execute


@TABLE.add(
    r"mbarrier\.arrive(\.expect_tx)?(?:\.release|(\.relaxed))?(?:\.cta|\.cluster)?"
    r"\.shared(?:::cta|(::cluster))?\.b64"
)
def _arrive(operands: Operands, expects: str, relaxed: str, remote: str) -> Execute:
    token, address = operands.destination("b64"), operands.address()
    amount = operands.source("u32") if expects else operands.optional("u32", 1)

    def execute(warp: Warp, lanes: Lanes) -> None:
        groups, stamp = _by_value(warp, lanes, address, amount), warp.signal()
        for bits, (place, number) in groups:
            barrier = find(warp, bits, *warp.locate(place, remote=bool(remote)))
            known, count = warp.knowledge.common(bits), bits.bit_count()
            released = relaxed_release(warp) if relaxed else warp.knowledge.release(bits)
            if expects:
                barrier.expect(warp, known, stamp, number * count)
            barrier.arrive(warp, known, released, stamp, count if expects else number * count)
        # Only parity waits are simulated, so nothing may depend on the opaque token.
        warp.redefine(token, lanes.bits, Undefined(lanes.bits, warp.line))

    return execute


@TABLE.add(rf"cp\.async\.mbarrier\.arrive\.noinc{_OWN}")
def _arrive_after_copies(operands: Operands) -> Execute:
    """Each lane arrives once its own copies have landed. It vouches for none of its stores."""
    address = operands.address()

    def execute(warp: Warp, lanes: Lanes) -> None:
        copies = warp.issued_copies
        for bits, (place,) in _by_value(warp, lanes, address):
            barrier = find(warp, bits, *warp.locate(place, remote=False))
            known = warp.knowledge.common(bits)
            released = known.copy()
            released.learn(copies.unshared.clear_until(copies.latest, ignoring=bits), fenced=False)
            barrier.arrive(warp, known, released, warp.stamp(barrier.timeline), bits.bit_count())
            if bits == warp.running:
                copies.unshared.settle(bits)

    return execute


@dataclass(frozen=True, slots=True)
class TryWait:
    """It fails once whenever it might, so that a kernel must loop. The second try blocks."""

    done: int
    address: Address
    parity: int
    blocks: bool = False
    """Whether the first does: see `spins.py`."""

    def __call__(self, warp: Warp, lanes: Lanes) -> Iterator[Pause]:
        for bits, (place, number) in _by_value(warp, lanes, self.address, self.parity):
            barrier = find(warp, bits, *warp.locate(place, remote=False))
            alike, attempt = lanes if bits == lanes.bits else lanes.among(bits), (place, number)
            if number > 1:
                raise warp.hazard(f"a phase's parity must be 0 or 1, not {number}")
            if (
                (self.blocks and alike is lanes)
                or attempt == warp.failed_waits.get(bits)
                or barrier.is_known(number, warp.knowledge.common(bits))
            ):
                warp.failed_waits.pop(bits, None)
                yield from barrier.wait(warp, alike, number)
                warp.write_bytes(self.done, _TRUE, bits)
            else:
                warp.failed_waits[bits] = attempt
                warp.write_bytes(self.done, _FALSE, bits)


@TABLE.add(rf"mbarrier\.try_wait\.parity(?:\.acquire)?(?:\.cta|\.cluster)?{_OWN}")
def _try_wait(operands: Operands) -> Execute:
    wait = TryWait(operands.destination("pred"), operands.address(), operands.source("u32"))
    operands.optional("u32", 0)  # the suspend hint changes only how often a try fails
    return wait
