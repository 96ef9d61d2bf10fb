"""A *passage* is some adjacent statements of one kind, which cost far less if run together.

It has no guards, and only its first statement may be a branch's target. It is only a short cut:
whenever it cannot do just what its statements would, it declines, and they run one by one.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from kcc.sim.ptx.chains import Chain
from kcc.sim.ptx.decoding import Step
from kcc.sim.ptx.lanewise import Stretch, mentions_in
from kcc.sim.ptx.warp import Lanes, Warp


class Passage(Protocol):
    steps: Sequence[Step]

    def try_run(self, warp: Warp, lanes: Lanes) -> bool: ...


_Kind = tuple[Callable[[Sequence[Step], Step], bool], Callable[[Sequence[Step]], Passage]]
"""Whether a statement may follow some others, and how to make a passage of them."""


def passages(steps: Sequence[Step], literals: Mapping[int, bytes]) -> dict[int, Passage]:
    """By the index of their first statements."""
    targets = {target for step in steps for target in step.targets}
    fragments = frozenset[int]().union(*(step.fragments for step in steps))
    stretch = partial(Stretch, mentions=mentions_in(steps), fragments=fragments, literals=literals)
    kinds: list[_Kind] = [
        (Stretch.takes, stretch),
        (Chain.takes, Chain),
    ]
    found, index = {}, 0
    while index < len(steps):
        taken: list[Step] = []
        for takes, make in kinds:
            for place in range(index, len(steps)):
                step = steps[place]
                if step.guard is not None or (taken and place in targets) or not takes(taken, step):
                    break
                taken.append(step)
            if taken:
                found[index] = make(taken)
                break
        index += len(taken) or 1
    return found
