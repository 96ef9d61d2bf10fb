"""Matrix instructions whose operands are fragments in registers, such as `mma.sync` and MFMA.

Narrow weights are widened at their first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from math import gcd, prod

from kcc.dtypes import DTYPES
from kcc.ir import Index, Type, Value
from kcc.lower.interfaces import Held, Matrix, StepMatrix, StepMultiplier, Sums
from kcc.lower.kernel import Context, Item, WarpTile
from kcc.lower.kernel.steps import Fragment, Multiply
from kcc.lower.kernel.trip_scales import Found, TripScales, scale_registers
from kcc.lower.layouts import Spread
from kcc.lower.matrix.common import ONES, multiply_cycles, read_cycles
from kcc.lower.matrix.fragment_reads import lane_depth, read_depth, reader_of, rows_of_b
from kcc.lower.matrix.fragment_scales import ScaleReader, word_of, word_registers
from kcc.lower.matrix.widening import Widener
from kcc.lower.plan import (
    Budget,
    Constants,
    Cycles,
    Family,
    Memory,
    Options,
    Pins,
    Plan,
    Rules,
    Schedule,
    Tiling,
)
from kcc.lower.plan.registers import SPARE_REGISTERS
from kcc.lower.problem import Problem
from kcc.lower.symbolic import Number
from kcc.targets.occupancy import occupancy

_SIDES = (32, 64, 128, 192, 256)
_WARPS: tuple[tuple[int, int], ...] = (2, 2), (1, 4), (4, 1), (2, 4), (4, 2), (1, 2), (2, 1), (1, 1)
_MOST_RESIDENT = 4
_WIDENED_PER_CYCLE = 24
"""A unit has 64 lanes for such arithmetic, and a weight takes two to four instructions."""
_WRITE_CYCLES = 12
"""An estimate of how long a write from registers to shared memory holds a warp up."""
_DEEP_STEP_ROWS = 96
"""Of A and B together, in a partition. More would leave no registers for a deeper step."""


class FragmentsInRegisters(Matrix, ABC):
    """What such instructions need, whichever pipeline feeds them."""

    @abstractmethod
    def step_rows(self, schedule: Schedule) -> int:
        """Of A and B together, how many a warp holds at once."""

    @abstractmethod
    def operand_registers(self, tiling: Tiling) -> int: ...

    def options(self, problem: Problem, pins: Pins, fine: bool) -> Options:
        line, warps = problem.line_depth, _WARPS
        if problem.operands[1].widened:  # Each warp along m widens the same weights again.
            warps = (1, 4), (1, 8), *warps
        return {
            "tile": list(product((16, *_SIDES), _SIDES, (line, line // 2, line * 2))),
            "warps": tuple(dict.fromkeys(warps)),
        }

    def families_for_few_tiles(self, problem: Problem) -> Iterator[Family]:
        line = problem.line_depth
        tiles = list(product((16, 32, 64), (32, 64, 128), (line, 2 * line)))
        yield Family({}, {"tile": tiles}, is_usual=True)

    def step_depth(self, problem: Problem, schedule: Schedule, layer_depth: int) -> int:
        """A partial sum lasts for one step, so a deeper one has fewer of them to add."""
        is_plain = not (problem.operands[1].widened or problem.instruction.scales)
        if is_plain and problem.promotion_depth and self.step_rows(schedule) <= _DEEP_STEP_ROWS:
            return max(problem.step_depth, gcd(problem.promotion_depth, layer_depth))
        return problem.step_depth

    def tile_rules(self, tiling: Tiling) -> Rules:
        problem, depth = tiling.problem, tiling.schedule.tile[2]
        for operand, scaling in problem.scaled("by the instruction"):
            block = problem.scale_blocks.columns * scaling.depth
            yield (
                not (scaling.packed and depth % block and block % depth),
                "tile",
                f"{operand.name}'s packed scales need k to divide {block} or be a multiple of it",
            )

    def registers(self, tiling: Tiling, memory: Memory) -> int:
        total = self.operand_registers(tiling)
        total += scale_registers(tiling, "by promotion", tiling.footprint, from_ring=False)
        if tiling.problem.operands[1].widened:
            total += scale_registers(tiling, "by widening", rows_of_b(tiling), from_ring=False)
        return total + sum(word_registers(tiling, each) for each in memory.streams if each.scales)

    def cycles(self, plan: Plan, constants: Constants) -> Cycles:
        tiling = plan.tiling
        multiplying: Number = multiply_cycles(tiling)
        # A rate is for the instruction's widest type (CDNA4 ISA, "MFMA instructions").
        widest_bits = max(DTYPES[each].bits for each in plan.problem.instruction.dtypes)
        multiplying //= widest_bits // max(it.multiplied.dtype.bits for it in plan.problem.operands)
        if tiling.promotion_depth:  # The same warps do both, one after the other.
            sums = prod(plan.schedule.tile) // tiling.promotion_depth
            multiplying += sums // 64 * constants.promotion_percent // 100
        written = (it.pieces * it.tile.panels for it in plan.streams if it.path == "register")
        multiplying += sum(written) * _WRITE_CYCLES
        (_, n, k), widening = plan.schedule.tile, plan.problem.operands[1].widened
        widening_cycles = widening * plan.schedule.warps[0] * n * k // _WIDENED_PER_CYCLE
        return Cycles((multiplying, read_cycles(tiling, constants), widening_cycles))


class Fragments(FragmentsInRegisters, StepMatrix):
    name = "fragments"

    def options(self, problem: Problem, pins: Pins, fine: bool) -> Options:
        partitions = [(1, 1), (2, 1), (1, 2)]
        # A trip of one step would read the next one's fragments while all its own are still in use.
        is_one_step = max(problem.step_depth, problem.promotion_depth) >= problem.line_depth
        partitions.insert(0 if is_one_step else 3, (2, 2))
        return {**super().options(problem, pins, fine), "partitions": partitions}

    def families_for_few_tiles(self, problem: Problem) -> Iterator[Family]:
        """Their trips are short, so it takes a deep ring to keep enough bytes in flight."""
        ring = {"load": ("dma", "register"), "stages": (4, 3, 2)}
        for family in super().families_for_few_tiles(problem):
            yield Family({}, {**family.favoured, **ring})
        if problem.target.card.cache_domains == 1:  # Else their many partial sums cross dies.
            tiles = [(128, n, problem.line_depth) for n in (64, 128)]
            yield Family({}, {"tile": tiles, **ring})

    def step_rows(self, schedule: Schedule) -> int:
        sides = zip(schedule.tile, schedule.warps, _partitions(schedule), strict=False)
        return sum(side // warps // parts for side, warps, parts in sides)

    def tile_rules(self, tiling: Tiling) -> Rules:
        yield from super().tile_rules(tiling)
        (down, across), (parts_m, parts_n) = tiling.atoms, _partitions(tiling.schedule)
        yield (
            down % parts_m == 0 and across % parts_n == 0,
            "partitions warps tile",
            f"a warp has {down} bands of {tiling.atom[0]} along m and {across} along n, "
            "which partitions must divide",
        )

    def operand_registers(self, tiling: Tiling) -> int:
        (parts_m, parts_n), operands = _partitions(tiling.schedule), tiling.problem.operands
        warp_bytes = 4 * tiling.target.warp_lanes
        a, b, wide = (
            tiling.warp_tile[each.axis] * each.bytes_of(tiling.step_depth) // warp_bytes
            for each in (*operands, operands[1].multiplied)
        )
        step, steps = a // parts_m + b // parts_n, tiling.layer_depth // tiling.step_depth
        widened = operands[1].widened * (steps if parts_m > 1 else 1) * wide // parts_n
        if parts_m == parts_n == 1:
            return 2 * step + widened
        # Partitions run down m first, so all of A is kept for a layer if there is a second column.
        kept = (a if parts_n > 1 else a // parts_m) + b // parts_n
        return steps * kept + step + widened

    def resident_workgroups(
        self, tiling: Tiling, memory: Memory, budget: Budget, threads: int
    ) -> int:
        registers = min(budget.limit, budget.sums + budget.working + SPARE_REGISTERS)
        found = occupancy(tiling.target, threads, registers, memory.size_bytes)
        return max(1, min(found.workgroups, _MOST_RESIDENT))

    def fragments_of(self, plan: Plan, multiply: Multiply) -> Iterator[Fragment]:
        return fragments_of(plan, multiply)

    def code(self, context: Context, item: Item) -> StepMultiplier:
        return FragmentMultiplier(context, item)


def _partitions(schedule: Schedule) -> tuple[int, int]:
    assert schedule.partitions
    return schedule.partitions


def fragments_of(plan: Plan, multiply: Multiply) -> Iterator[Fragment]:
    for stream in plan.streams:
        fragment = Fragment(stream.tensor, multiply[stream.operand.axis], multiply.step)
        yield word_of(plan.tiling, stream, fragment) if stream.scales else fragment


class FragmentMultiplier:
    def __init__(self, context: Context, item: Item) -> None:
        self._context, self._plan, self._build = context, context.plan, context.build
        self._tiling, self._instruction = context.tiling, context.plan.problem.instruction
        self._atom, self._positions = (
            self._tiling.atom,
            Spread(self._tiling.result.element).positions,
        )
        streams = self._plan.streams
        self._operands = {it.tensor: reader_of(context, it) for it in streams if it.is_operand}
        self._words = {it.tensor: ScaleReader(context, it, item) for it in streams if it.scales}
        self.zero = self._build.constant(0, Type("f32", len(self._positions)))
        b = self._plan.problem.operands[1]
        self._widening_scales = TripScales(
            context,
            "by widening",
            rows_of_b(self._tiling),
            read_depth(self._tiling, b),
            lane_depth(context, b) if b.widened else 0,
        )

    def zeros(self) -> Sums:
        def zero() -> Value:
            if not self._plan.registers.has_accumulator_file:
                return self.zero
            return self._build.value("mma.zero", result=self.zero.type)

        rows, columns = self._tiling.atoms
        return {(row, column): zero() for row in range(rows) for column in range(columns)}

    def read(self, fragment: Fragment, stage: Index) -> Value:
        reader = self._operands.get(fragment.tensor) or self._words[fragment.tensor]
        return reader.read(fragment, stage).named(fragment.tensor)

    def load_scales(self, corner: Item, k_tile: Index) -> Found:
        found = self._widening_scales.load(corner, k_tile)
        return found | {key: it for each in self._words.values() for key, it in each.find(k_tile)}

    def multiplier(self, scales: Found) -> Callable[[Multiply, Held, Value], Value]:
        b = self._plan.problem.operands[1]
        word = cache(lambda at, held: self._words[at.tensor].shifted(at, held, scales))
        if not b.widened:
            return partial(self._multiply, word)
        widener, reader = Widener(self._context), self._operands[b.name]
        group = widener.groups(self._widening_scales, scales)

        @cache
        def widened(fragment: Fragment, codes: Value) -> Value:
            row, start = fragment.band * self._atom[1], fragment.step * self._tiling.step_depth
            loads = reader.loads
            shares = (self._share(codes, number, len(loads)) for number in range(len(loads)))
            groups = (group(row + down, start + depth) for down, depth in loads)
            return reader.arranged(list(map(widener.words, shares, groups)))

        def multiply(multiply: Multiply, held: Held, sum: Value) -> Value:
            fragment = Fragment(b.name, multiply.column, multiply.step)
            wide = widened(fragment, held[fragment])
            return self._multiply(word, multiply, {**held, fragment: wide}, sum)

        return multiply

    def _multiply(
        self, word: Callable[[Fragment, Value], Value], multiply: Multiply, held: Held, sum: Value
    ) -> Value:
        plan = self._plan
        fragments = {each.tensor: each for each in fragments_of(plan, multiply)}
        first, second = plan.problem.operands[:: -1 if self._tiling.swapped else 1]
        parts = self._tiling.step_depth // self._instruction.depth
        operands: list[Index] = [
            self._share(held[fragments[each.name]], multiply.part, parts)
            for each in (first, second)
        ]
        attributes: dict[str, int | str] = {
            "instruction": self._instruction.mnemonic,
            "first_dtype": first.multiplied.dtype.name,
            "second_dtype": second.multiplied.dtype.name,
        }
        if not self._instruction.scales:
            return self._build.value("mma", sum, *operands, result=None, **attributes)
        attributes["scale_depth"] = self._instruction.scales.depth
        for name, operand in ("first_byte", first), ("second_byte", second):
            at, band = fragments.get(operand.scale_name), multiply[operand.axis]
            ones = ONES[self._instruction.scales.dtype]
            operands.append(word(at, held[at]) if at else ones)
            attributes[name] = self._words[at.tensor].byte(at, band, multiply.step) if at else 0
        return self._build.value("mma.scaled", sum, *operands, result=None, **attributes)

    def promote(
        self, add: Callable[..., Value], multiply: Multiply, total: Value, part: Value
    ) -> Value:
        row, column = multiply.row * self._atom[0], multiply.column * self._atom[1]
        return self._build.vector(
            [
                add(total[index], part[index], row + down, column + across)
                for index, (down, across) in enumerate(self._positions)
            ]
        )

    def collect(self, sums: Sums) -> WarpTile:
        @cache
        def finished(row: int, column: int) -> Value:
            if not self._plan.registers.has_accumulator_file:
                return sums[row, column]
            return self._build.value("mma.result", sums[row, column])

        def element(row: int, column: int) -> Value:
            (band, down), (block, across) = (
                divmod(row, self._atom[0]),
                divmod(column, self._atom[1]),
            )
            return finished(band, block)[self._positions.index((down, across))]

        return element

    def _share(self, fragment: Value, part: int, parts: int) -> Value:
        if parts == 1:
            return fragment
        count = fragment.type.length // parts
        return self._build.vector([fragment[part * count + each] for each in range(count)])
