"""What an instruction set gives the simulator (a `Program`), and what it gets (a `Launch`).

Clusters run one after another. Within one, each warp is a generator, and `Launch.interleave` takes
turns among them in an order drawn from a seed.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kcc.sim.global_memory import GlobalMemory
from kcc.sim.listing import Listing
from kcc.sim.order import History, Integers
from kcc.sim.pending import Pending

_LOOP_TRIPS_IN_A_TURN = 16


@dataclass(frozen=True)
class Configuration:
    """How a kernel is launched, apart from its grid and arguments."""

    threads: int
    cluster_size: int = 1
    dynamic_shared_bytes: int = 0
    starts_early: bool = False
    registers: int = 0
    """For each thread, as the assembler reported; 0 if unknown."""


@dataclass(slots=True)
class Pause:
    """What a warp yields: at a wait, and with no `until` at each backward branch that it takes."""

    line: int
    warp: str
    until: Callable[[], bool] | None = None
    reason: Callable[[], str] = str
    """What it waits for, should that never come."""
    trips: int = 1
    """With no `until`, the backward branches that it stands for."""


@dataclass
class Launch:
    configuration: Configuration
    grid: tuple[int, int, int]
    arguments: Sequence[bytes]
    history: History
    memory: GlobalMemory
    order: random.Random
    trip_limit: int
    """A warp that takes more backward branches than this is held never to end."""
    executions: list[int]
    """By index in the listing."""
    pending: Pending
    bank_conflicts: Counter[int] = field(default_factory=Counter)
    """By line."""
    skips_repeats: bool = False
    """Whether a workgroup may be spared, if one that was given just the same has already run."""
    repeated_executions: Integers | int = 0
    """With `skips_repeats`, those of workgroups that might repeat, which `executions` lacks."""

    def interleave(self, warps: Iterable[Iterator[Pause]]) -> None:
        """Run a cluster's warps to their ends."""
        paused = dict.fromkeys(warps, Pause(0, ""))
        trips = dict.fromkeys(paused, 0)
        while paused:
            stuck = True
            for warp in self.order.sample(list(paused), len(paused)):
                turn_ends = trips[warp] + _LOOP_TRIPS_IN_A_TURN
                pause: Pause | None = paused[warp]
                while pause and trips[warp] < turn_ends and (pause.until is None or pause.until()):
                    stuck = False
                    pause = next(warp, None)
                    if pause and pause.until is None:
                        trips[warp] += pause.trips
                if pause is None:
                    del paused[warp]
                    continue
                paused[warp] = pause
                if trips[warp] > self.trip_limit:
                    problem = f"the kernel does not end after {self.trip_limit} trips of its loops"
                    raise self.history.hazard(problem, (pause.line, pause.warp))
            if stuck:
                # One warp speaks for all that wait at the same line for the same thing.
                waits = {(each.line, each.reason()): each for each in reversed(paused.values())}
                sites = ((line, f"{it.warp} waits for {why}") for (line, why), it in waits.items())
                raise self.history.hazard("deadlock: no warp can go on", *sorted(sites))


class Program(Protocol):
    """One decoded kernel."""

    @property
    def listing(self) -> Listing: ...

    @property
    def argument_sizes(self) -> Sequence[int]:
        """In bytes."""

    def admit(self, configuration: Configuration) -> int:
        """Return how many workgroups fit on a unit, or raise `LaunchError` as a driver would."""

    def run(self, launch: Launch, workgroups: Sequence[tuple[int, int, int]]) -> None:
        """Run one cluster: call `launch.history.begin_cluster`, then `launch.interleave`."""
