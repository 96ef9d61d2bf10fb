"""Check a call's tensors against the manifest, and read the expressions' variables off them.

Each error names the argument, what it is and what it must be. A server meets new shapes all the
time and new dtypes hardly ever, so a `Checker` does once all that names and dtypes decide.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import index
from typing import SupportsIndex

from kcc.dtypes import DTYPES
from kcc.errors import LaunchError
from kcc.expression import formula, formulas, variables_of
from kcc.manifest import Manifest, Size, TensorRule
from kcc.runtime.driver import Tensor
from kcc.runtime.footprints import Footprint, Role, Rows

WORKSPACE, WORKSPACE_ADDRESS, WORKSPACE_ALIGNMENT_BYTES = "workspace", "workspace.address", 16

Shape = tuple[int, ...]
Layout = tuple[Shape, Sequence[int]]
"""A tensor's shape, and its strides in bytes."""

_Stack = tuple[object, Mapping[str, int], int, int, list[tuple[int, int]]]
"""Of a tensor whose first axis has the longest stride: its other extents with its strides, its
stride variables, and the `Rows` of one step along that axis."""


class Checker:
    """For calls whose tensors are like these in name, order, dtype and being writable."""

    def __init__(self, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
        self._names = list(tensors)
        self._sizes = manifest.sizes
        self._size_readers = [
            (size.name, formula(size.value), max(size.minimum, 1), size.maximum, size.multiple)
            for size in manifest.sizes
        ]
        self._constants: dict[str, int] = {}
        self._tensors: list[tuple[int, _TensorChecker]] = []
        """In the manifest's order, each with its place in the call."""
        for rule in manifest.tensors:
            if (tensor := tensors.get(rule.name)) is None:
                self._constants |= {f"{rule.name}.{field}": 0 for field in tensor_variables(rule)}
                continue
            self._constants[f"{rule.name}.dtype"] = check_dtype(rule, tensor.dtype)
            self._constants[f"{rule.name}.element_bytes"] = element_bytes(rule, tensor.dtype)
            self._tensors.append((self._names.index(rule.name), _TensorChecker(rule, tensor)))
        self._written_places = [place for place, it in self._tensors if it.rule.written]
        # The extents of a tensor that squeezes are known only once the sizes are.
        exact = [(place, it) for place, it in self._tensors if not it.rule.squeezes]
        self._exact_places = [place for place, _ in exact]
        self._ranks = [len(it.rule.shape) for _, it in exact]
        self._extent_names = [name for _, it in exact for name in it.extent_names]
        self._wanted_extents = formulas([extent for _, it in exact for extent in it.rule.shape])
        self._squeezes = len(exact) < len(self._tensors)

    def check(
        self, shapes: Sequence[Shape], strides_bytes: Sequence[Shape]
    ) -> tuple[dict[str, int], list[Footprint]] | None:
        """The variables but for addresses, and the footprints; or None if nothing is launched."""
        exact = list(map(shapes.__getitem__, self._exact_places))
        if list(map(len, exact)) != self._ranks:
            self._refuse_rank(shapes)
        variables, extents = self._constants.copy(), tuple(chain(*exact))
        variables.update(zip(self._extent_names, extents, strict=True))
        launches = self._read_sizes(shapes, variables)
        are_exact = not self._squeezes and extents == self._wanted_extents(variables)
        wanted = shapes if are_exact else self._check_shapes(shapes, variables)
        if not launches:
            return None

        footprints = []
        for at, tensor in self._tensors:
            if found := tensor.read_strides(shapes[at], strides_bytes[at], wanted[at], variables):
                footprints.append(found)
        return variables, footprints

    def _refuse_rank(self, shapes: Sequence[Shape]) -> None:
        for place, tensor in self._tensors:
            rule, shape = tensor.rule, shapes[place]
            if not rule.squeezes and len(shape) != len(rule.shape):
                raise wrong_shape(rule, shape, f"have rank {len(rule.shape)}")

    def _check_shapes(self, shapes: Sequence[Shape], variables: dict[str, int]) -> Sequence[Shape]:
        """Returns those that the rules give, and adds the extents of any tensor that squeezes."""
        wanted_shapes = list(shapes)
        for place, tensor in self._tensors:
            rule, shape, wanted = tensor.rule, shapes[place], tensor.wanted_shape(variables)
            if rule.squeezes:
                variables.update(zip(tensor.extent_names, wanted, strict=True))
            if shape != wanted and not (rule.squeezes and _same_but_for_ones(shape, wanted)):
                sizes = ", ".join(f"{size.name} = {variables[size.name]}" for size in self._sizes)
                raise wrong_shape(rule, shape, f"be {list(wanted)} for {sizes}")
            wanted_shapes[place] = wanted
        return wanted_shapes

    def _read_sizes(self, shapes: Sequence[Shape], variables: dict[str, int]) -> bool:
        """Adds them to the variables. Returns whether there is anything to launch."""
        are_usual, has_output = True, False
        for name, value_of, least, most, multiple in self._size_readers:
            variables[name] = value = value_of(variables)
            if not least <= value <= most or value % multiple:
                are_usual = False
        for place in self._written_places:
            has_output = has_output or 0 not in shapes[place]
        if are_usual:  # None is wrong, and none is 0.
            return has_output
        # Under scatter, M and the rows of `out` differ, and either may be 0.
        launches = has_output = has_output and variables.get("m") != 0
        for size in self._sizes:
            value = variables[size.name]
            # K = 0 would leave a result unwritten, so the minimum holds whenever there is one.
            if (value or has_output) and (demand := _demand_of(size, value)):
                raise _wrong_size(size, value, demand, dict(zip(self._names, shapes, strict=True)))
            launches = launches and value != 0
        return launches


class _TensorChecker:
    """One rule, for tensors of one dtype."""

    def __init__(self, rule: TensorRule, like: Tensor) -> None:
        name, rank, size_bytes = rule.name, len(rule.shape), element_bytes(rule, like.dtype)
        self.rule, self.wanted_shape = rule, formulas(rule.shape)
        self.extent_names = [f"{name}.shape{axis}" for axis in range(rank)]
        self._stride_names = [f"{name}.stride{axis}" for axis in range(rank - 1 + rule.strided)]
        self._element_bytes, self._is_writable = size_bytes, like.writable
        self._alignment_bytes = size_bytes if rule.other_dtypes else rule.alignment_bytes
        self._role = Role(name, f"{name}.address", self._alignment_bytes, rule.written, rule.may_be)
        self._latest: tuple[object, Mapping[str, int], Footprint | None] = None, {}, None
        """Weights and their scales are laid out alike at every M."""
        self._stack: _Stack = None, {}, 0, 0, []
        """Activations are too, but for the extent of their outermost axis."""

    def read_strides(
        self, shape: Shape, strides: Shape, wanted: Shape, variables: dict[str, int]
    ) -> Footprint | None:
        """Checks them, and adds them to the variables. An empty tensor has no footprint."""
        key, found, footprint = self._latest
        if key != (shape, strides, wanted):
            key, found, part_bytes, row_bytes, inner = self._stack
            extent, *others = wanted
            # No check of strides reads that extent, once it is more than 1.
            if key == (others, strides) and shape == wanted and extent > 1:
                span_bytes = part_bytes + strides[0] * (extent - 1)
                footprint = self._role, Rows(span_bytes, row_bytes, [(strides[0], extent), *inner])
            else:
                found, footprint = self._read_afresh((shape, strides), wanted)
                self._latest = (shape, strides, wanted), found, footprint
        variables.update(found)
        return footprint

    def _read_afresh(
        self, layout: Layout, wanted: Shape
    ) -> tuple[Mapping[str, int], Footprint | None]:
        (shape, strides), found = layout, self._stride_variables(layout, wanted)
        if 0 in wanted:
            return found, None
        rows = span_bytes, row_bytes, axes = self._rows(layout)
        is_stack = shape == wanted and axes[:1] == [(strides[0], shape[0])]
        if is_stack and strides[0] not in strides[1:]:  # Equal strides are ordered by extent.
            part_bytes = span_bytes - strides[0] * (shape[0] - 1)
            self._stack = (list(wanted[1:]), strides), found, part_bytes, row_bytes, axes[1:]
        return found, (self._role, rows)

    def _rows(self, layout: Layout) -> Rows:
        """Where any axis may have any stride, each element is a row."""
        rule, (shape, strides), alignment = self.rule, layout, self._alignment_bytes
        row_bytes, axes = self._element_bytes, []
        if not rule.strided:
            if shape[-1] > 1 and strides[-1] != row_bytes:
                raise _wrong_strides(rule.name, layout, "its last axis must be contiguous")
            row_bytes *= shape[-1]
        for axis in range(len(shape) - 1 + rule.strided):
            if shape[axis] > 1 and (strides[axis] or rule.written):
                axes.append((strides[axis], shape[axis]))
        axes.sort(reverse=True)
        span_bytes = row_bytes
        for stride, extent in reversed(axes):
            if stride < 0:
                raise _wrong_strides(rule.name, layout, "none may be negative")
            if stride % alignment:
                demand = f"its rows must start on {alignment}-byte boundaries"
                raise _wrong_strides(rule.name, layout, demand)
            if rule.written and stride < span_bytes:
                demand = "it is written, so its rows must not overlap"
                raise _wrong_strides(rule.name, layout, demand)
            span_bytes += stride * (extent - 1)
        if rule.written and not self._is_writable:
            raise _read_only(rule.name)
        if rule.strided and axes and axes[-1][0] == row_bytes:  # Longer rows make a shorter search.
            row_bytes *= axes.pop()[1]
        return Rows(span_bytes, row_bytes, axes)

    def _stride_variables(self, layout: Layout, wanted: Shape) -> dict[str, int]:
        """Libraries put any number on an axis that is never stepped along."""
        shape, strides = layout
        if min(wanted) > 1 and shape == wanted:
            return dict(zip(self._stride_names, strides, strict=False))
        if shape != wanted:  # They differ only in axes of length 1.
            stepped = (stride for extent, stride in zip(*layout, strict=True) if extent != 1)
            strides = [0 if extent == 1 else next(stepped) for extent in wanted]
        length_bytes = self._element_bytes * (1 if self.rule.strided else wanted[-1])
        variables = {}
        for axis in range(len(self._stride_names) - 1, -1, -1):
            stride, extent = strides[axis], wanted[axis]
            if extent == 1 or 0 in wanted:
                stride = length_bytes + -length_bytes % self._alignment_bytes
            variables[self._stride_names[axis]] = stride
            length_bytes = stride * (extent - 1) + max(stride, length_bytes)
        return variables


def common_device(tensors: Mapping[str, Tensor]) -> int:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise LaunchError(
                f"{name} is on device {tensor.device}; "
                f"it must be on device {first.device}, with {first_name}"
            )
    return first.device


def check_call(manifest: Manifest, tensors: Mapping[str, Tensor]) -> dict[str, int] | None:
    """The variables of one call, or None if there is nothing to launch. Addresses go unchecked."""
    shapes = [each.shape for each in tensors.values()]
    strides_bytes = [each.strides_bytes for each in tensors.values()]
    if (checked := Checker(manifest, tensors).check(shapes, strides_bytes)) is None:
        return None
    return checked[0] | {f"{name}.address": each.address for name, each in tensors.items()}


def check_sizes(manifest: Manifest, given: Mapping[str, object]) -> dict[str, int]:
    """The sizes of a call that is only spoken of. Any that is not given is at its largest."""
    sizes = {}
    for size in manifest.sizes:
        value = given.get(size.name, size.maximum)
        if not isinstance(value, SupportsIndex):
            raise LaunchError(f"{size.name} is {value!r:.40}; it must be an integer")
        sizes[size.name] = index(value)
        if value and (demand := _demand_of(size, index(value))):
            raise _wrong_size(size, index(value), demand, {})
    return sizes


def check_workspace(like: Tensor, layout: Layout, needed_bytes: int) -> Footprint:
    """`like` has its dtype, and is as writable."""
    bits, (shape, strides) = re.match(r"[a-z]+(\d+)", like.dtype), layout
    size_bytes = max(int(bits[1]) // 8, 1) if bits else 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride != size_bytes and 0 not in shape:
            raise _wrong_strides(WORKSPACE, layout, "it must be contiguous")
        size_bytes *= extent
    if size_bytes < needed_bytes:
        raise LaunchError(
            f"workspace has {size_bytes:,} bytes, and this call needs {needed_bytes:,}; "
            "op.workspace_bytes(m, n, k) is always enough"
        )
    if not like.writable:
        raise _read_only(WORKSPACE)
    role = Role(WORKSPACE, WORKSPACE_ADDRESS, WORKSPACE_ALIGNMENT_BYTES, True, "")
    return role, Rows(size_bytes, size_bytes, [])


def check_dtype(rule: TensorRule, found: str) -> int:
    """Returns which of the rule's types it is, counting `dtype` as 0."""
    usual = DTYPES[rule.dtype]
    if found == usual.array_name or (found == "uint8" and usual.as_bytes):
        return 0
    others = [DTYPES[name].array_name for name in rule.other_dtypes]
    if found in others:
        return 1 + others.index(found)
    names = sorted({usual.array_name, *others, *["uint8"] * usual.as_bytes})
    raise LaunchError(f"{rule.name} has dtype {found}; it must be {' or '.join(names)}")


def element_bytes(rule: TensorRule, found: str = "") -> int:
    """`found` is the dtype of the caller's array, if that may not be the rule's first."""
    name = rule.dtype
    if rule.other_dtypes and found:
        name = (name, *rule.other_dtypes)[check_dtype(rule, found)]
    return DTYPES[name].bits // 8 or 1


def tensor_variables(rule: TensorRule) -> Iterator[str]:
    """Their names, without the tensor's."""
    yield "address"
    yield from ("dtype", "element_bytes") if rule.other_dtypes else ()
    rank = len(rule.shape)
    yield from (f"shape{axis}" for axis in range(rank))
    yield from (f"stride{axis}" for axis in range(rank if rule.strided else rank - 1))


def wrong_shape(rule: TensorRule, shape: Sequence[int], demand: str) -> LaunchError:
    hint = f", as op.pack({rule.name!r}, ...) returns it" if rule.packing else ""
    return LaunchError(f"{rule.name} has shape {list(shape)}; it must {demand}{hint}")


def _same_but_for_ones(one: Shape, other: Shape) -> bool:
    return [extent for extent in one if extent != 1] == [extent for extent in other if extent != 1]


def _demand_of(size: Size, value: int) -> str:
    """What the size must be, or nothing if it is that."""
    if size.minimum <= value <= size.maximum:
        return f"a multiple of {size.multiple}" if value % size.multiple else ""
    if size.minimum == size.maximum:
        return str(size.minimum)
    return f"from {size.minimum} to {size.maximum}"


def _wrong_size(size: Size, value: int, demand: str, shapes: Mapping[str, Shape]) -> LaunchError:
    names = dict.fromkeys(variable.partition(".")[0] for variable in variables_of(size.value))
    origins = [f"{name} has shape {list(shapes[name])}" for name in names if name in shapes]
    origin = f"{' and '.join(origins)}, so " if origins else ""
    return LaunchError(f"{origin}{size.name} = {value}; {size.name} must be {demand}")


def _read_only(name: str) -> LaunchError:
    return LaunchError(f"{name} is read-only; it must be writable")


def _wrong_strides(name: str, layout: Layout, demand: str) -> LaunchError:
    shape, strides = map(list, layout)
    return LaunchError(f"{name} has shape {shape} and strides of {strides} bytes; {demand}")
