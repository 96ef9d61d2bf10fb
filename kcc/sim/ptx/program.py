"""One PTX kernel: its limits, its decoded statements, and the loop that runs them.

Where a warp diverges, each side runs in turn up to the branch's immediate post-dominator.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from kcc.errors import LaunchError
from kcc.sim.launch import Configuration, Launch, Pause
from kcc.sim.listing import Listing, Statement, unsupported
from kcc.sim.ptx import (
    arithmetic,
    collectives,
    launch_control,
    mbarrier,
    memory,
    mma,
    tcgen05,
    tensor_memory,
    tma,
    wgmma,
)
from kcc.sim.ptx.decoding import DecodeError, Execute, Operands, RegisterFile, Step, Table
from kcc.sim.ptx.hoisting import hoisted
from kcc.sim.ptx.knowledge import ALL
from kcc.sim.ptx.passages import Passage, passages
from kcc.sim.ptx.repeats import Repeats
from kcc.sim.ptx.searches import Search, searches
from kcc.sim.ptx.spins import without_spins
from kcc.sim.ptx.syntax import Entry, Instruction, Variable, parse
from kcc.sim.ptx.warp import (
    EVERY_LANE,
    RESERVED_SHARED_BYTES,
    WARP_SIZE,
    Cluster,
    Lanes,
    Warp,
    Workgroup,
    guarded,
)


class _Architecture(NamedTuple):
    """Limits are from CUDA's programming guide, "Technical Specifications"."""

    tables: tuple[Table, ...]
    shared_bytes_per_unit: int
    threads_per_workgroup: int = 1024
    threads_per_unit: int = 2048
    workgroups_per_unit: int = 32
    registers_per_unit: int = 65536
    workgroups_per_cluster: int = 8
    """More than 8 is not portable, and a loader must ask the driver to allow it."""
    fences_reads: bool = False
    """Whether TMA may overwrite what lanes have read only after a proxy fence. CUTLASS has one in
    sm120_mma_tma.hpp, where ptxas lets an arrive follow an `ldmatrix` that is still in flight."""


_AMPERE = arithmetic.TABLE, memory.TABLE, collectives.TABLE, mma.TABLE
_ADA = *_AMPERE, mma.FP8_TABLE
_WITH_TMA = *_ADA, mbarrier.TABLE, tma.TABLE
_TENSOR_MEMORY = tensor_memory.TABLE, tcgen05.TABLE
_BLACKWELL = *_WITH_TMA, *_TENSOR_MEMORY, tma.BLACKWELL_TABLE, launch_control.TABLE
_SMALL = _Architecture(
    _ADA, 100 * 1024, threads_per_unit=1536, workgroups_per_unit=24, workgroups_per_cluster=1
)
_ARCHITECTURES = {
    "sm_80": _Architecture(_AMPERE, 164 * 1024, workgroups_per_cluster=1),
    "sm_86": _SMALL._replace(tables=_AMPERE, workgroups_per_unit=16),
    "sm_89": _SMALL,
    "sm_90a": _Architecture((*_WITH_TMA, wgmma.TABLE), 228 * 1024),
    **dict.fromkeys(
        ("sm_100a", "sm_100f"), _Architecture(_BLACKWELL, 228 * 1024, workgroups_per_cluster=16)
    ),
    **dict.fromkeys(
        ("sm_120a", "sm_121a"),
        _SMALL._replace(tables=(*_WITH_TMA, mma.SCALED_TABLE), fences_reads=True),
    ),
}

_REGISTER_GRANULE = 8  # for each thread; cuda_occupancy.h
_SHARED_GRANULE_BYTES = 128
_TIMELINES_PER_WARP, _TIMELINES_PER_WORKGROUP, _SPARE_TIMELINES = 9, 96, 256


def load(assembly: str, target: str) -> dict[str, "Program"]:
    return {name: Program(entry, _ARCHITECTURES[target]) for name, entry in parse(assembly).items()}


class Program:
    def __init__(self, entry: Entry, architecture: _Architecture) -> None:
        self._entry, self._architecture = entry, architecture
        self.argument_sizes = [parameter.size_bytes for parameter in entry.parameters]
        self._parameter_offsets, _ = _lay_out(entry.parameters)
        static_first = sorted(entry.shared, key=lambda variable: not variable.size_bytes)
        shared_offsets, self._static_shared_bytes = _lay_out(static_first)
        self._file = RegisterFile(self._parameter_offsets, shared_offsets)

    @cached_property
    def listing(self) -> Listing:
        statements = []
        for index, (source, step) in enumerate(
            zip(self._entry.instructions, self._steps, strict=True)
        ):
            falls_through = step.execute or source.guard
            successors = (index + 1,) * bool(falls_through) + step.targets
            is_matrix = ".mma" in source.form or source.form.startswith("mma.")
            statements.append(
                Statement(source.line, source.text, source.form, successors, is_matrix)
            )
        return Listing(statements)

    def admit(self, configuration: Configuration) -> int:
        limits, given = self._architecture, self._entry.directives
        threads, size = configuration.threads, configuration.cluster_size
        shared_bytes = self._static_shared_bytes + configuration.dynamic_shared_bytes
        registers = _round_up(configuration.registers, _REGISTER_GRANULE)
        registers *= _round_up(threads, WARP_SIZE)
        most_threads = math.prod(given.get("maxntid", [limits.threads_per_workgroup]))
        most_size = min([limits.workgroups_per_cluster, *given.get("maxclusterrank", ())])
        most_shared = limits.shared_bytes_per_unit - RESERVED_SHARED_BYTES
        for what, value, least, most in (
            ("threads in a workgroup", threads, 1, min(most_threads, limits.threads_per_workgroup)),
            ("workgroups in a cluster", size, 1, most_size),
            ("bytes of shared memory", shared_bytes, 0, most_shared),
            ("registers in a workgroup", registers, 0, limits.registers_per_unit),
        ):
            if not least <= value <= most:
                raise LaunchError(f"{value} {what}: there must be {least} to {most}")
        for name, value in ("reqntid", threads), ("reqnctapercluster", size):
            if (*given.get(name, [value]), 1, 1)[:3] != (value, 1, 1):
                raise LaunchError(f"the kernel's .{name} is {given[name]}, but it is given {value}")
        allocated_bytes = _round_up(shared_bytes + RESERVED_SHARED_BYTES, _SHARED_GRANULE_BYTES)
        return min(
            limits.workgroups_per_unit,
            limits.threads_per_unit // _round_up(threads, WARP_SIZE),
            limits.shared_bytes_per_unit // allocated_bytes,
            limits.registers_per_unit // max(registers, 1),
        )

    def run(self, launch: Launch, workgroups: Sequence[tuple[int, int, int]]) -> None:
        if not self._steps:
            return
        if launch.skips_repeats:
            self._repeats.run(launch, workgroups[0], partial(self._run_cluster, workgroups))
        else:
            self._run_cluster(workgroups, launch)

    def _run_cluster(self, workgroups: Sequence[tuple[int, int, int]], launch: Launch) -> None:
        configuration = launch.configuration
        firsts = range(0, configuration.threads, WARP_SIZE)
        timelines = self._timelines_per_warp * len(firsts) + _TIMELINES_PER_WORKGROUP
        launch.history.begin_cluster(timelines * len(workgroups) + _SPARE_TIMELINES)
        parameters = b""
        for offset, value in zip(self._parameter_offsets.values(), launch.arguments, strict=True):
            parameters = parameters.ljust(offset, b"\0") + value
        first_line = self._entry.instructions[0].line
        cluster = Cluster(launch, parameters, first_line, self._has_tensor_fences)
        shared_bytes = self._static_shared_bytes + configuration.dynamic_shared_bytes
        for position in workgroups:
            workgroup = Workgroup(cluster, position, shared_bytes, self._architecture.fences_reads)
            cluster.workgroups.append(workgroup)
            for first in firsts:
                running = ALL >> max(first + WARP_SIZE - configuration.threads, 0)
                workgroup.warps.append(Warp(workgroup, running, self._registers(configuration)))
                self._file.reset(workgroup.warps[-1])
        launch.interleave(
            self._run(warp, EVERY_LANE.among(warp.running), 0, len(self._steps))
            for workgroup in cluster.workgroups
            for warp in workgroup.warps
        )
        for passage, count in cluster.passages.items():
            for index in self._spans[passage]:
                launch.executions[index] += count
        for workgroup in cluster.workgroups:
            at_exit = launch.history.clock()
            for warp in workgroup.warps:
                at_exit.join(warp.knowledge.release(ALL))
            workgroup.shared.release(at_exit)
            for barrier in workgroup.mbarriers.values():
                barrier.retire(at_exit, "a workgroup may exit")
            wgmma.check_warpgroups(workgroup)
        for workgroup in cluster.workgroups:
            tensor_memory.check_exit(workgroup)
        cluster.dissolve()

    def _run(self, warp: Warp, lanes: Lanes, index: int, join: int) -> Iterator[Pause]:
        """Run `lanes` from the statement at `index` until they reach `join`."""
        steps, executions, end = self._steps, warp.launch.executions, len(self._steps)
        ways, completed = self._ways, warp.cluster.passages
        raw, undefined, held = warp.values.raw, warp.undefined, warp.held
        while index != join and index != end:
            first = index
            for passage, stop in ways[index]:
                if not index < join < stop and passage.try_run(warp, lanes):
                    completed[passage] += 1
                    index = stop
                    break
            if index != first:
                continue
            step = steps[index]
            warp.line, active = step.line, lanes
            executions[index] += 1
            if (guard := step.guard) is not None:
                if guard in undefined:
                    warp.defined_bytes(guard, lanes, "a branch or a guard")
                active = guarded(lanes.bits, raw[guard], step.negated)
            if not active.bits:
                index += 1
            elif step.execute:
                if held and not held.isdisjoint(step.registers):
                    wgmma.reclaim(warp, step.registers)
                warp.since_wgmma_fence.add(step)
                if (pauses := step.execute(warp, active)) is not None:
                    yield from pauses
                index += 1
            else:
                target = step.targets[0] if step.selector is None else _target(warp, active, step)
                if target <= index:
                    search = self._searches.get(index) if active.bits == lanes.bits else None
                    if search and (trips := search.go_on(warp, lanes)):
                        for each in range(target, index):
                            executions[each] += trips
                        executions[index] += trips - 1  # The last trip is still at its branch.
                        yield Pause(step.line, warp.name, trips=trips)
                        continue
                    yield Pause(step.line, warp.name)
                if active.bits == lanes.bits:
                    index = target
                    continue
                meeting = self._post_dominators[index]
                if target != meeting or target == end:  # Often one side only skips the other.
                    yield from self._run(warp, active, target, meeting)
                yield from self._run(warp, lanes.among(~active.bits), index + 1, meeting)
                lanes, index = lanes.among(warp.running), meeting
                if not lanes.bits:
                    return
        if index == end:
            warp.running &= ~lanes.bits

    def _registers(self, configuration: Configuration) -> int:
        """Those of a thread at launch. Bare text is taken to have as many as its bounds allow."""
        if configuration.registers:
            return _round_up(configuration.registers, _REGISTER_GRANULE)
        given = self._entry.directives
        threads = configuration.threads * math.prod(given.get("minnctapersm", ()))
        most = min(self._architecture.registers_per_unit // threads, *given.get("maxnreg", [256]))
        return most - most % _REGISTER_GRANULE

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats(self._entry)

    @cached_property
    def _timelines_per_warp(self) -> int:
        """Any lane may scatter rows of its own, which takes two queues."""
        scatters = any("scatter4" in each.form for each in self._entry.instructions)
        return _TIMELINES_PER_WARP + 2 * WARP_SIZE * scatters

    @cached_property
    def _has_tensor_fences(self) -> bool:
        return any(each.form.startswith("tcgen05.fence") for each in self._entry.instructions)

    @cached_property
    def _steps(self) -> list[Step]:
        steps = []
        for instruction in self._entry.instructions:
            try:
                steps.append(self._decode(instruction))
            except DecodeError as error:
                raise unsupported(instruction.line, instruction.text, str(error)) from None
        return without_spins(hoisted(steps))

    @cached_property
    def _passages(self) -> dict[int, list[Passage]]:
        return passages(self._steps, self._file.literals)

    @cached_property
    def _searches(self) -> dict[int, Search]:
        return searches(self._steps, self._passages)

    @cached_property
    def _spans(self) -> dict[Passage, range]:
        found = self._passages.items()
        return {it: range(first, first + len(it.steps)) for first, some in found for it in some}

    @cached_property
    def _ways(self) -> list[list[tuple[Passage, int]]]:
        """For each statement, the passages that it begins, and the indices at which they stop."""
        begun = (self._passages.get(index, ()) for index in range(len(self._steps)))
        return [[(each, self._spans[each].stop) for each in some] for some in begun]

    def _decode(self, instruction: Instruction) -> Step:
        operands, guard = Operands(instruction, self._file), instruction.guard or ""
        predicate = operands.register(guard.lstrip("!"), "pred") if guard else None
        execute = selector = None
        targets: tuple[int, ...] = ()
        if instruction.form in ("bra", "bra.uni"):
            targets = (operands.label(operands.take()),)
        elif instruction.form in ("brx.idx", "brx.idx.uni"):
            selector, targets = operands.source("u32"), operands.labels()
        elif instruction.form in ("ret", "exit"):
            targets = (len(self._entry.instructions),)
        else:
            builder, groups = _find_builder(self._architecture.tables, instruction.form)
            execute = builder(operands, *groups)
        if operands.remaining:
            raise DecodeError("too many operands")
        registers = frozenset(operands.touched - operands.fragments), operands.fragments
        negated = guard.startswith("!")
        return Step(instruction.line, predicate, negated, *registers, execute, targets, selector)

    @cached_property
    def _post_dominators(self) -> list[int]:
        """For each statement, the first that all paths from it to the end must pass."""
        statements, end = self.listing.statements, len(self._steps)
        everything = (2 << end) - 1
        passed = [everything] * end + [1 << end]  # sets of statements, as bits
        changed = True
        while changed:
            changed = False
            for index in reversed(range(end)):
                common = everything
                for successor in statements[index].successors:
                    common &= passed[successor]
                changed |= passed[index] != common | 1 << index
                passed[index] = common | 1 << index
        # A statement's set is its own bit and the set of its immediate post-dominator.
        owners = {members: index for index, members in enumerate(passed)}
        return [owners.get(passed[index] ^ 1 << index, end) for index in range(end)]


@cache
def _find_builder(
    tables: tuple[Table, ...], form: str
) -> tuple[Callable[..., Execute], tuple[str | None, ...]]:
    for table in tables:
        for pattern, builder in table.rows:
            if found := pattern.fullmatch(form):
                return builder, found.groups()
    raise DecodeError("unknown instruction or modifier")


def _target(warp: Warp, lanes: Lanes, step: Step) -> int:
    assert step.selector is not None
    choice = warp.uniform(step.selector, lanes)
    if choice >= len(step.targets):
        raise warp.hazard(f"a table of {len(step.targets)} branches has no entry {choice}")
    return step.targets[choice]


def _round_up(value: int, granule: int) -> int:
    return -(-value // granule) * granule


def _lay_out(variables: Sequence[Variable]) -> tuple[dict[str, int], int]:
    offsets, size_bytes = {}, 0
    for variable in variables:
        offsets[variable.name] = _round_up(size_bytes, variable.alignment_bytes)
        size_bytes = offsets[variable.name] + variable.size_bytes
    return offsets, size_bytes
