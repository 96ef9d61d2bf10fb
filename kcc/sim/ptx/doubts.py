"""How undefined data flows through a stretch, worked out once for each way that it can enter.

A tile's rows beyond M or N hold undefined sums. They lie in the same lanes of the same registers on
every trip and in many warps, so a stretch can still run in batches, and look its doubts up.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from kcc.sim.ptx.knowledge import ALL
from kcc.sim.ptx.warp import Undefined, Warp, doubt_among, guarded


class Flow(NamedTuple):
    """One lanewise statement."""

    line: int
    destination: int
    sources: tuple[int, ...]
    selects: bool
    """Whether its last source chooses between the other two."""


class Doubts(NamedTuple):
    """What a stretch leaves in its outputs, in the lanes that ran it."""

    undefined: dict[int, Undefined]
    defined: frozenset[int]

    def apply(self, warp: Warp, lanes: int) -> None:
        warp.define(warp.undefined.keys() & self.defined, lanes)
        if lanes == ALL:
            warp.undefined.update(self.undefined)
        else:
            for register, doubt in self.undefined.items():
                warp.redefine(register, lanes, doubt)


def selected(
    undefined: dict[int, Undefined], sources: Sequence[int], lanes: int, flags: bytes, line: int
) -> Undefined | None:
    """Of a selection. Only the chosen side counts."""
    if not (doubt := doubt_among(undefined, sources, lanes, line)):
        return None
    (yes, no, flag), chosen = sources, guarded(lanes, flags, False).bits
    sides = ((yes, flag), chosen), ((no, flag), lanes & ~chosen)
    bits = sum(it.lanes for side in sides if (it := doubt_among(undefined, *side, line)))
    return Undefined(bits, doubt.origin) if bits else None


class Flows:
    """Those of one stretch."""

    def __init__(
        self, flows: Sequence[Flow], inputs: Collection[int], outputs: Collection[int]
    ) -> None:
        self._flows, self._inputs, self._outputs = flows, tuple(inputs), frozenset(outputs)
        flags = {each.sources[-1] for each in flows if each.selects}
        self._flags = tuple(flags - {each.destination for each in flows})
        """Those whose values are known before it runs."""

    def before(self, warp: Warp, lanes: int) -> Doubts | None:
        """None if they depend on a flag that the stretch itself works out."""
        doubts = tuple(map(warp.undefined.get, self._inputs))
        flags = tuple(map(warp.values.raw.__getitem__, self._flags))
        return _cached_follow(self, lanes, doubts, flags)

    def follow(
        self, lanes: int, doubts: tuple[Undefined | None, ...], flags: tuple[bytes, ...]
    ) -> Doubts | None:
        undefined = {at: it for at, it in zip(self._inputs, doubts, strict=True) if it}
        known = dict(zip(self._flags, flags, strict=True))
        for line, destination, sources, selects in self._flows:
            doubt = doubt_among(undefined, sources, lanes, line)
            if doubt and selects:
                if sources[-1] not in known:
                    return None
                doubt = selected(undefined, sources, lanes, known[sources[-1]], line)
            if doubt:
                undefined[destination] = doubt
            else:
                undefined.pop(destination, None)
        left = {each: undefined[each] for each in self._outputs if each in undefined}
        return Doubts(left, self._outputs.difference(left))


_cached_follow = lru_cache(1024)(Flows.follow)
