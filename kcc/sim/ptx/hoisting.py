"""Gather a basic block's lanewise statements into as few stretches as their registers allow.

A stretch costs much the same however long it is, and compilers scatter addresses among accesses:

    add %rd1, %rd0, 4;  ld %r1, [%rd1];  add %rd2, %rd0, 8;  ld %r2, [%rd2]      two stretches
    add %rd1, %rd0, 4;  add %rd2, %rd0, 8;  ld %r1, [%rd1];  ld %r2, [%rd2]      one

Likewise a stretch that only converts what was just loaded *sinks* into the next.

Such a statement touches nothing but registers, so no check can tell when it ran. The one
exception is the check on a wgmma's fragments, and so a statement that names any of those stays.
All the statements of a block run equally often, and its branch stays last, so counts and targets
that go by index still hold.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from kcc.sim.ptx.decoding import Step
from kcc.sim.ptx.lanewise import Composite, Lanewise, operation_of
from kcc.sim.ptx.memory import Load


def hoisted(steps: Sequence[Step]) -> list[Step]:
    fragments = frozenset[int]().union(*(step.fragments for step in steps))
    edges = {0, len(steps)}
    for index, step in enumerate(steps):
        if step.targets:
            edges.update((index + 1, *step.targets))
    blocks = (steps[start:stop] for start, stop in pairwise(sorted(edges)))
    return [
        step for block in blocks for step in _sunk(_hoist_in_block(block, fragments), fragments)
    ]


def _hoist_in_block(block: Sequence[Step], fragments: frozenset[int]) -> Iterator[Step]:
    """A statement's *place* is the number of fixed ones, which are not lanewise, before it."""
    fixed: list[Step] = []
    stretches: dict[int, list[Step]] = {}
    places: list[int] = []  # of the stretches, in order
    # For each register, the first place at which it may be read, and written.
    readable: dict[int, int] = {}
    writable: dict[int, int] = {}
    for step in block:
        if (operation := operation_of(step)) is None:
            fixed.append(step)
            for register in step.registers:
                readable[register] = writable[register] = len(fixed)
            continue
        earliest = len(fixed)
        if fragments.isdisjoint(step.registers):
            sources = [readable.get(each, 0) for each in operation.sources]
            earliest = max(writable.get(operation.destination, 0), *sources)
        if not places or places[-1] < earliest:
            places.append(len(fixed))
        place = places[bisect_left(places, earliest)]
        stretches.setdefault(place, []).append(step)
        readable[operation.destination] = place
        for register in step.registers:
            writable[register] = max(place, writable.get(register, 0))
    for place in range(len(fixed) + 1):
        yield from stretches.get(place, ())
        yield from fixed[place : place + 1]


def _sunk(block: Iterable[Step], fragments: frozenset[int]) -> Iterator[Step]:
    """Let loads pass the arithmetic before them, if more follows and they name none of it."""
    groups = [list(steps) for _, steps in groupby(block, _is_arithmetic)]
    waiting: list[Step] = []
    named: set[int] = set()
    for group in groups:
        registers = {each for step in group for each in step.registers}
        if _is_arithmetic(group[0]):
            waiting += group
            named |= registers
            continue
        are_loads = group is not groups[-1] and all(isinstance(it.execute, Load) for it in group)
        if not (are_loads and named.isdisjoint(registers) and named.isdisjoint(fragments)):
            yield from waiting
            waiting, named = [], set()
        yield from group
    yield from waiting


def _is_arithmetic(step: Step) -> bool:
    return step.guard is None and isinstance(step.execute, Lanewise | Composite)
