"""Verify many artifacts: each distinct one once, on several cores, and not if it passed before.

Each case is a task of its own, so that even one artifact keeps every core busy. A case's result
depends on nothing but the case, and so the reports do not depend on the number of workers.
"""

import os
import platform
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from kcc.runtime.artifact import Artifact
from kcc.runtime.store import digest_of
from kcc.verification.cases import CHOSEN_EFFORT, Case, Shape, Tiling, in_whole_words
from kcc.verification.report import DeviceName, Outcome, Report
from kcc.verification.runner import collect, plan_cases, run_case
from kcc.verification.workers import in_workers

_Outcomes = Generator[Outcome, None, None]

_MOST_DEFAULT_WORKERS = 8
"""One may take half a gigabyte, and a machine with many cores may be short of memory."""


class Passes(Protocol):
    """Where passes are remembered. Both the inputs and the result are JSON."""

    def find(self, inputs: Mapping[str, Any]) -> Any: ...

    def add(self, inputs: Mapping[str, Any], result: object) -> None: ...


class _Task(NamedTuple):
    artifact: Artifact
    case: Case
    device: DeviceName
    units: int


@dataclass(frozen=True)
class _Plan:
    """What is to be done about one artifact. It does not hold it, since a bundle may be large."""

    digest: str
    blank: Report
    """With no outcomes yet."""
    cases: Sequence[Case]
    tried: Sequence[Case]
    """Those, and what may run in their places. A remembered outcome has an index in it."""
    effort: int
    """No case counts for more than `CHOSEN_EFFORT`, since it keeps only one worker busy."""
    inputs: Mapping[str, Any]
    remembered: Report | None


@dataclass(frozen=True)
class Batch:
    artifacts: Callable[[], Iterable[Artifact]]
    """It is called twice: to check and plan them all, and then to run them."""
    units_of: Callable[[Artifact], int]
    """The size of the simulated device."""
    shapes: Sequence[Shape] = ()
    device: DeviceName = "sim"
    jobs: int | None = None
    """With None, as many as there are cores and work for."""
    passes: Passes | None = None
    progress: Callable[[Report, Sequence[Case]], Iterable[Case]] = lambda blank, cases: cases

    def reports(self) -> Generator[tuple[str, Report], None, None]:
        """Each artifact's digest and report, in their order."""
        plans = [self._plan(artifact) for artifact in self.artifacts()]
        firsts = {plan.digest: plan for plan in reversed(plans)}
        known = {digest: plan.remembered for digest, plan in firsts.items() if plan.remembered}
        to_run = {digest: plan for digest, plan in firsts.items() if digest not in known}
        tasks = (
            _Task(artifact, case, self.device, self.units_of(artifact))
            for artifact, plan in zip(self.artifacts(), plans, strict=True)
            if to_run.get(plan.digest) is plan
            for case in plan.cases
        )
        with closing(self._outcomes(tasks, to_run.values())) as outcomes:
            for plan in plans:
                if plan.digest not in known:
                    known[plan.digest] = self._report(plan, outcomes)
                yield plan.digest, replace(known[plan.digest], name=plan.blank.name)

    def _plan(self, artifact: Artifact) -> _Plan:
        manifest, digest = artifact.manifest, digest_of(artifact.image)
        units, cases = self.units_of(artifact), plan_cases(manifest, self.shapes)
        tilings = [Tiling.of(manifest, route) for route in manifest.routes]
        effort = sum(min(tilings[it.route or 0].effort(it), CHOSEN_EFFORT) for it in cases)
        inputs = {
            "artifact": digest,
            "assembly": digest_of(artifact.assembly.encode()),  # It may be an edited copy.
            "shapes": self.shapes,
            "units": units,
            "libraries": [platform.python_version(), np.__version__, ml_dtypes.__version__],
            "machine": platform.machine(),
        }
        blank, remembered = Report(manifest.name, manifest.target, self.device, ()), None
        tried = [*cases, *(in_whole_words(manifest, each) for each in cases)]
        if self.passes and self.device == "sim" and (found := self.passes.find(inputs)):
            outcomes = tuple(Outcome.from_record(tried[index], it) for index, it in found)
            remembered = replace(blank, outcomes=outcomes, remembered=True)
        return _Plan(digest, blank, cases, tried, effort, inputs, remembered)

    def _outcomes(self, tasks: Iterable[_Task], plans: Iterable[_Plan]) -> _Outcomes:
        worthwhile = -(-sum(plan.effort for plan in plans) // CHOSEN_EFFORT)
        jobs = self.jobs or min(_usable_cores(), _MOST_DEFAULT_WORKERS, worthwhile)
        if self.device == "gpu":
            return _until_a_failure(tasks)
        if jobs > 1:
            return in_workers(_perform, tasks, jobs, _lost)
        return (_perform(task) for task in tasks)

    def _report(self, plan: _Plan, outcomes: Iterator[Outcome]) -> Report:
        report = collect(
            plan.blank, [next(outcomes) for _ in self.progress(plan.blank, plan.cases)]
        )
        if self.passes and self.device == "sim" and report.ok:
            records = [(plan.tried.index(it.case), it.to_record()) for it in report.outcomes]
            self.passes.add(plan.inputs, records)
        return report


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _perform(task: _Task) -> Outcome:
    return run_case(*task)


def _lost(task: _Task, cause: str) -> Outcome:
    reason = f"its worker died ({cause}); if memory ran out, try a smaller -j"
    return Outcome(task.case, (), not_run=reason)


def _until_a_failure(tasks: Iterable[_Task]) -> _Outcomes:
    """On a GPU, an artifact stops at its first failure."""
    failed = None
    for task in tasks:
        if task.artifact is failed:
            yield Outcome(task.case, (), not_run="an earlier case failed")
            continue
        yield (outcome := _perform(task))
        if outcome.failed:
            failed = task.artifact
