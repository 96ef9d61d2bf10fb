"""What a part is. It owns its options, rules, shared memory, registers, cycles and code.

A kernel has one `Pipeline`, one `Matrix`, some `Copy` parts, one `Store`, one `Split`, one
`Prologue`, and one part for how scales are loaded. Parts are stateless, and every method of `Part`
has a default that adds nothing. To write code, a part makes a short-lived object, whose protocol
stands beside it here.

Matrix and copy parts come in two kinds, one for each kind of pipeline. *Ring* parts run loops of
their own and meet at mbarriers. *Step* parts carry out single steps, in the pipeline's order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

from kcc.ir import Index, Kernel, Value
from kcc.lower.kernel import Context, Item, KRange, Place, Ring, WarpTile, Work
from kcc.lower.kernel.stealing import Stealing
from kcc.lower.kernel.steps import Fragment, Move, Multiply
from kcc.lower.kernel.trip_scales import Found
from kcc.lower.kernel.work import Persistent, SingleTile
from kcc.lower.layouts import largest_power_of_two_in
from kcc.lower.plan import (
    Arena,
    Array,
    Budget,
    Constants,
    Cycles,
    Family,
    Feed,
    LaunchCycles,
    Memory,
    Options,
    Parameter,
    Pins,
    Plan,
    Rules,
    Schedule,
    Staging,
    Stream,
    Tiling,
    Workload,
)
from kcc.lower.plan.parameters import array_of, parameters_of
from kcc.lower.problem import Epilogue, Problem, Shape, Tensor
from kcc.lower.problem.operands import Applied
from kcc.lower.symbolic import Number
from kcc.manifest import Requirement


class Part:
    """The questions that any part may answer: first for the search, then for one schedule."""

    name: ClassVar[str]
    private_keys: ClassVar[tuple[str, ...]] = ()
    """Those of its options that a spec may not give."""
    service_warps: ClassVar[int] = 0
    """How many warps it always needs, beside those that hold sums."""
    spare_registers: ClassVar[int] = 0
    """What it would like left free, beyond what `registers` counts."""

    def options(self, problem: Problem, pins: Pins, fine: bool) -> Options:
        """The schedule keys that it brings. `fine` asks for more tiles than usual."""
        return {}

    def pointless_keys(self, plan: Plan, shape: Shape, tiles: int) -> Iterable[str]:
        """Those of its keys that the plan turns on, though they can gain nothing at this shape.

        The tuner spends no time on such a plan, unless the spec pins those keys.
        """
        return ()

    def variations(self, plan: Plan) -> Options:
        """Values of its keys that the model cannot rank. The tuner tries them on its best plans."""
        return {}

    def keys_for_sharing(self, plan: Plan, stages: int) -> Pins:
        """What to change when the ring is cut to `stages`, so that workgroups share a unit."""
        return {}

    def key_rules(self, problem: Problem, schedule: Schedule) -> Rules:
        yield from ()

    def tile_rules(self, tiling: Tiling) -> Rules:
        yield from ()

    def reserve(self, tiling: Tiling, arena: Arena) -> None:
        """Ask for shared memory."""

    def registers(self, tiling: Tiling, memory: Memory) -> int:
        """What it keeps through the main loop, in each lane that holds sums."""
        return 0

    def service_registers(self, tiling: Tiling, memory: Memory) -> int:
        """What each lane of its service warps needs."""
        return 0

    def count_service_warps(self, tiling: Tiling, memory: Memory, budget: Budget) -> int:
        return self.service_warps

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        return Cycles()

    def fetches_early(self, plan: Plan) -> bool:
        """Whether it keeps memory busy while the previous kernel ends."""
        return False

    def launch_cycles(self, plan: Plan, constants: Constants, workload: Workload) -> LaunchCycles:
        return LaunchCycles()

    def fallback(self, plan: Plan, alone: bool) -> Pins:
        """If it cannot serve every call on every part of a card, the keys that would mend that.

        An artifact keeps a plan of which no part says so. If this one is to stand `alone`, that
        one replaces it.
        """
        return {}

    def requirements(self, plan: Plan) -> Iterable[Requirement]:
        """What must hold of a call, for the loader to take this plan."""
        return ()

    def symbol_words(self, plan: Plan) -> Iterable[str]:
        """What it adds to the kernel's name."""
        return ()


# Copies.


class Copy(Part, ABC):
    """Brings tiles from global memory into the ring."""

    def layer_depth(self, problem: Problem, schedule: Schedule) -> int:
        """How much of K one panel of shared memory holds."""
        return largest_power_of_two_in(schedule.tile[2], problem.line_depth)

    @abstractmethod
    def streams(self, tiling: Tiling, feeds: Sequence[Feed]) -> Iterable[Stream]:
        """For the feeds that it can move. The next copy part is offered the rest."""

    def stream_rules(self, tiling: Tiling, streams: Sequence[Stream]) -> Rules:
        """For the streams that this part moves."""
        yield from ()

    def parameters(self, plan: Plan, stream: Stream) -> Iterable[Parameter]:
        return parameters_of(plan.problem.tensors[stream.tensor])


class RingCopy(Copy):
    @abstractmethod
    def arrivals(self, plan: Plan) -> int:
        """How many arrivals it makes on each stage's `full` barrier."""

    def initialise(self, context: Context) -> None:
        """One thread runs this at the kernel's start."""

    def start_early(self, context: Context, work: Work) -> bool:
        """All threads run this, while the stream's previous kernel may still be running.

        It returns True if this part will itself say when the next kernel may start.
        """
        return False

    @abstractmethod
    def produce(self, context: Context, ring: Ring, work: Work, warp: Value) -> None:
        """The whole life of its service warps. `warp` counts among them."""


class StepCopier(Protocol):
    no_copy: Value
    """The token of a copy that was never made."""

    def k_tile(self, trip: Index) -> Value:
        """Which tile of K it loads for a trip."""

    def source(self, tensor: str, trip: Index) -> Any:
        """Where a trip's tile is, in the form that the methods below take."""

    def copy(self, move: Move, source: Any, stage: Index) -> Value:
        """Returns the token that says when it has landed."""

    def fetch(self, move: Move, source: Any) -> Value: ...

    def write(self, move: Move, data: Value, source: Any, stage: Index) -> None: ...


class StepCopy(Copy):
    @abstractmethod
    def code(self, context: Context, item: Item) -> StepCopier: ...


# Matrix instructions.


class Matrix(Part):
    from_ring: ClassVar[tuple[Applied, ...]] = ()
    """Of the scales that its lanes apply, those that it wants in the ring. It loads the rest."""

    def families(self, problem: Problem) -> Iterable[Family]:
        """Further kinds of schedule. They must keep the order in which K is summed."""
        return ()

    def families_for_few_tiles(self, problem: Problem) -> Iterable[Family]:
        """For shapes that cannot fill the card. Each is also tried with K split."""
        return (Family({}, {}, is_usual=True),)

    def pair_size(self, schedule: Schedule) -> int:
        """How many workgroups share each instruction, each with its own part of B."""
        return 1

    def step_depth(self, problem: Problem, schedule: Schedule, layer_depth: int) -> int:
        return problem.step_depth

    def sum_registers(self, tiling: Tiling) -> int:
        rows, columns = tiling.warp_tile
        return rows * columns // tiling.target.warp_lanes

    def resident_workgroups(
        self, tiling: Tiling, memory: Memory, budget: Budget, threads: int
    ) -> int:
        """How many the assembler must leave room for on a unit."""
        return 1


class SumHooks(NamedTuple):
    """A multiplier calls each of these once for a tile."""

    load_ahead: Callable[[], None]
    """At or near the start, since a last trip may be far too short to hide a load."""
    after_last_stage: Callable[[], None] = lambda: None
    """Once it has no more stages to wait for."""


class RingMultiplier(Protocol):
    def initialise(self, writers: int) -> None:
        """One thread sets up the barriers. `writers` arrive to fill each stage."""

    def open(self) -> None:
        """All threads run this. It ends in a barrier, after which the ring may be used."""

    def serve(self, work: Work, warp: Value) -> None:
        """The whole life of its service warps, if it has any. `warp` counts among them."""

    def sum_tile(self, item: Item, place: Place, hooks: SumHooks) -> tuple[WarpTile, Place]:
        """A warp's sums, and the place after the last stage that they took."""

    def close(self) -> None:
        """All threads run this, at the kernel's end."""


class RingMatrix(Matrix, ABC):
    frees_stages_itself: ClassVar[bool] = False
    """Whether the matrix unit, and not a warp, says that a stage has been read."""

    @abstractmethod
    def code(self, context: Context, ring: Ring) -> RingMultiplier: ...


Sums = dict[tuple[int, int], Value]
"""A warp's accumulators, by the row and column of their atom."""
Held = Mapping[Fragment, Value]


class StepMultiplier(Protocol):
    zero: Value

    def zeros(self) -> Sums: ...

    def read(self, fragment: Fragment, stage: Index) -> Value: ...

    def load_scales(self, corner: Item, k_tile: Index) -> Found:
        """What it needs to widen a trip's B, or to find that trip's scales in their words."""

    def multiplier(self, scales: Found) -> Callable[[Multiply, Held, Value], Value]:
        """A function that adds one product to a sum. It is good for one trip."""

    def promote(
        self, add: Callable[..., Value], multiply: Multiply, total: Value, part: Value
    ) -> Value: ...

    def collect(self, sums: Sums) -> WarpTile: ...


class StepMatrix(Matrix, ABC):
    @abstractmethod
    def fragments_of(self, plan: Plan, multiply: Multiply) -> Iterator[Fragment]:
        """Those that one multiply needs in registers."""

    @abstractmethod
    def code(self, context: Context, item: Item) -> StepMultiplier: ...


# Stores and splits.

Stores = list[Value]
"""For each staging buffer, the token of the last store from it."""
Locate = Callable[[Item, Value, Value, int], tuple[Value, Value]]
"""From a row, a column and a half of N in an item, to the row and column at which it is stored."""


class Storer(Protocol):
    def no_stores(self) -> Stores: ...

    def load(self, corner: Item) -> None:
        """Start reading what it needs from global memory."""

    def store(self, corner: Item, values: WarpTile, stores: Stores) -> Stores: ...


class Store(Part, ABC):
    """Takes a warp's results to global memory."""

    def epilogue(self, stored: Epilogue) -> Epilogue:
        """What the kernel is to store, as this part sees it."""
        return stored

    @abstractmethod
    def staging(self, tiling: Tiling, arena: Arena) -> Staging:
        """Its buffers, once the rings have been sized."""

    def tensor_maps(self, plan: Plan, destination: Array) -> Iterable[Parameter]:
        return ()

    @abstractmethod
    def parameters(self, plan: Plan, destination: Array) -> Iterable[Parameter]: ...

    @abstractmethod
    def code(self, context: Context, locate: Locate) -> Storer: ...


class LaunchStage(NamedTuple):
    """One launch of a call. A call's stages run in order."""

    symbol: Callable[[str], str]
    """Its kernel's, from the plan's. Stages of one symbol have one kernel between them."""
    build: Callable[[str], Kernel]
    parameters: Sequence[Parameter]
    grid: tuple[Number, Number]
    requirements: Sequence[Requirement] = ()
    workspace_bytes: Number = 0


class Prologue(Part):
    """Makes what the matmul reads from what the caller passed. By default, they are the same."""

    name = "no_prologue"

    def earlier_stages(self, plan: Plan) -> Iterable[LaunchStage]:
        return ()


class Split(Part):
    """Shares K among workgroups, and brings their sums together. By default, it does neither."""

    def options(self, problem: Problem, pins: Pins, fine: bool) -> Options:
        """K is split only in a family, or if the spec asks."""
        return {"split_k": (1,), "reduction": ("ordered",)}

    def families(self, problem: Problem, unsplit: Family) -> Iterable[Family]:
        """The ways in which it offers to split that family's plans."""
        return ()

    def tensors(self, problem: Problem) -> Iterable[Tensor]:
        """The call's, as it needs them to be."""
        return problem.arguments

    def epilogue(self, problem: Problem) -> Epilogue:
        """What the matmul kernel stores."""
        return problem.epilogue

    def cluster_chunks(self, schedule: Schedule) -> int:
        return 1

    def chunks(self, plan: Plan, k: Number) -> Number:
        """Into how many it cuts this K."""
        return plan.schedule.split_k

    def grid_chunks(self, plan: Plan) -> Number:
        """The size of the grid's y: how many chunks of K have workgroups of their own."""
        return 1

    def destination(self, plan: Plan) -> Array:
        """Where the matmul kernel's output lies."""
        return array_of(plan.tiling.epilogue.tensor)

    def later_stages(self, plan: Plan) -> Iterable[LaunchStage]:
        return ()

    def work(self, context: Context) -> Work:
        """The items of this workgroup. By default, all have the same range of K."""
        if context.tiling.steals_tiles:
            return Stealing(context, self.k_range(context))
        iterator = Persistent if context.tiling.loops_over_tiles else SingleTile
        return iterator(context, self.k_range(context))

    def k_range(self, context: Context) -> KRange:
        return KRange(context.k_tiles)

    def initialise(self, context: Context) -> None:
        """One thread runs this at the kernel's start."""

    def locate(
        self, context: Context, item: Item, row: Value, column: Value, half: int
    ) -> tuple[Value, Value]:
        """See `Locate`."""
        return row, column

    def finish(
        self, context: Context, sums: WarpTile, store: Callable[[WarpTile], Stores], stores: Stores
    ) -> Stores:
        """Have `store` finish and store a warp's sums. Returns the stores still in flight."""
        return store(sums)


# Pipelines.


class MainLoop(Protocol):
    def run(self, initialise: Callable[[], None], compute: Callable[[Any], None]) -> None:
        """Have the warps that hold sums call `compute` with their place in the ring.

        If the kernel has mbarriers, one thread first calls `initialise`.
        """

    def sum_tile(
        self, item: Item, place: Any, load_ahead: Callable[[], None]
    ) -> tuple[WarpTile, Any]:
        """Sum an item, and return the new place in the ring.

        It calls `load_ahead` once, while enough multiplies remain to hide a load.
        """


class Pipeline(Part, ABC):
    """Orders the copies and the multiplies."""

    loops_over_tiles: ClassVar[bool]
    turns: ClassVar[int] = 1
    roles: Sequence[Part] = ()
    """The parts that may have service warps, in the order of those warps."""

    @abstractmethod
    def trips_ahead(self, plan: Plan) -> int:
        """How many trips' copies are in flight during a trip."""

    def describe(self, plan: Plan) -> tuple[str, ...]:
        """The order of one trip as lines of text, if it has such an order."""
        return ()

    @abstractmethod
    def code(self, context: Context, work: Work) -> MainLoop: ...


@dataclass(frozen=True, eq=False)
class Parts:
    pipeline: Pipeline
    matrix: Matrix
    copies: tuple[Copy, ...]
    store: Store
    split: Split
    prologue: Prologue
    scales: Part

    @cached_property
    def all(self) -> tuple[Part, ...]:
        """This order is that of their regions of shared memory, requirements and symbol words."""
        others = self.store, self.split, self.prologue, self.scales
        return self.pipeline, self.matrix, *self.copies, *others

    @cached_property
    def private_keys(self) -> tuple[str, ...]:
        return tuple(key for part in self.all for key in part.private_keys)

    @cached_property
    def service_warps(self) -> int:
        return sum(part.service_warps for part in self.all)

    def copy_of(self, stream: Stream) -> Copy:
        return next(each for each in self.copies if each.name == stream.copy)
