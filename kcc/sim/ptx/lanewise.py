"""Arithmetic in which each lane minds only its own registers, and how it is run in batches.

Most statements are of this kind, and a NumPy call costs much the same for one register as for
many. So in a *stretch* of such statements, those that apply the same function and do not depend on
each other make one call:

    add %r1, %r0, 2;  cvt %rd1, %r1;  add %r2, %r0, 4;  cvt %rd2, %r2      two calls, not four

Integer arithmetic is mostly on addresses, which recur in each warp, trip and workgroup. So its
results are cached, for each batch and for the whole stretch, and it seldom reaches NumPy at all.
Nor is a warp given the stretch's *temporaries*: the registers that no other statement names.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from kcc.sim.ptx import wgmma
from kcc.sim.ptx.decoding import Step
from kcc.sim.ptx.doubts import Flow, Flows, selected
from kcc.sim.ptx.knowledge import ALL
from kcc.sim.ptx.registers import TYPES, Values, bits_of, reader, splitter
from kcc.sim.ptx.warp import Lanes, Undefined, Warp, merged

_Compute = Callable[[tuple[bytes, ...]], Sequence[bytes]]
"""From the bytes of the first sources, then of the second and so on, to those of the results."""

_CACHED_RESULTS = 2048
"""For each function and size of batch."""
_CACHED_STRETCHES = 16384
"""Among all kernels."""
_CACHED_DATA, _LEAST_CACHED_CALLS = 64, 6
"""Data seldom recurs, but all the warps beyond the end of a row compute on the same zeros."""


def same(value: Values) -> Values:
    return value


@dataclass(frozen=True, slots=True)
class Lanewise:
    """An `Execute` that applies a function, and converts what it returns to the result's type."""

    function: Callable[..., Any]
    kinds: tuple[str, ...]
    """Of the result, and then of each source."""
    destination: int
    sources: tuple[int, ...]

    def __call__(self, warp: Warp, lanes: Lanes) -> None:
        raw, doubt = warp.values.raw, self.doubt(warp, lanes)
        (value,) = _computer(self.function, self.kinds, 1)(tuple([raw[it] for it in self.sources]))
        warp.write_bytes(self.destination, value, lanes.bits, doubt)

    def doubt(self, warp: Warp, lanes: Lanes) -> Undefined | None:
        return warp.doubt(self.sources, lanes.bits)


class Selection(Lanewise):
    """Its last source chooses between the other two."""

    def doubt(self, warp: Warp, lanes: Lanes) -> Undefined | None:
        flags = warp.values.raw[self.sources[-1]]
        return selected(warp.undefined, self.sources, lanes.bits, flags, warp.line)


@dataclass(frozen=True, slots=True)
class Composite:
    """An `Execute` that some operations can stand for, if all lanes run it on defined data."""

    execute: Callable[[Warp, Lanes], None]
    operations: tuple[Lanewise, ...]
    """Their functions may move values among the 32 lanes of a register."""

    def __call__(self, warp: Warp, lanes: Lanes) -> None:
        self.execute(warp, lanes)


def operation_of(step: Step) -> Lanewise | None:
    """What a statement does, if it can be part of a stretch."""
    return step.execute if step.guard is None and isinstance(step.execute, Lanewise) else None


class _Call(NamedTuple):
    sources: Callable[[Any], tuple[bytes, ...]]
    compute: _Compute
    destinations: tuple[int, ...]


class _Part:
    """Some of a stretch, whose results are cached as a whole."""

    def __init__(
        self,
        operations: Sequence[Lanewise],
        calls: Sequence[_Call],
        kept: Collection[int],
        literals: Mapping[int, bytes],
    ) -> None:
        inputs, outputs = _inputs_and_outputs(operations)
        self._calls = calls
        self._literals = {each: literals[each] for each in inputs if each in literals}
        self._sources = [each for each in inputs if each not in literals]
        self._destinations = [each for each in outputs if each in kept]
        self.sources = reader(self._sources)

    def compute(self, *values: bytes) -> dict[int, bytes]:
        raw = self._literals | dict(zip(self._sources, values, strict=True))
        _run(self._calls, raw)
        return {each: raw[each] for each in self._destinations}


_cached_addressing = lru_cache(_CACHED_STRETCHES)(_Part.compute)
_cached_data = lru_cache(_CACHED_DATA)(_Part.compute)


class _Plan(NamedTuple):
    addressing: _Part | None
    data: _Part | None
    calls: Sequence[_Call]
    """In place of `data`, if it is too short to be worth a look in the cache."""


class Stretch:
    """A passage of lanewise statements.

    `mentions` counts the statements of the whole kernel that name each register, and `fragments`
    are those that any wgmma may hold.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        mentions: Counter[int],
        fragments: frozenset[int],
        literals: Mapping[int, bytes],
    ) -> None:
        self.steps = steps
        ours = Counter(register for step in steps for register in step.registers)
        self.registers = fragments.intersection(ours)
        """Only those that matter to a wgmma."""
        self._operations = [each for step in steps for each in _operations_of(step)]
        inputs, outputs = _inputs_and_outputs(self._operations)
        self.inputs = inputs - literals.keys()
        # An input that is also written carries a value from one trip to the next.
        self.outputs = {it for it in outputs if it in inputs or mentions[it] > ours[it]}
        self._lasting = tuple(self.inputs | self.outputs)
        self._old_values = reader(tuple(self.outputs))
        self._literals = literals
        self._plan: _Plan | None = None

    @staticmethod
    def takes(steps: Sequence[Step], step: Step) -> bool:
        return isinstance(step.execute, Lanewise)

    def try_run(self, warp: Warp, lanes: Lanes) -> bool:
        """False if its steps must run one by one, to follow undefined data or report a hazard."""
        raw, bits = warp.values.raw, lanes.bits
        if self.registers:
            if not wgmma.try_reclaim(warp, self.registers):
                return False
            warp.since_wgmma_fence.add(self)
        if not warp.undefined.keys().isdisjoint(self._lasting) and not self._pass_doubts(
            warp, bits
        ):
            return False
        # Lanes that are off compute too, and are then put back.
        before = () if bits == ALL else zip(self.outputs, self._old_values(raw), strict=True)
        addressing, data, calls = self._plan or self._make_plan()
        if addressing:
            raw.update(_cached_addressing(addressing, *addressing.sources(raw)))
        if data:
            raw.update(_cached_data(data, *data.sources(raw)))
        elif calls:
            _run(calls, raw)
        for register, old in before:
            if (new := raw[register]) != old:
                raw[register] = merged(new, old, bits)
        return True

    def _pass_doubts(self, warp: Warp, lanes: int) -> bool:
        undefined = warp.undefined.keys()
        if lanes != ALL and not warp.doubt(self._lasting, lanes):
            return True  # Only the lanes that are off have any.
        if undefined.isdisjoint(self.inputs):
            warp.define(undefined & self.outputs, lanes)
        elif doubts := self._flows.before(warp, lanes):
            doubts.apply(warp, lanes)
        else:
            return False
        return True

    @cached_property
    def _flows(self) -> Flows:
        flows = [
            Flow(step.line, it.destination, it.sources, isinstance(it, Selection))
            for step, it in zip(self.steps, self._operations, strict=True)
        ]
        return Flows(flows, self.inputs, self.outputs)

    def _make_plan(self) -> _Plan:
        """Many stretches never run, so this waits until one does."""
        cached, others = _separate(self._operations, self._literals)
        part, calls = partial(_Part, kept=self.outputs, literals=self._literals), _calls(others)
        addressing = part(cached, _calls(cached)) if cached else None
        data = part(others, calls) if len(calls) >= _LEAST_CACHED_CALLS else None
        self._plan = _Plan(addressing, data, calls)
        return self._plan


class WholeStretch(Stretch):
    """One that runs on through composite statements, and so may span several of the others."""

    @staticmethod
    def takes(steps: Sequence[Step], step: Step) -> bool:
        return isinstance(step.execute, Lanewise | Composite)

    def try_run(self, warp: Warp, lanes: Lanes) -> bool:
        is_whole = lanes.bits == ALL and warp.undefined.keys().isdisjoint(self.inputs)
        return is_whole and super().try_run(warp, lanes)


def _operations_of(step: Step) -> Sequence[Lanewise]:
    assert isinstance(step.execute, Lanewise | Composite)
    return step.execute.operations if isinstance(step.execute, Composite) else (step.execute,)


def mentions_in(steps: Sequence[Step]) -> Counter[int]:
    return Counter(each for step in steps for each in (*step.registers, *step.fragments))


def _inputs_and_outputs(operations: Sequence[Lanewise]) -> tuple[set[int], set[int]]:
    inputs: set[int] = set()
    outputs: set[int] = set()
    for operation in operations:
        inputs.update([each for each in operation.sources if each not in outputs])
        outputs.add(operation.destination)
    return inputs, outputs


def _separate(
    operations: Sequence[Lanewise], literals: Collection[int]
) -> tuple[list[Lanewise], list[Lanewise]]:
    """Those that look like arithmetic on addresses, and the rest. Neither depends on the other.

    Operations are *related* if one writes a register that the other touches. A family with a float
    in it, or that only moves variables, is taken to carry data, which would only miss in a cache.
    """
    family = {each.destination: [each.destination] for each in operations}
    for operation in operations:
        for source in operation.sources:
            ours, theirs = family[operation.destination], family.get(source)
            if theirs and theirs is not ours:
                smaller, larger = sorted((ours, theirs), key=len)
                larger += smaller
                family.update(dict.fromkeys(smaller, larger))
    hints = (it for it in operations if it.function is not same or it.sources[0] in literals)
    heads = {family[it.destination][0] for it in hints}
    heads -= {family[it.destination][0] for it in operations if _has_floats(it.kinds)}
    return (
        [each for each in operations if family[each.destination][0] in heads],
        [each for each in operations if family[each.destination][0] not in heads],
    )


@cache
def _has_floats(kinds: tuple[str, ...]) -> bool:
    return any("f" in kind for kind in kinds)


def _batches(operations: Sequence[Lanewise]) -> list[list[Lanewise]]:
    """Put each operation in the first batch of its like that comes late enough.

    A batch reads all its sources before it writes. So an operation must come after the batches that
    write its registers, and not before one that reads its destination.
    """
    batches: list[list[Lanewise]] = []
    alike: dict[object, list[int]] = {}
    writer: dict[int, int] = {}
    last_reader: dict[int, int] = {}
    for operation in operations:
        destination, sources = operation.destination, operation.sources
        earliest = 1 + max([writer.get(each, -1) for each in (destination, *sources)])
        earliest = max(earliest, last_reader.get(destination, 0))
        places = alike.setdefault((operation.function, operation.kinds), [])
        if not places or places[-1] < earliest:
            places.append(len(batches))
            batches.append([])
        place = places[bisect_left(places, earliest)]
        batches[place].append(operation)
        writer[destination] = place
        for each in sources:
            last_reader[each] = max(place, last_reader.get(each, 0))
    return batches


def _run(calls: Sequence[_Call], raw: dict[int, bytes]) -> None:
    for sources, compute, destinations in calls:
        if len(destinations) == 1:
            (raw[destinations[0]],) = compute(sources(raw))
        else:
            raw.update(zip(destinations, compute(sources(raw)), strict=True))


def _calls(operations: Sequence[Lanewise]) -> list[_Call]:
    return [_call(batch) for batch in _batches(operations)]


def _call(batch: Sequence[Lanewise]) -> _Call:
    columns = zip(*[each.sources for each in batch], strict=True)
    sources = reader([register for column in columns for register in column])
    compute = _computer(batch[0].function, batch[0].kinds, len(batch))
    return _Call(sources, compute, tuple([each.destination for each in batch]))


@cache
def _computer(function: Callable[..., Any], kinds: tuple[str, ...], count: int) -> _Compute:
    """For a batch of `count` statements."""
    result, *dtypes = (TYPES[kind.removesuffix("x2")] for kind in kinds)
    if function is same and result == dtypes[0]:
        return tuple
    split, join, view = splitter(count, bits_of(kinds[0])).unpack, b"".join, np.frombuffer
    columns = [(slice(at * count, (at + 1) * count), dtype) for at, dtype in enumerate(dtypes)]

    def compute(sources: tuple[bytes, ...]) -> Sequence[bytes]:
        if count == 1:
            return (function(*map(view, sources, dtypes)).astype(result, copy=False).tobytes(),)
        operands = [view(join(sources[column]), dtype) for column, dtype in columns]
        return split(function(*operands).astype(result, copy=False).tobytes())

    if not _has_floats(kinds):
        return lru_cache(-(-_CACHED_RESULTS // count))(compute)
    return lru_cache(_CACHED_DATA)(compute) if count == 1 else compute
