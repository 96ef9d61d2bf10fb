"""Arguments as views into poisoned memory, so that a stray read or write shows."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from kcc.dtypes import ROW_ALIGNMENT_BYTES
from kcc.errors import Error
from kcc.expression import evaluate
from kcc.manifest import TensorRule
from kcc.runtime.op import Op
from kcc.runtime.packing import pack
from kcc.verification.cases import WORD_BYTES, Case, Layout, Residual
from kcc.verification.formats import numpy_dtype, stored_dtype
from kcc.verification.intervals import Array
from kcc.verification.operands import Operands

_GUARD_BYTES = 4096
_POISON = {"float8_e4m3fnuz": 0x80}
_USUAL_POISON = 0xFF
"""A NaN in every other type that has one."""


class Buffer:
    """`view` starts `offset_bytes` after an aligned address, with `gap_bytes` after each row.

    If it has gaps and three axes, a spare row follows each matrix. If it is `transposed`, its first
    two axes lie in memory the other way round.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        gap_bytes: int,
        offset_bytes: int = 0,
        transposed: bool = False,
    ) -> None:
        shape = (shape[1], shape[0], *shape[2:]) if transposed else shape
        row_bytes, spare = shape[-1] * dtype.itemsize, len(shape) == 3 and gap_bytes > 0
        count, rows = (shape[0], shape[1]) if spare else (1, prod(shape[:-1]))
        frame = count, rows + spare, row_bytes + gap_bytes
        self.start_bytes = _GUARD_BYTES + offset_bytes
        end_bytes = self.start_bytes + prod(frame)
        self._poison = _POISON.get(dtype.name, _USUAL_POISON)
        self.memory = np.full(end_bytes + _GUARD_BYTES, self._poison, np.uint8)
        lines = self.memory[self.start_bytes : end_bytes].reshape(frame)
        view = lines[:, :rows, :row_bytes].view(dtype).reshape(shape)
        self.view: Array = view.swapaxes(0, 1) if transposed else view
        guards = self.memory[: self.start_bytes], self.memory[end_bytes:]
        self._outside = *guards, lines[:, :rows, row_bytes:], lines[:, rows:]

    def stray_bytes(self) -> int:
        """How many outside the view have changed."""
        return sum(int(np.count_nonzero(part != self._poison)) for part in self._outside)


def lay_out(op: Op, operands: Operands, case: Case) -> Iterator[tuple[str, Buffer]]:
    """Every argument, but those of a B that is in panels."""
    rules = {rule.name: rule for rule in op.artifact.manifest.tensors}
    has_gaps, is_awkward = case.layout is not Layout.CONTIGUOUS, case.layout is Layout.MISALIGNED
    declared = op.artifact.manifest.spec.get("inputs", {})

    def rule_of(name: str) -> TensorRule:
        if name not in rules:
            raise Error(f"the artifact's spec needs the tensor {name}, which its kernel lacks")
        return rules[name]

    for name, array in operands.arguments().items():
        rule = rule_of(name)
        if name in declared and not rule.strided:
            is_misaligned = is_awkward or name == case.misaligned
        elif name == "residual":
            is_misaligned = case.residual is Residual.MISALIGNED
        else:
            by_rows = is_awkward and case.scales_by_rows and rule.strided and not rule.squeezes
            is_usual = by_rows or (case.usual_gain and name == "a_gain")
            layout = Layout.GAPS if is_usual else case.layout
            yield name, input_buffer(rule, op.pack(name, array), layout, case.transposed)
            continue
        offset_bytes = rule.alignment_bytes * is_misaligned
        buffer = _loose_buffer(array.shape, array.dtype, 2, offset_bytes, case)
        buffer.view[...] = array
        yield name, buffer
    for index, (name, result) in enumerate(operands.results.items()):
        gap_chunks = has_gaps * (1 + 2 * index)  # No two have one pitch.
        offset_bytes = rule_of(name).alignment_bytes * (is_awkward or name == case.misaligned)
        yield name, _loose_buffer(result.shape, result.dtype, gap_chunks, offset_bytes, case)
        if result.recipe.scale_dtype:
            name, dtype = result.scale_name, stored_dtype(result.recipe.scale_dtype)
            shape = pack(rule_of(name), np.empty(result.scale_shape, dtype)).shape
            yield name, _buffer_for(rules[name], shape, dtype, case.layout, case.transposed)


def _loose_buffer(
    shape: tuple[int, ...], dtype: np.dtype[Any], gap_chunks: int, offset_bytes: int, case: Case
) -> Buffer:
    """For a tensor that needs little alignment, but takes a faster path if it has more."""
    short_bytes = -shape[-1] * dtype.itemsize % ROW_ALIGNMENT_BYTES
    gap_bytes = gap_chunks and short_bytes + gap_chunks * ROW_ALIGNMENT_BYTES
    transposed = case.transposed and len(shape) == 3
    return Buffer(shape, dtype, gap_bytes + offset_bytes, offset_bytes, transposed)


def input_buffer(
    rule: TensorRule, array: Array, layout: Layout, transposed: bool = False
) -> Buffer:
    """It holds the values of `array`, which is packed already if the rule says so."""
    if layout is Layout.MISALIGNED and rule.other_dtypes:
        array = _in_another_type(rule, array)
    buffer = _buffer_for(rule, array.shape, array.dtype, layout, transposed)
    buffer.view[...] = array.reshape(buffer.view.shape)
    return buffer


def _buffer_for(
    rule: TensorRule, shape: tuple[int, ...], dtype: np.dtype[Any], layout: Layout, transposed: bool
) -> Buffer:
    if layout is Layout.MISALIGNED and rule.strided:
        # A matrix goes by columns. A vector becomes one column, which also gives it a second axis.
        if rule.squeezes:
            return Buffer((*shape, 1), dtype, rule.alignment_bytes)
        buffer = Buffer((*shape[:-2], shape[-1], shape[-2]), dtype, rule.alignment_bytes)
        buffer.view = buffer.view.swapaxes(-1, -2)
        return buffer
    if len(shape) == 1 or rule.packing:
        return Buffer(shape, dtype, 0)
    alignment_bytes = dtype.itemsize if rule.other_dtypes else rule.alignment_bytes
    has_gaps = layout is not Layout.CONTIGUOUS
    gap_bytes = row_gap_bytes(shape[-1] * dtype.itemsize, alignment_bytes, has_gaps)
    transposed &= len(shape) == 3 or rule.strided
    return Buffer(shape, dtype, gap_bytes, transposed=transposed)


def unpacked(rule: TensorRule, packed: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `op.pack` for an array of that shape, but with its padding."""
    if not rule.packing:
        return packed
    if (first := rule.packing[0]).action == "pad":
        variables = {f"shape{axis}": extent for axis, extent in enumerate(shape)}
        shape = tuple(evaluate(each, variables) for each in first.values)
    numbers = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    flat = np.empty(prod(shape), packed.dtype)
    flat[pack(replace(rule, dtype="i32"), numbers)] = packed
    return flat.reshape(shape)


def row_gap_bytes(row_bytes: int, alignment_bytes: int, has_gaps: bool) -> int:
    """Even rows without gaps must each start aligned."""
    alignment_bytes = max(alignment_bytes, WORD_BYTES * has_gaps)
    return -row_bytes % alignment_bytes + alignment_bytes * has_gaps


def _in_another_type(rule: TensorRule, array: Array) -> Array:
    """The last of the rule's types that holds its values exactly."""
    with np.errstate(over="ignore"):
        others = [array.astype(numpy_dtype(name)) for name in (rule.dtype, *rule.other_dtypes)]
    exact = [
        each
        for each in others
        if np.array_equal(each.astype(array.dtype), array, equal_nan=array.dtype == "f4")
    ]
    if rule.name.endswith(
        ("_rows", "_ids")
    ):  # A negative index becomes large, with a low word of 0.
        return np.where(exact[-1] < 0, 2**32, exact[-1])
    return exact[-1]
