"""The epilogue's first phase, on the sums that a lane holds.

It is written for one element, so it serves every target, and the second kernel of a split too.
"""

from functools import cache
from math import prod

from kcc.frontend.program.nodes import Apply, Node, Number, Split, Sum, walk
from kcc.ir import Type, Value
from kcc.ir.types import F32
from kcc.lower import symbolic
from kcc.lower.kernel import Context, Item, WarpTile
from kcc.lower.kernel.scales import ScaleVector
from kcc.lower.layouts import Footprint
from kcc.lower.output.functions import FUNCTIONS
from kcc.lower.plan import Constants, Tiling
from kcc.lower.problem import Epilogue
from kcc.lower.problem.epilogue import Load

_ACTIVATION_INSTRUCTIONS = 6
"""The cost model's unit. A function that takes about as many or more counts as one."""


def first_phase_registers(tiling: Tiling) -> int:
    """For a kernel that sends its loads out before the main loop, so that they live through it."""
    vectors = (each.tensor for each in tiling.epilogue.early_loads if each.tensor.inner_axes)
    return sum(map(tiling.loads_of, vectors))


def first_phase_cycles(tiling: Tiling, constants: Constants) -> symbolic.Number:
    """For one tile."""
    nodes = (each for each in walk([tiling.epilogue.first_phase]) if isinstance(each, Apply))
    counts = [FUNCTIONS[each.function].instructions for each in nodes]
    slow = sum(each >= _ACTIVATION_INSTRUCTIONS for each in counts)
    quick = sum(each for each in counts if each < _ACTIVATION_INSTRUCTIONS)
    activations = slow + quick // _ACTIVATION_INSTRUCTIONS
    return prod(tiling.out_tile) * activations * constants.activation_percent // 100


class FirstPhase:
    """On the sums that a lane holds, which lie at `footprint` from `corner`."""

    def __init__(
        self, context: Context, epilogue: Epilogue, footprint: Footprint, corner: Item
    ) -> None:
        self._context, self._epilogue = context, epilogue
        self._footprint, self._corner = footprint, corner
        self._loaded: dict[str, WarpTile] = {}

    def load(self) -> None:
        """Start reading what it needs from global memory."""
        for load in self._epilogue.early_loads:
            read = self._vector if load.tensor.inner_axes else self._scalar
            self._loaded[load.tensor.name] = read(load)

    def applied_to(self, sums: WarpTile) -> WarpTile:
        build = self._context.build

        @cache  # So that what depends only on a row or a column is worked out once.
        def call(function: str, *arguments: Value) -> Value:
            return FUNCTIONS[function].emit(*arguments)

        @cache
        def uniform(node: Node) -> Value:
            if isinstance(node, Number):
                return build.constant(float(node.value), F32)
            return build.lift(self._corner.k.chunk)

        @cache
        def at(node: Node, row: int, column: int) -> Value:
            match node:
                case Sum():
                    return sums(row, column)
                case Load(tensor=tensor):
                    return self._loaded[tensor.name](row, column)
                case Split((whole,), side=side):
                    return at(whole, row, column + side * self._footprint.gate_columns)
                case Apply(arguments, function):
                    return call(function, *(at(each, row, column) for each in arguments))
            return uniform(node)

        return lambda row, column: at(self._epilogue.first_phase, row, column)

    def _vector(self, load: Load) -> WarpTile:
        vector = ScaleVector(self._context, self._footprint, load.tensor)
        at = vector.lookup(vector.load(self._corner))
        return lambda *position: at(position[vector.axis])

    def _scalar(self, load: Load) -> WarpTile:
        context, build = self._context, self._context.build
        address = context.address_of(load.tensor, group=self._corner.group)

        def read() -> Value:
            return build.value("global.load", address, result=Type(load.tensor.dtype.name)).to(F32)

        if not load.tensor.optional:
            value = read()
        else:
            is_omitted = build.value("address", context.parameters[load.tensor.name]).equals(0)
            value = build.branch(is_omitted, lambda: build.constant(load.default, F32), read)
        return lambda *_: value
