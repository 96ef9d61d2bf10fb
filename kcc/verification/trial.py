"""Run one case through the real loader, on a manifest narrowed to one route, and judge it."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from math import inf, prod
from typing import Any

from kcc.errors import HazardError, LaunchError
from kcc.manifest import Route, TensorRule
from kcc.runtime.artifact import Artifact
from kcc.runtime.checks import check_call
from kcc.runtime.compatibility import Fit, runs
from kcc.runtime.driver import Driver
from kcc.runtime.op import Op
from kcc.runtime.routes import choose_route
from kcc.sim import LimitError, SimulatedDriver
from kcc.sim.amdgcn.chips import CHIPS
from kcc.verification import stealing
from kcc.verification.buffers import lay_out
from kcc.verification.card import Card
from kcc.verification.cases import Case, Layout, Residual, Shape, Tiling
from kcc.verification.formats import Spec, groups_of
from kcc.verification.judging import Judge, Window
from kcc.verification.kinds import Kinds
from kcc.verification.matrices import Panels
from kcc.verification.operands import Operands, is_free_form, make_operands
from kcc.verification.panels import lazy_argument
from kcc.verification.report import DeviceName, Outcome
from kcc.verification.sampling import Sample, has_dies, run_tiles

_MOST_WHOLE_VALUES = 2**24
"""A larger B is made in panels, where it may be."""


class RefusedError(Exception):
    """The requirements of a case's route do not hold for it."""


def stopped(case: Case, kernels: tuple[str, ...], error: Exception) -> Outcome:
    if isinstance(error, LimitError):
        return Outcome(case, kernels, not_run=str(error))
    if isinstance(error, HazardError):
        return Outcome(case, kernels, hazards=(str(error),))
    return Outcome(case, kernels, faults=(str(error),))


class Trial:
    """One case on one device. After `run`, `buffers` hold what it left."""

    def __init__(self, artifact: Artifact, case: Case, device: DeviceName, units: int) -> None:
        self._artifact, self._case, self._device, self._units = artifact, case, device, units
        self._set_up(self._make_operands())

    @staticmethod
    def weight_count(spec: Spec, shape: Shape) -> int:
        return prod(shape[1:]) * (groups_of(spec) or 1)

    @classmethod
    def has_panels(cls, spec: Spec, shape: Shape, device: DeviceName) -> bool:
        return device == "sim" and cls.weight_count(spec, shape) > _MOST_WHOLE_VALUES

    def _make_operands(self) -> Operands:
        spec, case = self._artifact.manifest.spec, self._case
        return make_operands(
            spec,
            case.shape,
            case.rounds,
            case.indices,
            case.global_scale,
            case.offsets,
            counts=case.counts,
            in_panels=self.has_panels(spec, case.shape, self._device),
            full_range=case.full_range,
        )

    def _panels(self) -> Iterator[tuple[str, Panels, TensorRule]]:
        """The arguments that are made as they are read."""
        if isinstance(panels := self._operands.b, Panels):
            rules = self._artifact.manifest.tensors
            yield from ((each.name, panels, each) for each in rules if each.name in panels.names)

    def _set_up(self, operands: Operands) -> None:
        self._operands, manifest, case = operands, self._artifact.manifest, self._case
        op = Op(self._artifact, SimulatedDriver(manifest.target, units=self._units))
        self.buffers = dict(lay_out(op, operands, case))
        self._views: dict[str, Any] = {name: buffer.view for name, buffer in self.buffers.items()}
        for name, panels, rule in self._panels():
            self._views[name] = lazy_argument(panels, rule, case.layout is not Layout.CONTIGUOUS)
        aliases = [rule for rule in manifest.tensors if rule.may_be]
        if case.residual is Residual.IN_PLACE and aliases:
            rule = aliases[sum(case.shape) % len(aliases)]  # Their values differ, so only one can.
            self._views[rule.may_be][...] = self.buffers.pop(rule.name).view
            self._views[rule.name] = self._views[rule.may_be]

    def run(self) -> Outcome:
        case, manifest = self._case, self._artifact.manifest
        route = self._choose_route()
        kernels, tiling = tuple(each.symbol for each in route.launches), Tiling.of(manifest, route)
        if tiling.adds_to_out:
            self._views["out"][...] = 0
        is_inexact = tiling.adds_to_out and (is_free_form(manifest.spec) or case.full_range)
        rounded_chunks = tiling.chunks(case.shape) * is_inexact
        self._judge = Judge(self._operands, manifest.tensors, self.buffers, rounded_chunks)
        self._judges = [self._judge]
        # Only there does that rounding change any weight.
        if case.full_range and manifest.spec.get("math", {}).get("round_weights"):
            rounded = replace(self._operands, rounds_weights_to=manifest.spec["a"]["dtype"])
            self._judges.append(Judge(rounded, manifest.tensors, self.buffers, rounded_chunks))
        clusters = max(1, -(-tiling.spans(case) // case.tiles_each)) * tiling.chunks(case.shape)
        workgroups = clusters * tiling.cluster_size
        if case.tiles_each > 1:
            route = _with_resident(route, workgroups)
        try:
            if self._device == "sim":
                return self._simulate(route, tiling, workgroups)
            card = Card(manifest.target, self.buffers)
            self._launch(route, card)
            card.fetch()
            return self._outcome(kernels, self._judge.everything())
        except (HazardError, LaunchError) as error:
            return stopped(case, kernels, error)

    def _choose_route(self) -> Route:
        manifest, index = self._artifact.manifest, self._case.route
        if index is not None:
            manifest = replace(manifest, routes=(manifest.routes[index],))
        driver: Driver = (
            SimulatedDriver(manifest.target, units=self._units)
            if self._device == "sim"
            else Card(manifest.target, self.buffers)
        )
        tensors = {name: driver.describe(name, view) for name, view in self._views.items()}
        device = driver.device(ordinal := tensors["out"].device)
        if not runs(manifest.target, device.target):
            raise LaunchError(
                f"the GPU is {device.target}, and the kernel is for {manifest.target}"
            )
        try:
            fit = Fit(manifest, ordinal, device)
        except LaunchError as error:
            raise RefusedError(error) from None
        functions = device.load(fit.applied_to(self._artifact))
        variables = {**(check_call(manifest, tensors) or {}), "units": device.units}
        resident = fit.resident(functions)
        try:
            return choose_route(manifest, variables, resident)
        except LaunchError as error:
            raise RefusedError(error) from None

    def _launch(self, route: Route, driver: Driver) -> None:
        manifest = replace(self._artifact.manifest, routes=(route,))
        Op(replace(self._artifact, manifest=manifest), driver)(**self._views)

    def _simulate(self, route: Route, tiling: Tiling, workgroups: int) -> Outcome:
        case, kernels = self._case, tuple(each.symbol for each in route.launches)
        takeovers = stealing.takeovers(self._artifact, route, case)
        target, spec = self._artifact.manifest.target, self._artifact.manifest.spec
        kinds = Kinds(spec, tiling, case) if case.by_kinds else None
        neighbours = run_tiles(self._operands, spec, tiling)
        offered = Sample(case, tiling, route, takeovers, has_dies(target), kinds, neighbours)
        sample = offered if offered.is_needed else None
        # A sampled workgroup must not have more than its share of tiles.
        units = max(self._units, workgroups) if sample else self._units
        if sample and tiling.batch:
            self._launch(route, idle := SimulatedDriver(target, units=units, sample=lambda _: ()))
            sample.matmul_clusters = idle.launches[route.matmul].clusters
        # Only then do cases share their A, so that the kernel that prepares it repeats itself.
        repeats = route.matmul > 0 and isinstance(self._operands.b, Panels)
        driver = SimulatedDriver(
            target, units=units, sample=sample, takeovers=takeovers, skips_repeats=repeats
        )
        self._launch(route, driver)
        matmul, size = driver.launches[route.matmul], tiling.cluster_size
        if sample is None or matmul.clusters_run == matmul.clusters:
            outcome = self._outcome(kernels, self._judge.everything())
        else:
            written = driver.written(self._views["out"])
            windows, shortfall = sample.finished(self._operands, self._judge, written)
            outcome = self._outcome(kernels, windows)
            outcome = replace(outcome, faults=(*outcome.faults, *shortfall))
        if any(each.clusters_run < each.clusters for each in driver.launches):
            outcome = replace(outcome, sample=(matmul.clusters_run * size, matmul.clusters * size))
        return self._as_simulated(outcome, driver)

    def _as_simulated(self, outcome: Outcome, driver: SimulatedDriver) -> Outcome:
        """With what only the simulator knows."""
        conflicts = sum(each.main_loop_bank_conflicts for each in driver.launches)
        chip = CHIPS.get(driver.target)
        return replace(
            outcome,
            bank_conflicts=None if chip and chip.banks is None else conflicts,
            forms=frozenset().union(*(each.forms for each in driver.launches)),
        )

    def _outcome(self, kernels: tuple[str, ...], windows: Iterable[Window]) -> Outcome:
        """A kernel that may round its weights is held to whichever reference it is nearer."""
        windows = list(windows)
        verdicts = (judge.verdict(windows) for judge in self._judges)
        error, faults = min(verdicts, key=lambda it: (len(it[1]), inf if it[0] is None else it[0]))
        return Outcome(self._case, kernels, error, faults=faults)


def _with_resident(node: Any, workgroups: int) -> Any:
    """A part of a manifest, rewritten as if the device held at most so many workgroups."""
    if node == "resident":
        return "min", node, workgroups
    if isinstance(node, tuple | list):
        return tuple(_with_resident(each, workgroups) for each in node)
    if is_dataclass(node) and not isinstance(node, type):
        parts = {each.name: getattr(node, each.name) for each in fields(node)}
        return replace(node, **{key: _with_resident(it, workgroups) for key, it in parts.items()})
    return node
