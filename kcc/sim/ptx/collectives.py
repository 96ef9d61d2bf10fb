"""What lanes and warps do together: shuffles, votes, barriers, fences and the register pool."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache

import numpy as np

from kcc.sim.launch import Pause
from kcc.sim.order import Clock
from kcc.sim.ptx.decoding import Execute, Operands, Table
from kcc.sim.ptx.knowledge import ALL
from kcc.sim.ptx.lanewise import Composite, Lanewise
from kcc.sim.ptx.warp import LANE_IDS, WARP_SIZE, Lanes, Meeting, Undefined, Values, Warp

TABLE = Table()

_NAMED_BARRIERS = 16

# The lane that each reads, given its own number, operand b, and the first lane of its segment.
_SHUFFLES = {
    "idx": lambda lane, b, first, segment: first | b & ~segment,
    "up": lambda lane, b, first, segment: lane - b,
    "down": lambda lane, b, first, segment: lane + b,
    "bfly": lambda lane, b, first, segment: lane ^ b,
}


@lru_cache(maxsize=1024)
def _shuffled_lanes(mode: str, *operands: bytes) -> tuple[Values, bytes]:
    """The lane that each reads, and whether that is the one that it asked for.

    The operands may be of several registers, end to end, and then lanes count through them all.
    """
    b, c = (np.frombuffer(it, np.uint32).astype(np.int64).reshape(-1, WARP_SIZE) for it in operands)
    segment = c >> 8 & 31
    first = LANE_IDS & segment
    limit = first | c & 31 & ~segment
    wanted = _SHUFFLES[mode](LANE_IDS, b & 31, first, segment)
    valid = wanted >= limit if mode == "up" else wanted <= limit
    starts = np.arange(0, b.size, WARP_SIZE)[:, None]
    return (np.where(valid, wanted, LANE_IDS) + starts).ravel(), valid.tobytes()


@cache
def _shuffler(mode: str) -> Callable[..., Values]:
    return lambda source, b, c: source[_shuffled_lanes(mode, b.tobytes(), c.tobytes())[0]]


@TABLE.add(r"shfl\.sync\.(idx|up|down|bfly)\.b32")
def _shuffle(operands: Operands, mode: str) -> Execute:
    destination, flag = operands.destination_and_predicate("b32")
    source, selector, bounds, members = (operands.source("b32") for _ in range(4))

    def execute(warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes, warp.uniform(members, lanes))
        b = warp.defined_bytes(selector, lanes, "an operand")
        c = warp.defined_bytes(bounds, lanes, "an operand")
        (wanted, valid), doubt = _shuffled_lanes(mode, b, c), warp.doubt((source,), lanes.bits)
        if doubt or lanes.bits != ALL:
            doubt = doubt or Undefined(0, warp.line)
            bits = lanes.where((doubt.lanes | ALL & ~lanes.bits) >> wanted & 1 != 0).bits
            doubt = Undefined(bits, doubt.origin) if bits else None
        warp.write_bytes(destination, warp.values[source][wanted].tobytes(), lanes.bits, doubt)
        warp.write_bytes(flag, valid, lanes.bits)

    if flag in operands.touched or operands.file.literals.get(members) != b"\xff" * 4 * WARP_SIZE:
        return execute
    operation = Lanewise(_shuffler(mode), ("b32",) * 4, destination, (source, selector, bounds))
    return Composite(execute, (operation,))


@TABLE.add(r"elect\.sync")
def _elect(operands: Operands) -> Execute:
    destination, flag = operands.destination_and_predicate("b32")
    members = operands.source("b32")

    def execute(warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes, warp.uniform(members, lanes))
        warp.write(destination, np.full(WARP_SIZE, lanes.ids[0], np.uint32), lanes, None)
        warp.write(flag, lanes.ids[0] == LANE_IDS, lanes, None)

    return execute


@TABLE.add(r"bar\.warp\.sync")
def _synchronise_warp(operands: Operands) -> Execute:
    members = operands.source("b32")

    def execute(warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes, warp.uniform(members, lanes))
        warp.knowledge.meet(lanes.bits, warp.running)

    return execute


def _is_complete(meeting: Meeting, warps: Iterable[Warp]) -> bool:
    if meeting.threads is None:
        return all(warp in meeting.arrivals or not warp.running for warp in warps)
    return len(meeting.arrivals) * WARP_SIZE >= meeting.threads


@TABLE.add(r"bar(?:\.cta)?\.(sync|arrive)")
@TABLE.add(r"barrier(?:\.cta)?\.(sync|arrive)(?:\.aligned)?")
def _synchronise_workgroup(operands: Operands, action: str) -> Execute:
    name = operands.source("u32")
    count = operands.source("u32") if operands.remaining or action == "arrive" else None

    def execute(warp: Warp, lanes: Lanes) -> Iterator[Pause]:
        warp.require_lanes(lanes)
        number, warps = warp.uniform(name, lanes), warp.workgroup.warps
        threads = None if count is None else warp.uniform(count, lanes)
        if number >= _NAMED_BARRIERS or threads == 0 or (threads or 0) % WARP_SIZE:
            raise warp.hazard(f"there is no barrier {number} for {threads or 'all'} threads")
        stamp, clock = warp.signal(), warp.knowledge.meet(lanes.bits, warp.running)
        meeting = warp.workgroup.meetings.get(number)
        if meeting is None or _is_complete(meeting, warps):
            previous = tuple(meeting.arrivals.values()) if meeting else ()
            meeting = Meeting(warp.history.clock(), threads, previous=previous)
            warp.workgroup.meetings[number] = meeting
        for earlier in meeting.previous:
            if not clock.covers(earlier):
                raise warp.hazard(f"two uses of barrier {number} may be mixed up", earlier)
        if meeting.threads != threads or warp in meeting.arrivals:
            earlier = meeting.arrivals.get(warp) or min(meeting.arrivals.values())
            raise warp.hazard(f"two uses of barrier {number} may be mixed up", earlier)
        meeting.arrivals[warp] = stamp
        meeting.clock.join(clock)
        if action == "sync":
            yield warp.pause(lambda: _is_complete(meeting, warps), lambda: f"barrier {number}")
            warp.knowledge.acquire(ALL, meeting.clock)

    return execute


def relaxed_release(warp: Warp) -> Clock:
    """All that a relaxed arrive passes on: the inits that `fence.mbarrier_init` has covered."""
    clock = warp.history.clock()
    clock.learn(warp.fenced_init)
    return clock


@TABLE.add(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?")
def _arrive_at_cluster(operands: Operands, relaxed: str | None) -> Execute:
    def execute(warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes)
        cluster = warp.cluster
        if warp.cluster_meeting:
            problem = "a warp arrives twice at the cluster's barrier with no wait between"
            raise warp.hazard(problem, warp.cluster_meeting.arrivals[warp])
        if warp in cluster.meeting.arrivals:
            cluster.meeting = Meeting(warp.history.clock(), None)
        warp.cluster_meeting = cluster.meeting
        cluster.meeting.arrivals[warp] = warp.signal()
        cluster.meeting.clock.join(
            relaxed_release(warp) if relaxed else warp.knowledge.meet(ALL, ALL)
        )

    return execute


@TABLE.add(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?")
def _wait_for_cluster(operands: Operands) -> Execute:
    def execute(warp: Warp, lanes: Lanes) -> Iterator[Pause]:
        warp.require_lanes(lanes)
        if (meeting := warp.cluster_meeting) is None:
            raise warp.hazard("deadlock: a warp waits at the cluster's barrier without arriving")
        warps = [each for workgroup in warp.cluster.workgroups for each in workgroup.warps]
        yield warp.pause(lambda: _is_complete(meeting, warps), lambda: "the cluster's barrier")
        warp.knowledge.acquire(ALL, meeting.clock)
        warp.cluster_meeting, warp.has_met_cluster = None, True

    return execute


@TABLE.add(r"fence\.mbarrier_init\.release\.cluster")
def _fence_inits(operands: Operands) -> Execute:
    def execute(warp: Warp, lanes: Lanes) -> None:
        while warp.unfenced_inits and lanes.mask[warp.unfenced_inits[0][0]]:
            _, warp.fenced_init = warp.unfenced_inits.pop(0)

    return execute


@TABLE.add(r"fence\.proxy\.async(?:\.shared::cta|\.shared::cluster)?")
def _fence_proxy(operands: Operands) -> Execute:
    return lambda warp, lanes: warp.knowledge.fence_proxy(lanes.bits)


@TABLE.add(r"griddepcontrol\.wait")
def _wait_for_previous_grid(operands: Operands) -> Execute:
    return lambda warp, lanes: warp.knowledge.learn(lanes.bits, warp.cluster.previous_grid)


@TABLE.add(r"griddepcontrol\.launch_dependents")
def _launch_dependents(operands: Operands) -> Execute:
    # The next kernel may start, but is itself held to wait before it touches memory.
    return lambda warp, lanes: None


@TABLE.add(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _resize_registers(operands: Operands, action: str) -> Execute:
    limit = operands.immediate(range(24, 257, 8))

    def execute(warp: Warp, lanes: Lanes) -> Iterator[Pause]:
        warp.require_lanes(lanes)
        workgroup, more = warp.workgroup, limit - warp.register_limit
        if more < 0 if action == "inc" else more > 0:
            raise warp.hazard(
                f"setmaxnreg.{action} cannot go from {warp.register_limit} to {limit}"
            )
        yield warp.pause(
            lambda: workgroup.spare_registers >= more,
            lambda: f"{more} more registers, which over-subscribe its workgroup's",
        )
        workgroup.spare_registers -= more
        warp.register_limit = limit

    return execute


@TABLE.add("trap")
def _trap(operands: Operands) -> Execute:
    def execute(warp: Warp, lanes: Lanes) -> None:
        raise warp.hazard("the kernel traps")

    return execute
