"""A signature: all that a call's shapes, strides, dtypes and device decide.

That is nearly all the work of a call, so it is done once. What is left for each new set of
addresses is to check those, and to put them into the arguments that hold them. A signature with its
addresses is a `Call`. Signatures that differ only in shapes and strides share a `Family`.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from kcc.errors import ArtifactError, LaunchError
from kcc.manifest import Manifest
from kcc.runtime.arrays import Streams, stream_handle
from kcc.runtime.artifact import Artifact
from kcc.runtime.checks import WORKSPACE, WORKSPACE_ADDRESS, Checker, Shape, check_workspace
from kcc.runtime.compatibility import Fit
from kcc.runtime.driver import Device, Run, Tensor
from kcc.runtime.footprints import Footprint, check_addresses
from kcc.runtime.launches import Arguments, Launcher, address_moduli
from kcc.runtime.memo import remember
from kcc.runtime.partitions import Partition, partitions_of
from kcc.runtime.routes import Chooser, Offer

_VARIANTS_REMEMBERED = 32
_UNEVALUABLE = KeyError, ZeroDivisionError


class Loaded:
    """An artifact on one device."""

    def __init__(self, artifact: Artifact, ordinal: int, device: Device) -> None:
        self.manifest, self.ordinal, self.device = artifact.manifest, ordinal, device
        self.moduli, self._chooser = address_moduli(self.manifest), Chooser(self.manifest)
        fit = Fit(self.manifest, ordinal, device)
        self._functions = device.load(fit.applied_to(artifact))
        self._resident, self._shortfall = fit.resident(self._functions), fit.shortfall
        self.partitions = partitions_of(device)
        # Made now, since a server meets a route for the first time while a request waits.
        arguments = Arguments(self.manifest, device)
        self._launchers = {
            offer: Launcher(offer.route, self._functions, arguments)
            for offer in self._chooser.offers
            if all(symbol in self._functions for symbol in offer.symbols)
        }

    def choose(self, variables: dict[str, int], partition: Partition | None) -> Launcher:
        """It adds `units` and `resident` to the variables."""
        variables["units"] = (partition or self.device).units
        try:
            if partition is None:
                offer = self._chooser.choose(variables, self._resident)
            else:
                offer = self._choose_within(partition, variables)
        except LaunchError as error:
            if not self._shortfall:
                raise
            raise LaunchError(f"{error}. Some kernels are too large: {self._shortfall}") from None
        return self._launchers[offer]

    def _choose_within(self, partition: Partition, variables: dict[str, int]) -> Offer:
        resident = {name: partition.resident_workgroups(it) for name, it in self._functions.items()}
        try:
            return self._chooser.choose(variables, self._resident | resident)
        except LaunchError as error:
            if all(resident.values()):
                raise
            raise LaunchError(
                f"{error}. The stream's green context has {partition.units} SMs, which cannot "
                "hold its cluster; give the context more, or compile again with a [schedule] "
                "that forces no cluster"
            ) from None


class Family:
    """Calls whose tensors are like these but for shapes, strides and addresses."""

    def __init__(self, loaded: Loaded, tensors: Mapping[str, Tensor], streams: Streams) -> None:
        self.loaded, self.streams = loaded, streams
        self.checker = Checker(loaded.manifest, tensors)
        self.address_names = [f"{name}.address" for name in tensors]
        self.workspace: tuple[int, Tensor] | None = None
        """If the caller passes one: its place in the call, and what it is like."""
        if WORKSPACE in tensors:
            self.workspace = list(tensors).index(WORKSPACE), replace(tensors[WORKSPACE], owner=None)

    def stream_of(self, stream: object) -> int:
        """The handle of a stream that the caller named, or for None, of the current one."""
        if stream is None:
            return self.streams.current()
        return stream_handle(stream, self.loaded.ordinal)


class _Plan:
    """A signature's route, for one part of the device and one set of addresses' remainders."""

    __slots__ = ("allocated_bytes", "launcher", "launches", "variables", "workspace")

    def __init__(
        self, signature: "Signature", variables: dict[str, int], partition: Partition | None
    ) -> None:
        family, self.variables = signature.family, variables
        self.launcher = launcher = family.loaded.choose(variables, partition)
        self.allocated_bytes = launcher.workspace_bytes(variables)
        """If positive, the workspace that the route needs and the caller did not pass."""
        self.workspace: Footprint | None = None
        """That of the caller's, if the route uses it."""
        if family.workspace and self.allocated_bytes > 0:
            place, like = family.workspace
            layout = signature.shapes[place], signature.strides_bytes[place]
            self.workspace = check_workspace(like, layout, self.allocated_bytes)
            self.allocated_bytes = 0
        self.launches = launcher.plan(variables)


class Signature:
    """It keeps no array alive. Shapes, strides and addresses are in the order of the call."""

    __slots__ = ("_checked", "_plans", "family", "shapes", "strides_bytes")

    def __init__(
        self, family: Family, shapes: Sequence[Shape], strides_bytes: Sequence[Shape]
    ) -> None:
        self.family, self.shapes, self.strides_bytes = family, shapes, strides_bytes
        self._plans: dict[tuple[object, ...], _Plan] = {}
        try:  # Not `evaluating`, which would take as long as checking a tensor.
            self._checked = family.checker.check(shapes, strides_bytes)
        except _UNEVALUABLE as error:
            raise _unevaluable(family.loaded.manifest, error) from error

    def prepare(
        self, addresses: Sequence[int], tensors: Mapping[str, Tensor], partition: Partition | None
    ) -> Run:
        """Check the tensors' addresses. `tensors` is for the driver."""
        if self._checked is None:
            return lambda stream: None
        (variables, footprints), loaded = self._checked, self.family.loaded
        named = dict(zip(self.family.address_names, addresses, strict=True))
        check_addresses(footprints, named)
        key: tuple[object, ...] = (partition,)
        for name, modulus in loaded.moduli:
            key += (named.get(name, 0) % modulus,)
        if plan := self._plans.get(key):
            variables = {**plan.variables, **named}
        else:
            variables = {**variables, WORKSPACE_ADDRESS: 0, **named}
            try:
                plan = _Plan(self, variables, partition)
            except _UNEVALUABLE as error:
                raise _unevaluable(loaded.manifest, error) from error
            remember(self._plans, key, plan, _VARIANTS_REMEMBERED)
        if plan.workspace:
            check_addresses([*footprints, plan.workspace], named)
        if plan.allocated_bytes > 0:
            return self._with_workspace(plan, variables, tensors)
        return plan.launcher.place(plan.launches, variables, tensors)

    def forget_plans(self) -> None:
        self._plans.clear()

    def _with_workspace(
        self, plan: _Plan, variables: Mapping[str, int], tensors: Mapping[str, Tensor]
    ) -> Run:
        """Each launch borrows a workspace, and returns it as soon as its kernels are queued.

        Both allocators follow the stream's order, so only later work on that stream reuses the
        memory, and both leave what is allocated during a capture to that graph alone.
        """
        device, size_bytes = self.family.loaded.device, plan.allocated_bytes
        current, empty = self.family.streams
        runs: dict[Hashable, Run] = {}

        def run_at(address: int, stream: int) -> None:
            if (run := runs.get(address)) is None:
                placed = {**variables, WORKSPACE_ADDRESS: address}
                run = plan.launcher.place(plan.launches, placed, tensors)
                remember(runs, address, run, _VARIANTS_REMEMBERED)
            run(stream)

        def run(stream: int) -> None:
            # On any other stream, a capture may be under way that torch knows nothing of.
            if empty and stream == current():
                memory = empty(size_bytes)
                run_at(memory.data_ptr(), stream)
                return
            address = device.allocate(size_bytes, stream)
            try:
                run_at(address, stream)
            finally:
                device.free(address, stream)

        return run


class Call(dict[Partition | None, Run]):
    """Its run on each part of the device, prepared when first needed.

    To launch it is `call[partitions[stream]](stream)`. `Op` spells that out, which is faster.
    """

    __slots__ = ("_addresses", "_signature", "_tensors")

    def __init__(
        self, signature: Signature, addresses: Sequence[int], tensors: Mapping[str, Tensor]
    ) -> None:
        self._signature, self._addresses, self._tensors = signature, addresses, tensors

    def __missing__(self, partition: Partition | None) -> Run:
        """That partition may be of a stream that has gone, so nothing is planned for it."""
        return lambda stream: self.prepare(stream)(stream)

    def prepare(self, stream: int) -> Run:
        """It asks the driver about the stream, which a repeated launch does not."""
        partition = self._signature.family.loaded.partitions.ask(stream)
        if (run := self.get(partition)) is None:
            run = self._signature.prepare(self._addresses, self._tensors, partition)
            remember(self, partition, run, _VARIANTS_REMEMBERED)
        return run

    def launch_afresh(self, stream: int) -> None:
        """For when a cluster did not fit, so that the stream's SMs are not those remembered."""
        self._signature.forget_plans()
        self.clear()
        self.prepare(stream)(stream)


@contextmanager
def evaluating(manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except _UNEVALUABLE as error:
        raise _unevaluable(manifest, error) from error


def _unevaluable(manifest: Manifest, error: Exception) -> ArtifactError:
    return ArtifactError(f"the manifest of {manifest.name} cannot be evaluated: {error!r}")
