"""A kernel's parameters, each beside the expression from which the loader fills it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kcc.ir import Type
from kcc.ir.nodes import Box
from kcc.ir.types import I32, I64, POINTER, TENSOR_MAP
from kcc.lower.problem import Array, Epilogue, Problem, Tensor
from kcc.lower.problem.grouping import Slots
from kcc.lower.symbolic import Number, Symbolic, at_most, equal, expression
from kcc.manifest import Requirement, Scalar, TensorMap


class Parameter(NamedTuple):
    name: str
    type: Type
    argument: Scalar | TensorMap
    box: Box | None = None


def array_of(tensor: Tensor) -> Array:
    def variable(field: str, axis: int | str = "") -> Number:
        return Symbolic(f"{tensor.argument}.{field}{axis}")

    if tensor.array:
        return tensor.array
    first = int(tensor.is_grouped)
    block_elements = tensor.packing.block_elements if tensor.packing else 1
    has_step = tensor.strided and tensor.inner_axes
    return Array(
        address=variable("address"),
        rows=variable("shape", first),
        columns=variable("shape", first + 1) * block_elements,
        pitch_bytes=variable("stride", first),
        group_pitch_bytes=variable("stride", 0) if tensor.is_grouped else None,
        step_bytes=variable("stride", len(tensor.axes) - 1) if has_step else None,
    )


def stride_requirements(problem: Problem) -> Iterator[Requirement]:
    """What kernels assume of strides, beyond what a tensor's rule can say."""
    for tensor in problem.arguments:
        name, axis = tensor.argument, len(tensor.axes) - 1
        extent, stride_bytes = Symbolic(f"{name}.shape{axis}"), Symbolic(f"{name}.stride{axis}")
        if tensor.packing:  # A row of blocks is taken for one contiguous row.
            holds = equal(stride_bytes, tensor.packing.block_elements * tensor.element_bytes)
            yield require(holds, f"the last two axes of {name} must be contiguous")
        elif tensor.strided and tensor.inner_axes:  # 64-bit steps would cost registers.
            holds = at_most((extent - 1) * (stride_bytes // tensor.element_bytes), 2**32 - 1)
            yield require(holds, f"the last axis of {name} must span fewer than 2^32 elements")


def parameters_of(tensor: Tensor, array: Array | None = None) -> Iterator[Parameter]:
    """What `Context.address_of` needs. `array` is for a tensor that is not one of the call's."""
    array = array or array_of(tensor)
    yield scalar(tensor.name, POINTER, array.address)
    if array.group_pitch_bytes is not None:
        yield scalar(f"{tensor.name}_group_pitch", I64, array.group_pitch_bytes)
    if tensor.is_matrix:
        yield scalar(f"{tensor.name}_pitch", I64, array.pitch_bytes)
    if array.step_bytes is not None:
        yield scalar(f"{tensor.name}_step", I32, array.step_bytes // tensor.element_bytes)
    if tensor.other_dtypes:
        yield scalar(f"{tensor.name}_dtype", I32, Symbolic(f"{tensor.argument}.dtype"))


def input_parameters(epilogue: Epilogue) -> Iterator[Parameter]:
    """Of the tensors that it reads."""
    loads = *sorted(epilogue.early_loads, key=lambda it: it.tensor.optional), *epilogue.late_loads
    for tensor in dict.fromkeys(each.tensor for each in loads):
        yield from parameters_of(tensor)


def epilogue_parameters(epilogue: Epilogue) -> Iterator[Parameter]:
    yield from input_parameters(epilogue)
    for output in epilogue.outputs:
        yield from parameters_of(output.tensor)


def shape_parameters(problem: Problem) -> Iterator[Parameter]:
    yield from index_parameters(problem, problem.tensors.values())
    if isinstance(problem.grouping, Slots):
        yield from expert_id_parameters()
    elif name := problem.grouping.indices:
        yield from _index_vector(name, name)
    yield from size_parameters(problem)


def index_parameters(problem: Problem, tensors: Iterable[Tensor]) -> Iterator[Parameter]:
    """What `RowMap` needs, for those that have an index vector of their own."""
    for tensor in filter(lambda each: each.has_indices, tensors):
        if not problem.grouping.implies_rows:
            yield from _index_vector(f"{tensor.name}_rows", f"{tensor.argument}_rows")
        yield scalar(f"{tensor.name}_row_count", I32, array_of(tensor).rows)


def expert_id_parameters() -> Iterator[Parameter]:
    """What `ExpertIds` needs."""
    name = Slots.indices
    yield from _index_vector(name, name)
    pitch = Symbolic(f"{name}.stride0") // Symbolic(f"{name}.element_bytes")
    yield scalar(f"{name}_pitch", I32, pitch)


def size_parameters(problem: Problem) -> Iterator[Parameter]:
    for name, extent in problem.extents.items():
        if extent.fixed is None:
            yield scalar(name, I32, Symbolic(name))


def _index_vector(name: str, argument: str) -> Iterator[Parameter]:
    yield scalar(name, POINTER, Symbolic(f"{argument}.address"))
    yield scalar(f"{name}_element_bytes", I32, Symbolic(f"{argument}.element_bytes"))


def scalar(name: str, type: Type, value: Number) -> Parameter:
    return Parameter(name, type, Scalar(4 if type == I32 else 8, expression(value)))


def tensor_map(
    name: str,
    array: Array,
    box: Box,
    groups: int = 0,
    when: Number = 1,
    fetches_ahead: Number = 1,
    rows: Number = 0,
) -> Parameter:
    """It may move fewer `rows` than its box has room for."""
    extents, strides = [array.columns, array.rows], [array.pitch_bytes]
    sides = [box.row_bytes // max(1, box.element_bits // 8), rows or box.rows]
    if array.group_pitch_bytes is not None:
        extents.append(groups)
        strides.append(array.group_pitch_bytes)
        sides.append(1)
    argument = TensorMap(
        when=expression(when),
        element_bytes=box.element_bits // 8,
        address=expression(array.address),
        extents=tuple(map(expression, extents)),
        strides_bytes=tuple(map(expression, strides)),
        box=tuple(map(expression, sides)),
        swizzle_bytes=box.swizzle_bytes,
        fetches_ahead=expression(fetches_ahead),
    )
    return Parameter(f"{name}_map", TENSOR_MAP, argument, box)


def require(holds: Number, message: str) -> Requirement:
    """What the loader checks before it launches."""
    return Requirement(expression(holds), message)
