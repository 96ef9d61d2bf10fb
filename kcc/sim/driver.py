"""The simulator as a driver: the loader hands it the arguments that it would hand a card."""

import importlib
import math
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kcc.errors import LaunchError
from kcc.runtime.artifact import Artifact
from kcc.runtime.driver import Tensor, TiledView
from kcc.sim import tensor_map
from kcc.sim.global_memory import AddressSpace, GlobalMemory, LazyArray
from kcc.sim.launch import Configuration, Launch, Program
from kcc.sim.listing import LaunchRecord
from kcc.sim.order import MAX_CLUSTERS, History
from kcc.sim.pending import Pending


class LimitError(LaunchError):
    """A launch that a card would take, but that is beyond the simulator."""


class _InstructionSet(NamedTuple):
    package: str
    """Its `load(assembly, target)` returns a `Program` for each symbol."""
    grid_limits: Callable[[int], tuple[int, int, int]]
    """Given the threads of a workgroup."""


# CUDA's programming guide, "Technical Specifications"; HSA's dispatch packet counts threads in u32.
_PTX = _InstructionSet("kcc.sim.ptx", lambda threads: (2**31 - 1, 65535, 65535))
_AMDGCN = _InstructionSet(
    "kcc.sim.amdgcn", lambda threads: ((2**32 - 1) // threads, 2**32 - 1, 2**32 - 1)
)
# On gfx12, a workgroup's y and z share one register.
_GFX12 = _AMDGCN._replace(grid_limits=lambda threads: ((2**32 - 1) // threads, 65535, 65535))
_TARGETS = {
    **dict.fromkeys(("sm_80", "sm_86", "sm_89", "sm_90a"), _PTX),
    **dict.fromkeys(("sm_100a", "sm_100f", "sm_120a", "sm_121a"), _PTX),
    "gfx942": _AMDGCN,
    "gfx950": _AMDGCN,
    "gfx1250": _GFX12,
}

# A warp may take this many loop trips, and one more for so many elements of its arguments.
_BASE_TRIPS, _ELEMENTS_FOR_A_TRIP, _MAX_TRIPS = 10_000, 8, 2_000_000


@dataclass(frozen=True)
class Tiled:
    """An argument of `SimulatedDriver.run`: a tensor map of an array. `box` is in its order."""

    array: NDArray[Any]
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    padded_fp4: bool = False
    """Each byte holds two values, which `box` counts and a load spreads out."""


class SimulatedDriver:
    """A driver with one device, whose memory is NumPy arrays.

    `units` is the device's number of SMs or compute units. `sample` maps the number of clusters in
    a grid to the indices of those to run. `seed` picks the order in which warps take turns, and
    in which clusters are cancelled. A cluster may cancel `takeovers` others even if the device has
    room for them all. With `skips_repeats`, see `kcc.sim.ptx.repeats`.
    """

    def __init__(
        self,
        target: str,
        *,
        units: int = 4,
        sample: Callable[[int], Iterable[int]] | None = None,
        seed: int = 0,
        takeovers: int = 0,
        skips_repeats: bool = False,
    ) -> None:
        if target not in _TARGETS:
            raise LaunchError(f"the simulator runs {', '.join(_TARGETS)}, not {target}")
        if units < 1:
            raise LaunchError(f"a device needs at least 1 unit, not {units}")
        self.target = target
        self.units = units
        self.launches: list[LaunchRecord] = []
        self._sample = sample or range
        self._seed = seed
        self._takeovers = takeovers
        self._skips_repeats = skips_repeats
        self._addresses = AddressSpace()
        self._allocated = threading.local()
        self._prepares_operands = False

    def describe(self, name: str, array: object) -> Tensor:
        if isinstance(array, LazyArray):
            address = self._addresses.locate(array)
            return Tensor(address, array.shape, array.strides, array.dtype.name, 0, False, array)
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            kind = f"{type(array).__module__}.{type(array).__qualname__}"
            raise LaunchError(f"{name} is a {kind}, but the simulator takes numeric NumPy arrays")
        if not array.dtype.isnative:
            raise LaunchError(f"{name} is big-endian, but a GPU is little-endian")
        if any(
            step < 0 and size > 1 for step, size in zip(array.strides, array.shape, strict=True)
        ):
            raise LaunchError(f"{name} has a negative stride: {array.strides} bytes")
        address, writable = self._addresses.locate(array), array.flags.writeable
        return Tensor(address, array.shape, array.strides, array.dtype.name, 0, writable, array)

    def device(self, ordinal: int) -> "SimulatedDriver":
        if ordinal != 0:
            raise LaunchError(f"the simulator has only device 0, not {ordinal}")
        return self

    def load(self, artifact: Artifact) -> Mapping[str, "_Function"]:
        if artifact.manifest.target != self.target:
            raise LaunchError(
                f"a kernel for {artifact.manifest.target} cannot run on {self.target}"
            )
        # Then two workgroups may each write a scale to one word of the workspace, which is no race.
        routes = artifact.manifest.routes
        self._prepares_operands |= any(each.matmul or each.second_matmul for each in routes)
        functions = {}
        for kernel in artifact.manifest.kernels:
            configuration = Configuration(
                kernel.threads,
                kernel.cluster_size,
                kernel.dynamic_shared_bytes,
                kernel.starts_early,
                kernel.resources.registers,
            )
            symbol = kernel.symbol
            functions[symbol] = _Function(self, artifact.assembly, symbol, configuration)
        return functions

    def encode_tensor_map(self, view: TiledView) -> bytes:
        if _TARGETS[self.target] is not _PTX:
            raise LaunchError(f"{self.target} has no tensor maps")
        if view.element_bytes == tensor_map.PADDED_FP4 and self.target == "sm_90a":
            raise LaunchError("sm_90a has no tensor maps of padded fp4")
        return tensor_map.encode(view)

    def tensor_map_encoder(self, view: TiledView) -> Callable[[int], bytes]:
        return lambda address: self.encode_tensor_map(view._replace(address=address))

    def allocate(self, size_bytes: int, stream: int) -> int:
        """A workspace full of 0xFF, which is NaN. This thread's launches reach it until `free`."""
        memory = np.full(size_bytes, 0xFF, np.uint8)
        # Races are tracked by element, so words cost a quarter as much as bytes.
        by_bytes = size_bytes % 4 or self._prepares_operands
        tensor = self.describe("workspace", memory if by_bytes else memory.view(np.uint32))
        self._allocated.workspace = tensor
        return tensor.address

    def free(self, address: int, stream: int) -> None:
        del self._allocated.workspace

    def written(self, array: NDArray[Any]) -> NDArray[np.bool_]:
        """Which elements of an argument any launch on this driver has written."""
        return self._addresses.written(array)

    def run(
        self,
        assembly: str,
        arguments: Sequence[NDArray[Any] | Tiled | np.generic],
        configuration: Configuration,
        grid: Sequence[int] = (1,),
        symbol: str | None = None,
    ) -> LaunchRecord:
        """Run bare text, which has no manifest. `symbol` may be left out if there is one kernel.

        An array is passed as its address, and a NumPy scalar by value.
        """
        tensors, packed = {}, []
        for index, argument in enumerate(arguments):
            if isinstance(argument, np.generic):
                packed.append(argument.tobytes())
                continue
            array, name = argument.array if isinstance(argument, Tiled) else argument, f"arg{index}"
            tensors[name] = tensor = self.describe(name, array)
            if isinstance(argument, Tiled):
                layout = array.shape[::-1], array.strides[-2::-1], argument.box[::-1]
                view = TiledView(array.itemsize, tensor.address, *layout, argument.swizzle_bytes)
                if argument.padded_fp4:
                    extents = 2 * view.extents[0], *view.extents[1:]
                    view = view._replace(element_bytes=tensor_map.PADDED_FP4, extents=extents)
                packed.append(self.encode_tensor_map(view))
            else:
                packed.append(tensor.address.to_bytes(8, "little"))
        _Function(self, assembly, symbol, configuration).prepare(grid, packed, tensors)(0)
        return self.launches[-1]


class _Function:
    def __init__(
        self,
        driver: SimulatedDriver,
        assembly: str,
        symbol: str | None,
        configuration: Configuration,
    ) -> None:
        programs = _programs(assembly, driver.target)
        if symbol is None and len(programs) == 1:
            (symbol,) = programs
        if symbol is None or symbol not in programs:
            found = ", ".join(programs) or "none"
            raise LaunchError(f"the assembly has no kernel {symbol}; it has {found}")
        self._driver, self._symbol, self._configuration = driver, symbol, configuration
        self._program = programs[symbol]
        # A real device always has room for one cluster, however small `units` makes this one.
        size = configuration.cluster_size
        clusters = max(1, driver.units * self._program.admit(configuration) // size)
        self.resident_workgroups = clusters * size

    def prepare(
        self, grid: Sequence[int], arguments: Sequence[bytes], tensors: Mapping[str, Tensor]
    ) -> Callable[[int], None]:
        x, y, z = (*grid, 1, 1)[:3]
        limits = _TARGETS[self._driver.target].grid_limits(self._configuration.threads)
        if not all(1 <= size <= limit for size, limit in zip((x, y, z), limits, strict=True)):
            raise LaunchError(f"the grid {x, y, z} must lie between (1, 1, 1) and {limits}")
        if x % (size := self._configuration.cluster_size):
            raise LaunchError(f"the grid {x, y, z} is not made of whole clusters of {size}")
        given, wanted = [len(each) for each in arguments], list(self._program.argument_sizes)
        if given != wanted:
            raise LaunchError(f"{self._symbol} takes arguments of {wanted} bytes, not {given}")
        return lambda stream: self._launch((x, y, z), arguments, tensors)

    def _launch(
        self, grid: tuple[int, int, int], arguments: Sequence[bytes], tensors: Mapping[str, Tensor]
    ) -> None:
        driver, listing = self._driver, self._program.listing
        tensors = {**tensors, **vars(driver._allocated)}
        size = self._configuration.cluster_size
        clusters = math.prod(grid) // size
        chosen = _choose(driver._sample, clusters)
        room = self.resident_workgroups // size
        pending = Pending(chosen, grid, size, room, driver._takeovers, driver._seed)
        history = History(listing)
        elements = sum(math.prod(tensor.shape) for tensor in tensors.values())
        launch = Launch(
            self._configuration,
            grid,
            arguments,
            history,
            GlobalMemory(tensors, driver._addresses, history),
            random.Random(driver._seed),
            min(_BASE_TRIPS + elements // _ELEMENTS_FOR_A_TRIP, _MAX_TRIPS),
            [0] * len(listing.statements),
            pending,
            skips_repeats=driver._skips_repeats,
        )
        with np.errstate(all="ignore"):  # a GPU overflows in silence
            for x, y, z in pending.start_each():
                self._program.run(launch, [(x + rank, y, z) for rank in range(size)])

        totals = np.add(launch.executions, launch.repeated_executions).tolist()
        ran = [pair for pair in zip(listing.statements, totals, strict=True) if pair[1]]
        executions: Counter[int] = Counter()
        for statement, count in ran:
            executions[statement.line] = max(executions[statement.line], count)
        forms = frozenset(statement.form for statement, _ in ran)
        counts = clusters, len(chosen), executions, +launch.bank_conflicts
        rest = forms, listing.main_loop, tuple(pending.cancelled)
        driver.launches.append(LaunchRecord(self._symbol, grid, *counts, *rest))


@lru_cache(maxsize=4)
def _programs(assembly: str, target: str) -> Mapping[str, Program]:
    load = importlib.import_module(_TARGETS[target].package).load
    programs: Mapping[str, Program] = load(assembly, target)
    return programs


def _choose(sample: Callable[[int], Iterable[int]], clusters: int) -> list[int]:
    chosen: set[int] = set()
    for index in sample(clusters):
        if not 0 <= index < clusters:
            raise LaunchError(f"the sample names cluster {index}, but the grid has {clusters}")
        chosen.add(int(index))
        if len(chosen) > MAX_CLUSTERS:
            raise LimitError(f"the simulator runs at most {MAX_CLUSTERS} clusters; take a sample")
    return sorted(chosen)
