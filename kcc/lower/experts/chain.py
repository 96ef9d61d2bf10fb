"""One way through an expert layer, for some range of tokens, and the routes that it can take.

    sorted      sort → first matmul → second matmul → combine
    unsorted           first matmul → second matmul → combine

Each matmul is planned on its own. A route takes one plan of each.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from kcc.dtypes import DTYPES
from kcc.frontend import Spec
from kcc.frontend.experts import experts_of, matmuls_of, speaking_of
from kcc.frontend.sections import Schedule
from kcc.frontend.tuning import TunedCase
from kcc.ir import Kernel, verify
from kcc.lower.experts.binding import Binding, Variables, Workspace
from kcc.lower.experts.combine import Combine
from kcc.lower.experts.sort import Sort, sorts
from kcc.lower.interfaces import LaunchStage
from kcc.lower.launch.call import Chosen, Matmul, Planner, choose
from kcc.lower.launch.routes import launch_of
from kcc.lower.launch.signature import tensor_rules
from kcc.lower.plan.parameters import require
from kcc.lower.problem.grouping import Grouping, Slots, SortedSlots
from kcc.lower.search.candidates import candidates
from kcc.lower.search.cost import Cost
from kcc.lower.search.planner import serves_every_call
from kcc.lower.symbolic import (
    K,
    M,
    N,
    Number,
    Symbolic,
    at_most,
    expression,
    maximum,
    minimum,
    number_of,
)
from kcc.manifest import Route, TensorRule
from kcc.targets import TARGETS

MIDDLE_GLOBAL_SCALE = "middle_global_scale"
_FIRST_NAMES = {"out_global_scale": MIDDLE_GLOBAL_SCALE}
_SECOND_NAMES = {"b": "b2", "b_scale": "b2_scale", "b_zero": "b2_zero", "bias": "bias2"}
_SECOND_NAMES |= {"global_scale": "global_scale2", "divisor": MIDDLE_GLOBAL_SCALE}
_UNITS = Symbolic("units")


class Choice(NamedTuple):
    sort: Sort | None
    first: Chosen
    second: Chosen

    @property
    def is_last_resort(self) -> bool:
        return self.first.claims.last_resort or self.second.claims.last_resort


class Chain:
    def __init__(
        self,
        spec: Spec,
        tokens: tuple[int, int],
        is_sorted: bool,
        tuning: Sequence[TunedCase],
        planner: Planner,
    ) -> None:
        self.tokens, self._spec, self._experts = tokens, spec, experts_of(spec)
        self._suffix, target = "_unsorted" * (not is_sorted), TARGETS[spec.target]
        self._specs, self.plans = matmuls_of(spec, tokens), list[list[Chosen]]()
        for number, name in enumerate(("_first", "_second")):
            cases = [self._case_of(number, each) for each in tuning]
            with speaking_of(spec, number):
                grouping = self._grouping(self._specs[number], is_sorted)
                matmul = Matmul(self._specs[number], cases, grouping, name + self._suffix)
                self.plans.append(choose(matmul, planner))
        self._combine = Combine(target, self._experts, DTYPES[spec.out.dtype], is_sorted)
        self._sorts: Sequence[Sort | None] = (
            sorts(target, self._experts, clears_scales(spec)) if is_sorted else [None]
        )
        self._workspace = Workspace()
        self._bindings, self._own = self._bind(is_sorted)

    def choices(self) -> Iterator[Choice]:
        """Of the plans that the cost model speaks for."""
        first, second = ([it for it in each if it.claims.modelled] for each in self.plans)
        return map(Choice._make, product(self._sorts, first, second))

    def tuned_choices(self, case: TunedCase) -> Iterator[Choice]:
        def chosen(plans: Sequence[Chosen], keys: Schedule | None) -> Chosen:
            assert keys
            schedule = candidates(plans[0].plan.problem, keys.given())[0].schedule
            return next(each for each in plans if each.plan.schedule == schedule)

        first, second = map(chosen, self.plans, (case.schedule, case.schedule2))
        return (Choice(sort, first, second) for sort in self._sorts)

    def serves_every_call(self, choice: Choice) -> bool:
        pins = self._spec.schedule.given()
        return all(serves_every_call(each.plan, pins) for each in (choice.first, choice.second))

    def cycles(self, stage: Sort | Chosen | None, units: Number = _UNITS) -> Number:
        """Of one stage of a choice. The first matmul's count the combining too."""
        if not isinstance(stage, Chosen):
            return stage.cycles(units) if stage else 0
        number = stage in self.plans[1]
        cycles = Cost(stage.plan).cycles(*self._shape_of(number, *self._fixed_sizes()), units)
        return cycles if number else cycles + self._own.number(expression(self._combine.cycles()))

    def rules(self) -> list[TensorRule]:
        """Of the matmuls' tensors that the caller passes."""
        rules = (
            rule
            for binding, plans in zip(self._bindings, self.plans, strict=True)
            for rule in binding.rules(tensor_rules(plans[0].plan))
        )
        return list({rule.name: rule for rule in rules}.values())

    def route(self, choice: Choice, cost: Number) -> Route:
        # The loader counts the resident workgroups of the first matmul only.
        resident = _UNITS * choice.second.plan.warps.resident_workgroups
        first = self._bindings[0].route(choice.first.route)
        second = self._bindings[1].also({"resident": resident}).route(choice.second.route)
        before = [self._route_of(choice.sort.stage(), "")] if choice.sort else []
        parts = *before, first, second, self._route_of(self._combine.stage(), self._suffix)
        (low, high), requirements = self.tokens, [it for each in parts for it in each.requirements]
        in_range = minimum(at_most(low, M), at_most(M, high))
        requirements.insert(0, require(in_range, f"m must be from {low} to {high}"))
        # The matmuls use what follows the layer's own arrays, one after the other.
        shared_bytes = maximum(*(number_of(each.workspace_bytes) for each in (first, second)))
        return Route(
            requirements=tuple(dict.fromkeys(requirements)),
            cost=expression(cost),
            launches=tuple(launch for each in parts for launch in each.launches),
            workspace_bytes=expression(self._workspace.size_bytes + shared_bytes),
            matmul=len(before) + first.matmul,
            second_matmul=len(before) + len(first.launches) + second.matmul,
        )

    def other_kernels(self, choices: Sequence[Choice]) -> Iterator[Kernel]:
        stages = [(sort.stage(), "") for sort in dict.fromkeys(it.sort for it in choices) if sort]
        for stage, suffix in *stages, (self._combine.stage(), self._suffix):
            kernel = stage.build(stage.symbol("") + suffix)
            verify(kernel, self._combine.target.lane_copy_bytes)
            yield kernel

    def _grouping(self, matmul: Spec, is_sorted: bool) -> Grouping | None:
        count, choices = self._experts.count, self._experts.choices
        if not is_sorted:
            return Slots(count, choices)
        # That leaves the rows of slots with no expert unwritten.
        by_tokens = matmul.a.is_prepared and not clears_scales(self._spec)
        return SortedSlots(count, choices) if by_tokens else None

    def _route_of(self, stage: LaunchStage, suffix: str) -> Route:
        launch = launch_of(stage, stage.symbol("") + suffix)
        return self._own.route(Route(tuple(stage.requirements), 0, (launch,)))

    def _fixed_sizes(self) -> tuple[Number, Number, Number]:
        """The layer's. Those that are fixed fold into constants."""
        n, k = (
            bounds[0] if bounds and bounds[0] == bounds[1] else size
            for bounds, size in ((self._spec.shape.n, N), (self._spec.shape.k, K))
        )
        return M, n, k

    def _shape_of(
        self, matmul: int, m: Number, n: Number, k: Number
    ) -> tuple[Number, Number, Number]:
        """From the layer's."""
        columns, slots = self._specs[0].shape.n, m * self._experts.choices
        assert columns
        return (slots, n, self._experts.width) if matmul else (slots, columns[0], k)

    def _case_of(self, matmul: int, case: TunedCase) -> TunedCase:
        schedule = case.schedule2 if matmul else case.schedule
        return TunedCase.model_construct(
            shape=self._shape_of(matmul, *case.shape), schedule=schedule
        )

    def _bind(self, is_sorted: bool) -> tuple[list[Binding], Binding]:
        """The matmuls', and that of the sort and the combining."""
        workspace, layer = self._workspace, self._fixed_sizes()
        sizes = [dict(zip("mnk", self._shape_of(each, *layer), strict=True)) for each in (0, 1)]
        # The layer has a rule of its own for the ids, whose variables stay as they are.
        indices: dict[str, Variables] = {}
        if is_sorted:
            lengths = {
                "offsets": self._experts.count,
                "a_rows": sizes[0]["m"],
                "positions": sizes[0]["m"],
            }
            indices = {name: workspace.place("i32", [each]) for name, each in lengths.items()}

        def results(number: int) -> dict[str, Variables]:
            found, binding = {}, Binding(sizes[number], {})
            for rule in filter(lambda each: each.written, tensor_rules(self.plans[number][0].plan)):
                shape = list(map(binding.number, rule.shape))
                found[rule.name] = workspace.place(rule.dtype, shape, is_padded=rule.name == "out")
            return found

        middle, products = results(0), results(1)
        as_a = {name.replace("out", "a"): array for name, array in middle.items()}
        rest = {"workspace.address": workspace.end}
        own = {**indices, "products": products["out"], "cleared": middle.get("out_scale", {})}
        return [
            Binding(sizes[0] | rest, indices | middle, _FIRST_NAMES),
            Binding(sizes[1] | rest, indices | as_a | products, _SECOND_NAMES),
        ], Binding({"n": layer[1]}, own)


def clears_scales(spec: Spec) -> bool:
    """A tile of the middle may reach rows that were never written, and an instruction must not be
    given an e4m3 scale with its top bit set (PTX ISA, "Alternate Floating-Point Data Formats")."""
    return bool(spec.a.scale and spec.a.scale.dtype == "fp8_e4m3")
