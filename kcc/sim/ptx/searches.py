"""A *search* is a loop that only computes and loads from global memory, as for a tile's group.

Every warp of a workgroup makes the same search, which takes hundreds of loads. If a warp begins its
second trip with the same registers as an earlier warp, and the bytes that that one loaded are still
there, it ends with the same registers too. So only its loads are made again, those of each
statement as one access, since only they can race.

The first trip runs as usual. It makes every check that does not depend on an address.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kcc.sim.arrays import Integers
from kcc.sim.order import ANY_LANE
from kcc.sim.ptx.decoding import Step
from kcc.sim.ptx.lanewise import Stretch
from kcc.sim.ptx.memory import Load
from kcc.sim.ptx.registers import reader
from kcc.sim.ptx.warp import Lanes, Warp, common_values, guarded

_MOST_TRIPS = 256
"""In one go. Then the warp pauses, so that a loop that never ends is still found."""


class _Loaded(NamedTuple):
    """All that one statement loaded."""

    line: int
    addresses: Integers
    width_bytes: int
    data: bytes


class Found(NamedTuple):
    """What some trips did."""

    trips: int
    registers: dict[int, bytes]
    loads: Sequence[_Loaded]


class Search:
    """Its `parts` make up one block, but for the `branch`. Each load comes with its line."""

    def __init__(self, parts: Sequence[Stretch | tuple[int, Load]], branch: Step) -> None:
        assert branch.guard is not None
        self._parts, self._guard, self._negated = parts, branch.guard, branch.negated
        self._loads = [each for each in parts if not isinstance(each, Stretch)]
        named = {self._guard, *(each for it in parts for each in _lasting_registers(it))}
        self._registers = tuple(named)
        self._values = reader(self._registers)

    def go_on(self, warp: Warp, lanes: Lanes) -> int:
        """From the branch, which all these lanes take, run some trips up to it. Say how many."""
        # Where tensors overlap, the first address of an access decides which of them records it.
        if warp.launch.memory.has_aliases or warp.doubt(self._registers, lanes.bits):
            return 0
        key = self, lanes.bits, self._values(warp.values.raw)
        found = warp.cluster.searches.get(key)
        if found and _load_again(warp, lanes, found.loads):
            warp.values.raw.update(found.registers)
            return found.trips
        trips, loads = self._run(warp, lanes)
        if loads is not None:
            registers = dict(zip(self._registers, self._values(warp.values.raw), strict=True))
            warp.cluster.searches[key] = Found(trips, registers, loads)
        return trips

    def _run(self, warp: Warp, lanes: Lanes) -> tuple[int, list[_Loaded] | None]:
        """The trips, and their loads if the lanes agreed on every address."""
        raw, trips = warp.values.raw, 0
        bases: dict[Load, list[bytes]] = {load: [] for _, load in self._loads}
        while trips < _MOST_TRIPS and self._all_go_back(warp, lanes):
            trips += 1
            for part in self._parts:
                if isinstance(part, Stretch):
                    has_run = part.try_run(warp, lanes)
                    assert has_run, "its registers are defined, and the first trip reclaimed them"
                else:
                    warp.line, load = part
                    bases[load].append(raw[load.address.base])
                    load(warp, lanes)
        loads = []
        for line, load in self._loads:
            if (values := common_values(lanes.bits, *bases[load])) is None:
                return trips, None
            addresses = np.unique(values).astype(np.int64) + load.address.offset
            data = warp.launch.memory.peek(addresses, load.width_bytes)
            loads.append(_Loaded(line, addresses, load.width_bytes, data))
        return trips, loads

    def _all_go_back(self, warp: Warp, lanes: Lanes) -> bool:
        return guarded(lanes.bits, warp.values.raw[self._guard], self._negated).bits == lanes.bits


def searches(steps: Sequence[Step], passages: Mapping[int, Sequence[object]]) -> dict[int, Search]:
    """By the index of their branches."""
    found, targets = {}, {target for step in steps for target in step.targets}
    for end, branch in enumerate(steps):
        if branch.guard is None or branch.selector is not None or not branch.targets:
            continue
        if (index := branch.targets[0]) >= end or not targets.isdisjoint(range(index + 1, end + 1)):
            continue
        parts: list[Stretch | tuple[int, Load]] = []
        while True:
            step, load = steps[index], steps[index].execute
            if type(stretch := passages.get(index, [None])[0]) is Stretch:
                parts.append(stretch)
                index += len(stretch.steps)
            elif isinstance(load, Load) and load.space == "global" and step.guard is None:
                parts.append((step.line, load))
                index += 1
            else:
                break
        if index == end and not all(isinstance(each, Stretch) for each in parts):
            found[end] = Search(parts, branch)
    return found


def _lasting_registers(part: Stretch | tuple[int, Load]) -> set[int]:
    if isinstance(part, Stretch):
        return part.inputs | part.outputs
    return {part[1].address.base, *part[1].registers}


def _load_again(warp: Warp, lanes: Lanes, loads: Sequence[_Loaded]) -> bool:
    """Unless that would now give other bytes."""
    memory = warp.launch.memory
    if any(memory.peek(each.addresses, each.width_bytes) != each.data for each in loads):
        return False
    lane = lanes.ids[0] if lanes.ids.size == 1 else ANY_LANE
    for warp.line, addresses, width_bytes, _ in loads:
        memory.load(addresses, width_bytes, warp.access(lanes).by(np.full(addresses.size, lane)))
    return True
