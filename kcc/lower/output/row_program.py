"""Code for an expanded graph (see `kcc.lower.problem.expansion`), on some windows of rows.

It serves the epilogue's second phase, the second kernel of a split, and the kernel that prepares A.
All loads go out first, and all stores last. Either kind is wide if the tensors are aligned and the
window is whole. Otherwise it goes an element at a time, and touches nothing outside a view.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, partial
from typing import NamedTuple

from kcc.dtypes import DType
from kcc.ir import Index, Type, Value
from kcc.ir.types import F32, I32, words
from kcc.lower.kernel import Context, RowMap
from kcc.lower.layouts import CHUNK_BYTES, Linear
from kcc.lower.output.encoding import encoded_words, encoding_instructions
from kcc.lower.output.functions import FUNCTIONS
from kcc.lower.plan import Parameter
from kcc.lower.plan.parameters import array_of, scalar
from kcc.lower.problem import Output, Tensor
from kcc.lower.problem.epilogue import Given
from kcc.lower.problem.expansion import (
    Call,
    Constant,
    Element,
    Expansion,
    Inside,
    Neighbours,
    Pick,
    Read,
    Run,
    Site,
)
from kcc.lower.symbolic import Number, equal, minimum
from kcc.targets import Target

ALIGNED = "rows_aligned"
_ADDRESS_INSTRUCTIONS = 4


class Window(NamedTuple):
    row: Value
    """A position that exists, even if the window is not `live`."""
    column: Value
    """Where it starts among the product's columns, or those of one half. That one exists too."""
    group: Index
    live: Value
    """Whether its results are stored. Lanes that share a window must agree."""
    staged: Callable[[int, Index, int], Sequence[Value]] = lambda *_: ()
    """Reads staged values: from a half, a column within the window, and a count."""
    own: Callable[[int, int], Sequence[Value]] | None = None
    """In place of that, if the lane holds them: from a site's offset, and a count."""


Destinations = Callable[[Callable[[Value], None]], None]
"""It writes code that visits each of several rows."""


def aligned_parameter(
    expansion: Expansion, outputs: Sequence[Output], half_columns: Number
) -> Parameter:
    """It says whether every wide access is aligned."""
    runs = [(it.tensor, it.site, it.length) for it in expansion.reads if it.tensor and it.site]
    for output, own in zip(outputs, expansion.results, strict=False):
        runs += [(output.tensor, each.site, len(each.terms)) for each in own]
    remainders: list[Number] = []
    for tensor, site, length in runs:
        if length <= tensor.values_in_an_element or tensor.array:  # The workspace's are aligned.
            continue
        array, bits = array_of(tensor), 32 if tensor.other_dtypes else tensor.dtype.bits
        edges = [array.address, *[array.pitch_bytes] * tensor.is_matrix, array.group_pitch_bytes]
        remainders += [it % min(length * bits // 8, CHUNK_BYTES) for it in edges if it is not None]
        remainders += [_divided(half_columns, site) % length] * site.half
    holds = minimum(1, *(equal(each, 0) for each in dict.fromkeys(remainders)))
    return scalar(ALIGNED, I32, holds)


def instructions(expansion: Expansion, outputs: Sequence[Output], target: Target) -> int:
    """About how many a lane runs for one window."""
    count = _ADDRESS_INSTRUCTIONS * (len(expansion.reads) + sum(map(len, expansion.results)))
    for term in expansion.terms:
        if isinstance(term, Call):
            count += FUNCTIONS[term.function].instructions
        else:
            count += isinstance(term, Pick | Neighbours | Inside | Site)
    for output, runs in zip(outputs, expansion.results, strict=True):
        values = sum(len(each.terms) for each in runs)
        count += values * encoding_instructions(output.tensor.dtype, target)
    return count


class RowProgram:
    def __init__(self, context: Context, expansion: Expansion, half_columns: Value) -> None:
        self._context, self._build = context, context.build
        self._expansion, self._half_columns = expansion, half_columns

    def run(
        self,
        windows: Sequence[Window],
        outputs: Sequence[Output],
        given: Mapping[str, Value] = {},
        destinations: Destinations | None = None,
    ) -> None:
        """With `destinations`, the results go to each of those rows, and not to the windows'."""
        frames, is_wide = self._frames(windows, outputs)
        stores = [
            _Store(
                frame,
                output,
                run,
                [values[at] for at in run.terms],
                run.site.half == runs[-1].site.half,
            )
            for frame, values in zip(frames, self._terms(frames, is_wide, given), strict=True)
            for output, runs in zip(outputs, self._expansion.results, strict=True)
            for run in runs
        ]

        def store_at(way: Callable[[_Store], None], row: Value | None = None) -> None:
            for each in stores:
                way(each if row is None else each.moved_to(row))

        def store(way: Callable[[_Store], None]) -> None:
            if destinations:
                destinations(partial(store_at, way))
            else:
                store_at(way)

        self._build.branch(is_wide, partial(store, _Store.whole), partial(store, _Store.masked))

    def load(self, windows: Sequence[Window]) -> list[dict[Read, list[Value]]]:
        """Each window's inputs, for `finish`. Those that do not vary by row are loaded once."""
        frames, is_wide = self._frames(windows, ())
        loads = [it for it in self._expansion.reads if it.tensor]

        def source(number: int, read: Read) -> int:
            assert read.tensor
            return number if read.tensor.inner_axes and read.tensor.rows.size == "m" else 0

        keys = list(
            dict.fromkeys((source(at, it), it) for at in range(len(frames)) for it in loads)
        )

        def load(wide: bool) -> list[list[Value]]:
            return [frames[at].load(read, wide) for at, read in keys]

        values = (
            self._build.branch(is_wide, partial(load, True), partial(load, False)) if keys else []
        )
        found = dict(zip(keys, values, strict=True))
        return [{it: found[source(at, it), it] for it in loads} for at in range(len(frames))]

    def finish(
        self,
        window: Window,
        loaded: Mapping[Read, list[Value]],
        outputs: Sequence[Output],
        known: Mapping[int, bool],
    ) -> Callable[[int], Value]:
        """Store every output but the first. Other terms wait until needed, to spare registers.

        `known` has the outcome of some comparisons, by the numbers of their terms.
        """
        (frame,), _ = self._frames([window], outputs)
        term = self._evaluator(frame, loaded, {}, known)
        for output, runs in list(zip(outputs, self._expansion.results, strict=True))[1:]:
            for run in runs:
                _Store(frame, output, run, list(map(term, run.terms)), True).masked()
        return term

    def values(self, windows: Sequence[Window], given: Mapping[str, Value]) -> list[list[Value]]:
        """For each window, the lane's first value of each result. Nothing is stored."""
        firsts = [runs[0].terms[0] for runs in self._expansion.results]
        return [
            [each[at] for at in firsts] for each in self._terms(*self._frames(windows, ()), given)
        ]

    def _frames(
        self, windows: Sequence[Window], outputs: Sequence[Output]
    ) -> tuple[list["_Frame"], Value]:
        tensors = [each.tensor for each in self._expansion.reads if each.tensor]
        tensors += [each.tensor for each in outputs]
        indexed = dict.fromkeys(axis.indexed for each in tensors for axis in each.axes)
        frames = [
            _Frame(self._context, it, self._half_columns, [*filter(None, indexed)])
            for it in windows
        ]
        is_wide = self._context.parameters[ALIGNED] > 0
        for window in windows:
            is_wide &= window.column <= self._half_columns - self._expansion.window
        return frames, is_wide

    def _terms(
        self, frames: Sequence["_Frame"], is_wide: Value, given: Mapping[str, Value]
    ) -> Iterator[list[Value]]:
        loads = [each for each in self._expansion.reads if each.tensor]

        def load(wide: bool) -> list[list[list[Value]]]:
            return [[frame.load(each, wide) for each in loads] for frame in frames]

        loaded: list[list[list[Value]]] = [[] for _ in frames]
        if loads:
            loaded = self._build.branch(is_wide, partial(load, True), partial(load, False))
        for frame, found in zip(frames, loaded, strict=True):
            term = self._evaluator(frame, dict(zip(loads, found, strict=True)), given)
            yield list(map(term, range(len(self._expansion.terms))))

    def _evaluator(
        self,
        frame: "_Frame",
        loaded: Mapping[Read, list[Value]],
        given: Mapping[str, Value],
        known: Mapping[int, bool] = {},
    ) -> Callable[[int], Value]:
        """It writes a term's code when first asked for it."""
        build, lane = self._build, self._context.lane

        @cache
        def elements(read: Read) -> Sequence[Value]:
            if read.tensor:
                return loaded[read]
            assert read.site
            if frame.window.own:
                return frame.window.own(read.site.offset, read.length)
            return frame.window.staged(read.site.half, frame.within(read.site), read.length)

        @cache
        def value_of(number: int) -> Value:
            match term := self._expansion.terms[number]:
                case Element(read, index):
                    value = elements(read)[index]
                case Constant(spelt):
                    value = build.constant(float.fromhex(spelt), F32)
                case Given(name=name):
                    value = given[name]
                case Site():
                    value = frame.column(term).to(F32)
                case Call("where", (condition, chosen, otherwise)) if condition in known:
                    value = value_of(chosen if known[condition] else otherwise)
                case Call(function, arguments):
                    value = FUNCTIONS[function].emit(*map(value_of, arguments))
                case Pick(bit, (first, second)):
                    value = build.select(
                        (lane & 1 << bit).equals(0), value_of(first), value_of(second)
                    )
                case Neighbours(bit, source):
                    value = build.value("shuffle", value_of(source), lane ^ 1 << bit)
                case Inside(site, source):
                    value = build.select(frame.room(site) > 0, value_of(source), 0.0)
            return value

        return value_of


def _divided(columns: Number, site: Site) -> Number:
    return columns * (1 << max(0, -site.by_runs)) // (1 << max(0, site.by_runs))


def _beyond(address: Value, size_bytes: int) -> Value:
    return address.builder.value("offset", address, size_bytes) if size_bytes else address


class _Frame:
    """Where a window lies in each tensor."""

    def __init__(
        self, context: Context, window: Window, half_columns: Value, indexed: Sequence[str]
    ) -> None:
        self.context, self.window, self._half_columns = context, window, half_columns
        self._rows = {name: RowMap(context, name).row(window.row) for name in indexed}

    def row(self, tensor: Tensor) -> Value:
        name = tensor.inner_axes and tensor.rows.indexed
        return self._rows[name].number if name else self.window.row

    def is_stored(self, tensor: Tensor) -> Value:
        name = tensor.rows.indexed
        return self.window.live & self._rows[name].exists if name else self.window.live

    def within(self, site: Site) -> Index:
        """From the window's start."""
        return Linear(site.lanes)(self.context.lane) + site.offset

    def room(self, site: Site) -> Value:
        """How many columns its half has from there on."""
        return self._scaled(self._half_columns - self.window.column, site) - self.within(site)

    def column(self, site: Site) -> Value:
        start = self.window.column + self._half_columns if site.half else self.window.column
        return self._scaled(start, site) + self.within(site)

    def load(self, read: Read, wide: bool) -> list[Value]:
        """As f32, from whichever type the caller passed."""
        assert read.tensor
        tensor, build = read.tensor, self.context.build
        dtypes = tensor.dtype, *tensor.other_dtypes

        def from_number(number: int) -> list[Value]:
            own = partial(self._load, tensor._replace(dtype=dtypes[number]), read, wide)
            if number == len(dtypes) - 1:
                return own()
            is_this = self.context.parameters[f"{tensor.name}_dtype"].equals(number)
            return build.branch(is_this, own, partial(from_number, number + 1))

        if not (tensor.may_be and read.site):
            return from_number(0)
        # What this lane will not overwrite, another may be overwriting.
        is_own = (
            self.is_stored(tensor) if wide else self.is_stored(tensor) & (self.room(read.site) > 0)
        )
        unused = [build.constant(0.0, F32)] * read.length
        return build.branch(is_own, partial(from_number, 0), lambda: unused)

    def _load(self, tensor: Tensor, read: Read, wide: bool) -> list[Value]:
        build, site, size_bytes = self.context.build, read.site, tensor.element_bytes

        def address(column: Index) -> Value:
            if tensor.columns and isinstance(period := tensor.columns.size, int):
                column %= period
            first, second = (self.row(tensor), column) if tensor.is_matrix else (column, 0)
            return self.context.address_of(tensor, first, second, self.window.group)

        def load(source: Value, count: int = 1) -> list[Value]:
            found = build.value("global.load", source, result=Type(tensor.dtype.name, count))
            return [found[each].to(F32) for each in range(count)]

        if site is None:
            return load(address(self.row(tensor) if tensor.inner_axes and tensor.rows.block else 0))
        if wide:
            start, count = address(self.column(site)), min(read.length, CHUNK_BYTES // size_bytes)
            chunks = (_beyond(start, at * size_bytes) for at in range(0, read.length, count))
            return [each for chunk in chunks for each in load(chunk, count)]
        first, last = self.column(site), self.room(site) - 1  # Beyond the last, any value will do.
        return [load(address(first + build.value("min", last, at)))[0] for at in range(read.length)]

    def _scaled(self, columns: Value, site: Site) -> Value:
        return columns >> site.by_runs if site.by_runs >= 0 else columns << -site.by_runs


class _Store:
    def __init__(
        self, frame: _Frame, output: Output, run: Run, values: Sequence[Value], ends_row: bool
    ) -> None:
        """`ends_row` is false for the first of two halves."""
        self._ends_row = ends_row
        self._frame, self._context, self._build = frame, frame.context, frame.context.build
        self._output, self._tensor, self._site = output, output.tensor, run.site
        self._dtype: DType = output.tensor.dtype
        self._size_bytes = len(values) * self._dtype.bits // 8
        self._words = encoded_words(values, self._dtype, frame.context.plan.target)

    def moved_to(self, row: Value) -> "_Store":
        moved = copy(self)
        moved._frame = copy(self._frame)
        moved._frame.window = self._frame.window._replace(row=row)
        return moved

    def whole(self) -> None:
        if self._output.block > 1:
            self.masked()
            return
        with self._build.when(self._frame.is_stored(self._tensor)):
            address = self._address(self._first())
            for start in range(0, self._size_bytes, CHUNK_BYTES):
                self._store(address, start, min(CHUNK_BYTES, self._size_bytes))

    def masked(self) -> None:
        frame, tensor, size_bytes = self._frame, self._tensor, self._tensor.element_bytes
        room, is_stored = frame.room(self._site), frame.is_stored(tensor)
        if self._output.block > 1:
            is_stored &= (frame.column(self._site) % self._output.block).equals(0)
        address = self._address(self._first())
        for start in range(0, self._size_bytes, size_bytes):
            with self._build.when(is_stored & (room > start * 8 // tensor.dtype.bits)):
                self._store(address, start, size_bytes)
                if self._output.packing:
                    self._pad(self._first(), room)

    def _first(self) -> Value:
        """The column of its array."""
        per_element = self._output.block * self._tensor.values_in_an_element
        return self._frame.column(self._site) // per_element

    def _pad(self, column: Value, room: Value) -> None:
        """After a row's last scale, the rest of a packed block is multiplied by too.

        The rows after the last may hold anything, unless they are e4m3: an instruction must not
        be given one with its top bit set (PTX ISA, "Alternate Floating-Point Data Formats").
        """
        blocks, build, tensor = self._output.packing, self._build, self._tensor
        assert blocks
        row, is_last = self._frame.row(tensor), room <= self._output.block
        last_in_block = column | blocks.columns - 1 if self._ends_row else column
        end = build.select(is_last, last_in_block, column) + 1

        def zero(first: Value, row: Index, _: None) -> None:
            def store(at: Value, _: None) -> None:
                build.emit("global.store", self._address(at, row), build.constant(0, words(1)))

            build.loop(first, end, 1, store, None)

        zero(column + 1, row, None)
        if tensor.dtype.name == "fp8_e4m3" and not tensor.rows.indexed:
            with build.when(self._context.sizes["m"].equals(row + 1)):
                build.loop(row + 1, (row | blocks.rows - 1) + 1, 1, partial(zero, column), None)

    def _store(self, address: Value, start_bytes: int, size_bytes: int) -> None:
        word, byte = divmod(start_bytes, 4)
        if size_bytes >= 4:
            bits = self._build.vector(self._words[word : word + size_bytes // 4])
        else:
            bits = (self._words[word] >> 8 * byte).to(words(size_bytes))
        self._build.emit("global.store", _beyond(address, start_bytes), bits)

    def _address(self, column: Index, row: "Index | None" = None) -> Value:
        row = self._frame.row(self._tensor) if row is None else row
        if blocks := self._output.packing:
            row, column = row // blocks.rows, blocks.offset(row, column, 0)
        return self._context.address_of(self._tensor, row, column, self._frame.window.group)
