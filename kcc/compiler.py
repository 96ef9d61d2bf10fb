"""The whole compiler, in the order that it runs: plan, lower, assemble, describe, pack."""

from collections.abc import Mapping, Sequence
from typing import Literal

from kcc import manifest
from kcc.emit import toolchain
from kcc.emit.assemble import Code, assemble, assembly_text, llvm_text
from kcc.emit.audit import OrderError
from kcc.emit.reports import Report
from kcc.errors import ToolError
from kcc.frontend import Spec
from kcc.frontend.tuning import TunedCase
from kcc.ir import Kernel, print_kernel
from kcc.lower.launch.call import Call, Chosen, Matmul, OneMatmul
from kcc.lower.launch.labels import describe_main_loop
from kcc.lower.plan import Plan, Schedule
from kcc.lower.plan.schedule import RESOURCE_KEYS
from kcc.lower.search.planner import Memo, choose_plans
from kcc.lower.search.tuned import Claims, tuned_plans
from kcc.lower.skeleton import matmul_stage
from kcc.runtime.artifact import pack_artifact
from kcc.targets import TARGETS

_MAX_ATTEMPTS = 10

_Failures = list[list[Chosen]]
"""For each earlier attempt, those that did not build cleanly."""


def build_artifact(spec: Spec, tuning: Sequence[TunedCase] = ()) -> bytes:
    (call, code), target = _assemble(spec, tuning), TARGETS[spec.target]
    sizes, routes, units = call.sizes(), call.routes(), target.card.units
    if len(routes) > 1:
        from kcc.lower.launch.ranking import with_wins  # A pinned tile does without NumPy.

        routes = with_wins(routes, sizes, units)
    owners = _owners(call.chosen)
    description = manifest.Manifest(
        name=spec.name,
        target=spec.target,
        spec=spec.canonical(),
        toolchain=toolchain.versions(target.isa),
        sizes=sizes,
        tensors=call.tensors(),
        kernels=tuple(
            _describe(owners.get(each), each, code.reports[each.symbol]) for each in _all(call)
        ),
        routes=routes,
        ranked_units=units,
    )
    return pack_artifact(code.image, description, code.assembly)


def emit_text(
    spec: Spec, stage: Literal["ir", "llvm", "asm"], tuning: Sequence[TunedCase] = ()
) -> str:
    """Of the very kernels that the artifact holds."""
    kernels = _all(_plan(spec, tuning, [], {}) if _is_pinned(spec) else _assemble(spec, tuning)[0])
    if stage == "ir":
        return "\n".join(map(print_kernel, kernels))
    return (llvm_text if stage == "llvm" else assembly_text)(kernels, TARGETS[spec.target])


def _assemble(spec: Spec, tuning: Sequence[TunedCase]) -> tuple[Call, Code]:
    """Only the assembler knows if a kernel spills or fails its audit. If so, choose again."""
    target, memos = TARGETS[spec.target], dict[str, Memo]()
    failed: _Failures = []
    tried: set[tuple[str, Schedule]] = set()
    for attempts_left in reversed(range(_MAX_ATTEMPTS)):
        call = _plan(spec, tuning, failed, memos)
        new = [each for each in call.chosen if (each.suffix, each.plan.schedule) not in tried]
        tried |= {(each.suffix, each.plan.schedule) for each in new}
        # The newcomers go first, so that a fault of theirs does not cost the others another build.
        trials = [new] * (attempts_left > 0 and 0 < len(new) < len(call.chosen))
        try:
            for chosen in *trials, call.chosen:
                code = assemble(list(_owners(new)) if chosen is new else _all(call), target)
                if faults := _faults(chosen, code):
                    break
        except OrderError as error:
            owners = _owners(call.chosen).items()
            culprit = next((it for kernel, it in owners if kernel.symbol == error.symbol), None)
            if not culprit or _is_pinned(spec) or culprit.claims.measured or not attempts_left:
                raise
            faults = {culprit: str(error)}
        if not faults or _is_pinned(spec):
            return call, code
        failed.append(list(faults))
    if spec.schedule.given().keys() & RESOURCE_KEYS:  # Those left nothing clean to choose.
        return call, code
    raise ToolError(
        f"none of the schedules that kcc chose builds cleanly: {'; '.join(faults.values())}. "
        "Pin schedule.tile to build one regardless"
    )


def _faults(chosen: Sequence[Chosen], code: Code) -> dict[Chosen, str]:
    """Of the plans that the model chose. One that was timed has proved itself."""
    return {
        each: f"in {kernel.symbol}, {fault}"
        for each in chosen
        for kernel in each.kernels
        for fault in code.reports[kernel.symbol].faults
        if not each.claims.measured
    }


def _plan(
    spec: Spec, tuning: Sequence[TunedCase], failed: _Failures, memos: dict[str, Memo]
) -> Call:
    def planner(matmul: Matmul) -> Mapping[Plan, Claims]:
        own = (
            [each.plan for each in attempt if each.suffix == matmul.suffix] for attempt in failed
        )
        measured, memo = [case.shape for case in matmul.tuning], memos.setdefault(matmul.suffix, {})
        plans = choose_plans(matmul.spec, list(filter(None, own)), measured, memo, matmul.grouping)
        return tuned_plans(matmul.tuning, plans)

    if not spec.experts:
        return OneMatmul(spec, tuning, planner)
    from kcc.lower.experts.layer import ExpertLayer  # It imports NumPy too.

    return ExpertLayer(spec, tuning, planner)


def _all(call: Call) -> list[Kernel]:
    return [*_owners(call.chosen), *call.other_kernels]


def _owners(chosen: Sequence[Chosen]) -> dict[Kernel, Chosen]:
    """Each kernel, with the first plan that launches it. Plans may share one that prepares A."""
    firsts: dict[str, tuple[Kernel, Chosen]] = {}
    for each in chosen:
        for kernel in each.kernels:
            firsts.setdefault(kernel.symbol, (kernel, each))
    return dict(firsts.values())


def _is_pinned(spec: Spec) -> bool:
    return spec.schedule.tile is not None


def _describe(owner: Chosen | None, kernel: Kernel, report: Report) -> manifest.Kernel:
    place = owner.kernels.index(kernel) - matmul_stage(owner.plan) if owner else -1
    return manifest.Kernel(
        symbol=kernel.symbol,
        schedule=owner.plan.as_spec() if owner and place >= 0 else {},
        threads=kernel.threads,
        cluster_size=kernel.cluster_size,
        dynamic_shared_bytes=max(0, kernel.shared_bytes - report.resources.static_shared_bytes),
        starts_early=any(each.name == "grid.wait_for_previous" for each in kernel.body.walk()),
        resources=report.resources,
        warnings=report.faults,
        subtile_schedule=describe_main_loop(owner.plan) if owner and place == 0 else (),
    )
