"""Choose an artifact's cases, run those that fit in memory, and collect what they show."""

import gc
from collections.abc import Sequence
from dataclasses import replace

from kcc.dtypes import DTYPES
from kcc.errors import HazardError, LaunchError, SpecError
from kcc.manifest import Manifest
from kcc.runtime.artifact import Artifact
from kcc.runtime.routes import check_manifest
from kcc.sim import SimulatedDriver
from kcc.verification.cases import Case, Shape, choose_cases, in_whole_words
from kcc.verification.experts.cases import choose_layer_cases
from kcc.verification.experts.trial import LayerTrial
from kcc.verification.formats import batch_of, refuse_unmodelled
from kcc.verification.program import program_of
from kcc.verification.report import DeviceName, Outcome, Report
from kcc.verification.sampling import AstrayError, ScatteredRunsError
from kcc.verification.stealing import beyond_a_card
from kcc.verification.trial import RefusedError, Trial, stopped

MAX_TENSOR_BYTES = 2**32
_MOST_LINGERING_BYTES = 2**25


def verify(
    artifact: Artifact,
    shapes: Sequence[Shape] = (),
    *,
    device: DeviceName = "sim",
    units: int = 128,
) -> Report:
    """Try every kernel on the shapes that break kernels, or else run `shapes` as a caller would.

    `units` is the size of the simulated device, by which the loader chooses a kernel for a shape.
    """
    return run_cases(artifact, plan_cases(artifact.manifest, shapes), device=device, units=units)


def plan_cases(manifest: Manifest, shapes: Sequence[Shape]) -> list[Case]:
    """Raise now whatever would stop them all."""
    check_manifest(manifest)
    refuse_unmodelled(manifest.spec)
    program_of(manifest.spec)
    choose = choose_layer_cases if "experts" in manifest.spec else choose_cases
    cases = [Case(shape) for shape in shapes] or choose(manifest)
    for case in cases:
        check_shape(manifest, case.shape)
    return cases


def run_cases(
    artifact: Artifact, cases: Sequence[Case], *, device: DeviceName = "sim", units: int = 128
) -> Report:
    manifest, outcomes = artifact.manifest, []
    for case in cases:
        check_shape(manifest, case.shape)
    for case in cases:
        outcomes.append(run_case(artifact, case, device, units))
        if device == "gpu" and outcomes[-1].failed:
            break  # A fault leaves the GPU's context unusable.
    return collect(Report(manifest.name, manifest.target, device, ()), outcomes)


def run_case(artifact: Artifact, case: Case, device: DeviceName, units: int) -> Outcome:
    manifest = artifact.manifest
    try:
        if device == "sim":
            SimulatedDriver(manifest.target).load(artifact)
        else:
            case = beyond_a_card(artifact, case)
    except (HazardError, LaunchError) as error:
        return stopped(case, (), error)
    if (total_bytes := _held_bytes(manifest, case.shape, device)) > MAX_TENSOR_BYTES:
        reason = (
            f"it needs {total_bytes / 2**30:.1f} GiB of tensors, and verification holds at most "
            f"{MAX_TENSOR_BYTES >> 30}; verify the same schedule at a smaller shape"
        )
        return Outcome(case, (), not_run=reason)
    promotions = _promotions()
    try:
        return _trial_for(manifest)(artifact, case, device, units).run()
    except RefusedError as error:
        if case.route is not None and (nearest := in_whole_words(manifest, case)) != case:
            return run_case(artifact, nearest, device, units)
        return Outcome(case, (), not_run=str(error), is_refused=True)
    except AstrayError:  # Its tiles are in another order, or else one was never written.
        wider = replace(case, columns=0, by_kinds=False)
        return replace(run_case(artifact, wider, device, units), case=case)
    except ScatteredRunsError as error:
        return Outcome(case, (), not_run=str(error))
    except MemoryError:
        return Outcome(case, (), not_run="memory ran out")
    finally:
        is_large = _trial_for(manifest).has_panels(manifest.spec, case.shape, "sim")
        if is_large or total_bytes > _MOST_LINGERING_BYTES:
            # The simulator's cycles would hold the tensors during the next case. Its caches are
            # slow to look through, but they lie in the oldest generation, and the cycles seldom do.
            gc.collect(1 if _promotions() == promotions else 2)


def _promotions() -> int:
    """How many collections have moved objects to the oldest generation."""
    return sum(each["collections"] for each in gc.get_stats()[1:])


def collect(blank: Report, outcomes: Sequence[Outcome]) -> Report:
    """A case that its route refuses is left out, unless that route refuses them all."""
    if outcomes and outcomes[0].failed and not outcomes[0].kernels:
        return replace(blank, outcomes=(outcomes[0],))  # The artifact would not even load.
    served = {each.case.route for each in outcomes if not each.is_refused} - {None}
    kept = (each for each in outcomes if not each.is_refused or each.case.route not in served)
    return replace(blank, outcomes=tuple(kept))


def check_shape(manifest: Manifest, shape: Shape) -> None:
    name, values = "x".join(map(str, shape)), dict(zip("mnk", shape, strict=True))
    for size in manifest.sizes:
        low, high, value = max(size.minimum, 1), size.maximum, values.get(size.name)
        if value is not None and (not low <= value <= high or value % size.multiple):
            demand = str(low) if low == high else f"from {low} to {high}"
            demand += f", and a multiple of {size.multiple}" * (size.multiple > 1 and low < high)
            raise SpecError(f"{manifest.name} cannot run {name}: {size.name} must be {demand}")


def _trial_for(manifest: Manifest) -> type[Trial]:
    return LayerTrial if "experts" in manifest.spec else Trial


def _held_bytes(manifest: Manifest, shape: Shape, device: DeviceName) -> int:
    a, b, out = (max(DTYPES[rule.dtype].bits // 8, 1) for rule in manifest.tensors[:3])
    (m, n, k), trial = shape, _trial_for(manifest)
    in_panels = trial.has_panels(manifest.spec, shape, device)
    weights_bytes = 0 if in_panels else trial.weight_count(manifest.spec, shape) * b
    inputs = manifest.spec.get("inputs", {}).items()
    others = {name for name, keys in inputs if {"m", "n"} <= set(keys["shape"])}
    others |= {
        name for name, keys in manifest.spec.get("outputs", {}).items() if "block" not in keys
    }
    out += sum(max(DTYPES[it.dtype].bits // 8, 1) for it in manifest.tensors if it.name in others)
    return (batch_of(manifest.spec) or 1) * m * (k * a + n * out) + weights_bytes
