"""What the loader would launch for a shape, with no GPU and no tensors.

The loader's own functions decide. This module only stands in for what they would be told: the
card of the target's record in place of a device, and contiguous tensors in place of the caller's.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from kcc.errors import ArtifactError
from kcc.expression import Expression, evaluate, formulas
from kcc.inspection.roles import Role, roles_along
from kcc.manifest import LAST_RESORT_COST, Kernel, Manifest
from kcc.runtime.checks import check_sizes, element_bytes
from kcc.runtime.compatibility import shared_bytes
from kcc.runtime.launches import check_grid
from kcc.runtime.routes import check_manifest, choose_route
from kcc.runtime.signature import evaluating
from kcc.targets import TARGETS, Target
from kcc.targets.occupancy import occupancy

Shape = tuple[int, int, int]

_MODELLED_COSTS = range(1, 2 * LAST_RESORT_COST)
"""These are cycles, plus a last resort's charge. A tuned route costs less than 0 where it was
timed, and about 2**62 where the cost model does not speak for it."""


@dataclass(frozen=True)
class Launched:
    kernel: str
    grid: tuple[int, ...]
    role: Role


@dataclass(frozen=True)
class Choice:
    """`kernel` and `workgroups` are those of the first matmul. The estimate covers every launch."""

    kernel: str
    workgroups: int
    units: int
    estimated_us: float | None
    """None for a kernel that tuning chose: an artifact keeps no measured time."""
    launches: tuple[Launched, ...]


def choose(manifest: Manifest, shape: Shape) -> Choice:
    """Raises the loader's `LaunchError` for a shape that the artifact refuses."""
    target = target_of(manifest)
    resident = resident_workgroups(manifest, target)
    with evaluating(manifest):
        sizes = check_sizes(manifest, dict(zip("mnk", shape, strict=True)))
        variables = call_variables(manifest, sizes) | {"units": target.card.units}
        route = choose_route(manifest, variables, resident)
        variables["resident"] = resident[route.launches[route.matmul].symbol]
        launches = [
            Launched(each.symbol, tuple(check_grid(formulas(each.grid)(variables))), role)
            for each, role in zip(route.launches, roles_along(route), strict=True)
        ]
        cost = evaluate(route.cost, variables)
    estimated_us = round(cost % LAST_RESORT_COST / target.card.clock_mhz, 2)
    return Choice(
        kernel=launches[route.matmul].kernel,
        workgroups=prod(launches[route.matmul].grid),
        units=target.card.units,
        estimated_us=estimated_us if cost in _MODELLED_COSTS else None,
        launches=tuple(launches),
    )


def shape_text(shape: Iterable[int]) -> str:
    """As `--shape` takes it."""
    return "x".join(map(str, shape))


def target_of(manifest: Manifest) -> Target:
    check_manifest(manifest)
    if manifest.target not in TARGETS:
        raise ArtifactError(
            f"{manifest.name} is for {manifest.target}, which this kcc does not know"
        )
    return TARGETS[manifest.target]


def resident_workgroups(manifest: Manifest, target: Target) -> dict[str, int]:
    """For each kernel, how many workgroups the card holds at once, as its driver would say."""

    def resident(kernel: Kernel) -> int:
        per_unit = occupancy(
            target, kernel.threads, kernel.resources.registers, shared_bytes(kernel)
        )
        slots = target.card.slots_for_clusters(kernel.cluster_size, per_unit.workgroups)
        return slots // kernel.cluster_size * kernel.cluster_size

    return {kernel.symbol: resident(kernel) for kernel in manifest.kernels}


def call_variables(
    manifest: Manifest,
    sizes: Mapping[str, Any],
    value_of: Callable[[Expression, Mapping[str, Any]], Any] = evaluate,
) -> dict[str, Any]:
    """Of a call whose tensors are aligned, with rows as close together as that allows.

    The sizes may be arrays, if `value_of` takes those.
    """
    variables = dict(sizes)
    for rule in manifest.tensors:
        variables[f"{rule.name}.address"] = 0
        # Under gather or scatter the caller chooses how many rows there are. Take M.
        variables[f"{rule.name}.shape0"] = sizes["m"]
        shape = [value_of(extent, variables) for extent in rule.shape]
        variables |= {f"{rule.name}.shape{axis}": extent for axis, extent in enumerate(shape)}
        stride = variables[f"{rule.name}.stride{len(shape) - 1}"] = element_bytes(rule)
        variables |= {f"{rule.name}.dtype": 0, f"{rule.name}.element_bytes": stride}
        for axis in reversed(range(len(shape) - 1)):
            length_bytes = stride * shape[axis + 1]
            stride = length_bytes + -length_bytes % rule.alignment_bytes
            variables[f"{rule.name}.stride{axis}"] = stride
    return variables
