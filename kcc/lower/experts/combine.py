"""The kernel that ends an expert layer: each token's row of `out`, from the rows of its slots.

Those are the second matmul's *products*. A thread takes one chunk of columns, and adds the slots in
the order of the choices, in f32. It writes every row of `out`, so nothing need be zeroed first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kcc.dtypes import MAX_SIZE, DType
from kcc.frontend.sections import Experts
from kcc.ir import Index, Kernel, Type, Value
from kcc.ir.types import F32, I32, I64, POINTER
from kcc.lower.interfaces import LaunchStage
from kcc.lower.kernel.indices import ExpertIds, sorted_row
from kcc.lower.kernel.row_map import NO_ROW
from kcc.lower.kernel.scope import Scope
from kcc.lower.layouts import CHUNK_BYTES
from kcc.lower.plan import Parameter
from kcc.lower.plan.parameters import expert_id_parameters, require, scalar
from kcc.lower.symbolic import M, N, Number, Symbolic, at_most, ceil_div, equal, minimum
from kcc.targets import Target

WEIGHTS = "expert_weights"
_THREADS = 128
_START_CYCLES = 2500
"""An estimate. It is the same for every route, and so changes no choice."""


@dataclass(frozen=True)
class Combine:
    target: Target
    experts: Experts
    dtype: DType
    """Of the products and of `out`."""
    is_sorted: bool
    """If not, each slot's products are in the row of that number."""

    @property
    def run(self) -> int:
        """A thread's columns."""
        return CHUNK_BYTES * 8 // self.dtype.bits

    def cycles(self) -> Number:
        card, bits = self.target.card, (self.experts.choices + 1) * self.dtype.bits
        return M * N * bits // (8000 * card.memory_gb_per_s // card.clock_mhz) + _START_CYCLES

    def stage(self) -> LaunchStage:
        parameters, workgroups = tuple(self._parameters()), M * ceil_div(N, _THREADS * self.run)
        most = (self.target.max_grid_threads or MAX_SIZE * _THREADS) // _THREADS
        return LaunchStage(
            symbol=lambda _: f"kcc_{self.dtype.name}_combine",
            build=lambda symbol: _Writer(self, parameters).kernel(symbol),
            parameters=parameters,
            grid=(workgroups, 1),
            requirements=[require(at_most(workgroups, most), "out is too large for one grid")],
        )

    def _parameters(self) -> Iterator[Parameter]:
        if self.is_sorted:
            yield scalar("positions", POINTER, Symbolic("positions.address"))
        else:
            yield from expert_id_parameters()
        for name in "products", WEIGHTS, "out":
            yield scalar(name, POINTER, Symbolic(f"{name}.address"))
            yield scalar(f"{name}_pitch", I64, Symbolic(f"{name}.stride0"))
        if self.dtype.name != "f32":
            yield scalar(f"{WEIGHTS}_dtype", I32, Symbolic(f"{WEIGHTS}.dtype"))
        edges = Symbolic("out.address"), Symbolic("out.stride0")
        yield scalar("out_aligned", I32, minimum(*(equal(it % CHUNK_BYTES, 0) for it in edges)))
        yield scalar("n", I32, N)


class _Writer:
    def __init__(self, combine: Combine, parameters: Sequence[Parameter]) -> None:
        self._combine, self._scope = combine, Scope(combine.target, parameters)
        self._build, self._parameters = self._scope.build, self._scope.parameters
        self._choices = range(combine.experts.choices)
        self._type = Type(combine.dtype.name, combine.run)

    def kernel(self, symbol: str) -> Kernel:
        build, run, n = self._build, self._combine.run, self._parameters["n"]
        self._scope.start_after_previous_kernel()
        workgroup, across = build.value("workgroup"), ceil_div(n, _THREADS * run)
        token = (workgroup // across).named("token")
        column = ((workgroup % across * _THREADS + build.value("thread")) * run).named("column")
        with build.when(column < n):
            rows, weights = [self._row(token, each) for each in self._choices], self._weights(token)
            totals = [build.constant(0.0, F32)] * run
            loaded = [self._products(row, column) for row in rows]
            for row, weight, products in zip(rows, weights, loaded, strict=True):
                # A slot with no expert adds nothing, even if its weight is NaN.
                weight = build.select(row.equals(NO_ROW), 0.0, weight)
                values = products.to(Type("f32", run))
                totals = [build.value("fma", values[at], weight, totals[at]) for at in range(run)]
            self._store(token, column, build.vector(totals).to(self._type))
        return build.finish(symbol, _THREADS, shared_bytes=0)

    def _row(self, token: Value, choice: int) -> Value:
        build, experts = self._build, self._combine.experts
        slot = token * experts.choices + choice
        if self._combine.is_sorted:
            return sorted_row(self._scope, slot)
        key = ExpertIds(self._scope, experts.count, experts.choices).key(slot)
        return build.select(key < experts.count, slot, NO_ROW)

    def _weights(self, token: Value) -> list[Value]:
        def load(type: Type) -> list[Value]:
            addresses = (self._address(WEIGHTS, token, each, type) for each in self._choices)
            return [
                self._build.value("global.load", each, result=type).to(F32) for each in addresses
            ]

        if (number := self._parameters.get(f"{WEIGHTS}_dtype")) is None:
            return load(F32)
        narrow = partial(load, Type(self._type.element))
        return self._build.branch(number.equals(0), partial(load, F32), narrow)

    def _products(self, row: Value, column: Value) -> Value:
        """Their rows are padded to whole chunks."""
        build, type = self._build, self._type

        def load() -> Value:
            return build.value(
                "global.load", self._address("products", row, column, type), result=type
            )

        return build.branch(row.equals(NO_ROW), lambda: build.constant(0, type), load)

    def _store(self, token: Value, column: Value, values: Value) -> None:
        build, room = self._build, self._parameters["n"] - column

        def store(at: int, value: Value) -> None:
            build.emit("global.store", self._address("out", token, column + at, value.type), value)

        def by_elements() -> None:
            for at in range(self._combine.run):
                with build.when(room > at):
                    store(at, values[at])

        is_wide = (self._parameters["out_aligned"] > 0) & (room >= self._combine.run)
        build.branch(is_wide, partial(store, 0, values), by_elements)

    def _address(self, name: str, row: Value, column: Index, type: Type) -> Value:
        across = self._build.lift(column).to(I64) * (type.bits // type.length // 8)
        offset = row.to(I64) * self._parameters[f"{name}_pitch"] + across
        return self._build.value("offset", self._parameters[name], offset)
