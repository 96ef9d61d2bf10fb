"""A `try_wait` fails once wherever it might, to show that it is in a loop. Often the text shows it:

    WAIT:  mbarrier.try_wait.parity %p0, [%r0], %r1;  not.pred %p1, %p0;  @%p1 bra WAIT;

A trip that fails comes back, and leaves nothing that the next trip does not replace. So a try in
such a loop blocks at once, as its second would.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace

from kcc.sim.ptx.decoding import Step
from kcc.sim.ptx.lanewise import operation_of
from kcc.sim.ptx.mbarrier import TryWait


def without_spins(steps: Sequence[Step]) -> list[Step]:
    found, targets = list(steps), {target for step in steps for target in step.targets}
    for index, step in enumerate(steps):
        if isinstance(wait := step.execute, TryWait) and _spins(steps, index, wait.done, targets):
            found[index] = replace(step, execute=replace(wait, blocks=True))
    return found


def _spins(steps: Sequence[Step], index: int, done: int, targets: set[int]) -> bool:
    on_failure, place = {done: False}, min(index + 1, len(steps) - 1)
    negation = operation_of(steps[place])
    if negation and (negation.function, negation.sources) == (operator.invert, (done,)):
        on_failure[negation.destination], place = True, min(place + 1, len(steps) - 1)
    branch = steps[place]
    if steps[index].guard is not None or branch.guard is None or len(branch.targets) != 1:
        return False
    if on_failure.get(branch.guard) != (not branch.negated) or (head := branch.targets[0]) > index:
        return False
    if branch.selector is not None or not targets.isdisjoint(range(head + 1, place + 1)):
        return False
    # Each trip makes the same try, if none reads what an earlier one wrote.
    operations = list(filter(None, map(operation_of, steps[head:index])))
    written = {*on_failure, *(each.destination for each in operations)}
    is_fresh = all(written.isdisjoint(each.sources) for each in operations)
    return len(operations) == index - head and is_fresh
