"""A *passage* is some adjacent statements of one kind, which cost far less if run together.

It has no guards, and only its first statement may be a branch's target. It is only a short cut:
whenever it cannot do just what its statements would, it declines, and they run one by one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from kcc.sim.ptx.chains import Chain
from kcc.sim.ptx.decoding import Step
from kcc.sim.ptx.lanewise import Stretch, WholeStretch, mentions_in, operation_of
from kcc.sim.ptx.warp import Lanes, Warp


class Passage(Protocol):
    steps: Sequence[Step]

    def try_run(self, warp: Warp, lanes: Lanes) -> bool: ...


def passages(steps: Sequence[Step], literals: Mapping[int, bytes]) -> dict[int, list[Passage]]:
    """Those that begin at each index, in the order in which to try them."""
    fragments = frozenset[int]().union(*(step.fragments for step in steps))
    context = mentions_in(steps), fragments, literals
    found: dict[int, list[Passage]] = defaultdict(list)
    for index, taken in _runs(steps, WholeStretch.takes):
        if not all(map(operation_of, taken)):
            found[index].append(WholeStretch(taken, *context))
    for index, taken in _runs(steps, Stretch.takes):
        found[index].append(Stretch(taken, *context))
    for index, taken in _runs(steps, Chain.takes):
        found[index].append(Chain(taken))
    return dict(found)


def _runs(
    steps: Sequence[Step], takes: Callable[[Sequence[Step], Step], bool]
) -> Iterator[tuple[int, list[Step]]]:
    """Each with its first index. `takes` says whether a statement may follow some others."""
    targets, taken = {target for step in steps for target in step.targets}, list[Step]()
    for index, step in enumerate(steps):
        if taken and (index in targets or step.guard is not None or not takes(taken, step)):
            yield index - len(taken), taken
            taken = []
        if step.guard is None and takes(taken, step):
            taken.append(step)
    if taken:
        yield len(steps) - len(taken), taken
