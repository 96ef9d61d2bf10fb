"""A manifest's routes: whether they can be obeyed, and which one serves a call."""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from kcc.dtypes import DTYPES
from kcc.errors import ArtifactError, LaunchError
from kcc.expression import Expression, Formula, evaluate, formula
from kcc.manifest import Manifest, Route, Scalar, TensorMap
from kcc.runtime.checks import WORKSPACE
from kcc.runtime.compatibility import shared_bytes

# Ceilings for a device that we cannot ask. MI300X has 304 units, and gfx1250's have 320 KiB.
_MAX_UNITS, _MAX_UNIT_THREADS, _MAX_UNIT_SHARED_BYTES = 512, 2048, 320 * 1024


def check_manifest(manifest: Manifest) -> None:
    """Refuse a manifest that has the right types and still cannot be obeyed."""
    symbols = {kernel.symbol for kernel in manifest.kernels}
    names = {rule.name for rule in manifest.tensors}
    launches = [launch for route in manifest.routes for launch in route.launches]
    faults = {
        "fewer than three tensors": len(manifest.tensors) < 3,
        "an optional a, b or out": any(rule.optional for rule in manifest.tensors[:3]),
        "two tensors of one name": len(names - {WORKSPACE}) < len(manifest.tensors),
        "a dtype that this kcc does not know": any(
            not DTYPES.keys() >= {rule.dtype, *rule.other_dtypes} for rule in manifest.tensors
        ),
        "a tensor with no axes": not all(rule.shape for rule in manifest.tensors),
        "a written tensor that need not have its shape and type": any(
            rule.written and (rule.squeezes or rule.other_dtypes) for rule in manifest.tensors
        ),
        "a tensor that squeezes and is not strided": any(
            rule.squeezes and not rule.strided for rule in manifest.tensors
        ),
        "a route with no launches": not all(route.launches for route in manifest.routes),
        "a route whose matmul is none of its launches": any(
            route.launches and not 0 <= place < len(route.launches)
            for route in manifest.routes
            for place in (route.matmul, route.second_matmul)
        ),
        "a range of M with no stop": any(len(route.wins) % 2 for route in manifest.routes),
        "a launch of an unlisted kernel": any(each.symbol not in symbols for each in launches),
        "a grid without three axes": any(len(launch.grid) != 3 for launch in launches),
        "a malformed kernel argument": not all(
            _is_well_formed(argument) for launch in launches for argument in launch.arguments
        ),
    }
    for fault, found in faults.items():
        if found:
            raise ArtifactError(f"the manifest of {manifest.name} has {fault}")


def _is_well_formed(argument: Scalar | TensorMap) -> bool:
    if isinstance(argument, Scalar):
        return argument.size_bytes in (1, 2, 4, 8)
    return len(argument.extents) == len(argument.box) == len(argument.strides_bytes) + 1


class Offer:
    """A route, with its requirements as formulas. Its cost is long, and seldom needed."""

    def __init__(self, route: Route) -> None:
        self.route, self.symbol = route, route.launches[route.matmul].symbol
        self.symbols = [launch.symbol for launch in route.launches]
        self._requirements = [(formula(each.holds), each.message) for each in route.requirements]

    @cached_property
    def cost(self) -> Formula:
        return formula(self.route.cost)

    def refusal(self, variables: dict[str, int], resident: Mapping[str, int]) -> str | None:
        """Why it cannot serve the call. It leaves its own `resident` among the variables."""
        variables["resident"] = resident[self.symbol]
        for symbol in self.symbols:
            if not resident[symbol]:
                return "the kernel must fit on the device"
        for holds, message in self._requirements:
            if not holds(variables):
                return message
        return None


class Chooser:
    """Takes the first cheapest route that can serve a call. `resident` is by kernel."""

    def __init__(self, manifest: Manifest) -> None:
        self._name, self._ranked_units = manifest.name, manifest.ranked_units
        self.offers = [Offer(route) for route in manifest.routes]
        ranges = [
            (start, stop, offer)
            for offer in self.offers
            for start, stop in zip(offer.route.wins[::2], offer.route.wins[1::2], strict=True)
        ]
        self._ranges = sorted(ranges, key=lambda each: each[0])
        self._starts = [start for start, _, _ in self._ranges]

    def choose(self, variables: dict[str, int], resident: Mapping[str, int]) -> Offer:
        """It leaves the route's `resident` among the variables."""
        if self._ranges and variables["units"] == self._ranked_units:
            start, stop, offer = self._ranges[bisect_right(self._starts, variables["m"]) - 1]
            if start <= variables["m"] < stop and offer.refusal(variables, resident) is None:
                return offer
        return self.weigh(variables, resident)

    def weigh(self, variables: dict[str, int], resident: Mapping[str, int]) -> Offer:
        """As `choose`, from the costs alone."""
        refusals = {offer: offer.refusal(variables, resident) for offer in self.offers}
        possible = [offer for offer, refusal in refusals.items() if refusal is None]
        if not possible:
            reasons = "; or ".join(map(str, dict.fromkeys(refusals.values())))
            raise LaunchError(f"no kernel of {self._name} can serve this call: {reasons}")

        def cost_of(offer: Offer) -> int:
            variables["resident"] = resident[offer.symbol]
            return offer.cost(variables)

        cheapest = min(possible, key=cost_of) if len(possible) > 1 else possible[0]
        variables["resident"] = resident[cheapest.symbol]
        return cheapest


def choose_route(
    manifest: Manifest, variables: Mapping[str, int], resident: Mapping[str, int]
) -> Route:
    """For one call. A `Chooser` is quicker for many."""
    return Chooser(manifest).choose(dict(variables), resident).route


def largest_workspace(manifest: Manifest, sizes: Mapping[str, int]) -> int:
    """On any device, of the routes that these sizes alone do not rule out."""
    kernels, largest = {kernel.symbol: kernel for kernel in manifest.kernels}, 0
    for route in manifest.routes if all(sizes.values()) else ():
        kernel = kernels[route.launches[route.matmul].symbol]
        each = min(
            _MAX_UNIT_THREADS // kernel.threads,
            _MAX_UNIT_SHARED_BYTES // (shared_bytes(kernel) or 1),
        )
        if may_serve(route, sizes):
            scope = {**sizes, "units": _MAX_UNITS, "resident": _MAX_UNITS * each}
            largest = max(largest, evaluate(route.workspace_bytes, scope))
    return largest


def may_serve(route: Route, sizes: Mapping[str, int]) -> bool:
    """Whether these sizes alone do not rule it out."""
    return all(_may_hold(each.holds, sizes) for each in route.requirements)


def _may_hold(condition: Expression, known: Mapping[str, int]) -> bool:
    with suppress(KeyError):
        return bool(evaluate(condition, known))
    return True
