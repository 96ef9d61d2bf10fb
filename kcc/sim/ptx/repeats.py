"""A workgroup that is given just what an earlier one was given need not be run again.

Every matmul of a layer follows the same kernel that prepares A, and so its rows would be simulated
again for each. If a workgroup has the same place, the same arguments and the same bytes at each
address that it loads, it does the same, and has the same hazards within itself: none. Its stores
are made again, since only they can be out of bounds now, or race with another workgroup.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from kcc.sim.arrays import Bytes, Integers, all_set, any_set
from kcc.sim.global_memory import GlobalMemory
from kcc.sim.launch import Launch
from kcc.sim.order import ANY_LANE, Access
from kcc.sim.ptx.syntax import Entry

_MOST_KEPT_BYTES = 2**27
_OTHER_WAYS_OUT = re.compile(r"^(atom|red|cp)\.|async|cluster|tensormap|tcgen05|cvta\.param")
"""In the forms that reach beyond a workgroup, other than by a plain load or store."""

_Rows = tuple[Integers, Bytes]


class _Run(NamedTuple):
    loads: list[_Rows]
    stores: dict[tuple[int, int], _Rows]
    """By line and width."""
    executions: Integers
    bank_conflicts: Counter[int]


class _Recorder:
    """It stands for global memory."""

    def __init__(self, launch: Launch) -> None:
        self._memory, self._history = launch.memory, launch.history
        self.peek, self.has_aliases = launch.memory.peek, launch.memory.has_aliases
        self.loads: dict[int, list[_Rows]] = defaultdict(list)
        self.stores: dict[tuple[int, int], list[_Rows]] = defaultdict(list)

    def load(self, addresses: Integers, width_bytes: int, access: Access) -> Bytes:
        data = self._memory.load(addresses, width_bytes, access)
        self.loads[width_bytes].append((addresses, data))
        return data

    def store(self, addresses: Integers, data: Bytes, access: Access) -> None:
        self._memory.store(addresses, data, access)
        self.stores[self._history.site(access.stamp)[0], data.shape[1]].append((addresses, data))


class Repeats:
    """The workgroups of one kernel that have run with no hazard."""

    def __init__(self, entry: Entry) -> None:
        self._arguments = _arguments_read(entry)
        self._reads_grid = any("%nc" in each.text for each in entry.instructions)
        self._runs: dict[object, _Run] = {}
        self._kept_bytes = 0

    def run(
        self, launch: Launch, position: tuple[int, int, int], simulate: Callable[[Launch], None]
    ) -> None:
        if self._arguments is None or launch.configuration.cluster_size > 1:
            simulate(launch)
            return
        arguments = tuple(launch.arguments[each] for each in self._arguments)
        key = position, arguments, launch.configuration, self._reads_grid and launch.grid
        run = self._runs.get(key)
        if run and all(launch.memory.holds_constant(*each) for each in run.loads):
            _store_again(launch, run, f"workgroup {position}")
        else:
            run = self._record(launch, key, simulate)
        launch.repeated_executions = launch.repeated_executions + run.executions
        launch.bank_conflicts.update(run.bank_conflicts)

    def _record(self, launch: Launch, key: object, simulate: Callable[[Launch], None]) -> _Run:
        recorder, executions, conflicts = (
            _Recorder(launch),
            [0] * len(launch.executions),
            Counter[int](),
        )
        memory = cast(GlobalMemory, recorder)
        simulate(replace(launch, memory=memory, executions=executions, bank_conflicts=conflicts))
        loads = [_joined(each) for each in recorder.loads.values()]
        stores = {site: _joined(each) for site, each in recorder.stores.items()}
        loads = [_widened(*_distinct(*each)) for each in loads]
        run = _Run(loads, stores, np.array(executions), conflicts)
        # A load of what may change could depend on the order of the warps, as could two stores.
        is_constant = all(launch.memory.holds_constant(*it) for it in run.loads)
        if is_constant and not _overlap(stores.values()):
            self._kept_bytes += sum(a.nbytes + b.nbytes for a, b in (*run.loads, *stores.values()))
            if self._kept_bytes > _MOST_KEPT_BYTES:
                self._runs, self._kept_bytes = {}, 0
            else:
                self._runs[key] = run
        return run


def _arguments_read(entry: Entry) -> list[int] | None:
    """Their numbers. None if the text does not show them, or the kernel cannot be repeated."""
    loads = {
        (f"ld.param.{kind}{8 * each.size_bytes}", f"[{each.name}]"): number
        for number, each in enumerate(entry.parameters)
        for kind in "busf"
    }
    read = set()
    for each in entry.instructions:
        if _OTHER_WAYS_OUT.search(each.form):
            return None
        if ".param" in each.form:
            if (number := loads.get((each.form, each.operands[-1]))) is None:
                return None
            read.add(number)
    return sorted(read)


def _store_again(launch: Launch, run: _Run, name: str) -> None:
    history = launch.history
    history.begin_cluster(1)
    timeline, clock = history.timeline(), history.clock()
    for (line, _), (addresses, data) in run.stores.items():
        stamp = history.stamp(timeline, line, name)
        launch.memory.store(addresses, data, Access(stamp, clock, ANY_LANE))
        clock.learn(stamp)


def _joined(accesses: list[_Rows]) -> _Rows:
    addresses, data = map(np.concatenate, zip(*accesses, strict=True))
    return addresses, data


def _distinct(addresses: Integers, data: Bytes) -> _Rows:
    addresses, firsts = np.unique(addresses, return_index=True)
    return addresses, data[firsts]


def _widened(addresses: Integers, data: Bytes) -> _Rows:
    """As fewer and longer rows, as far as each pair of them lie side by side."""
    while not addresses.size % 2 and all_set(addresses[1::2] - addresses[::2] == data.shape[1]):
        addresses, data = addresses[::2], data.reshape(addresses.size // 2, -1)
    return addresses, data


def _overlap(stores: Collection[_Rows]) -> bool:
    if not stores:
        return False
    starts = np.sort(np.concatenate([at for at, _ in stores]))
    stops = np.sort(np.concatenate([at + data.shape[1] for at, data in stores]))
    return any_set(stops[:-1] > starts[1:])
