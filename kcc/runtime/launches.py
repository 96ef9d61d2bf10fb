"""From a route and a call's variables to grids and argument bytes.

It takes two steps, since many calls differ only in their addresses. Planning gives the bytes of
every argument that holds no address, and an encoder for each of the others. Placing gives those
their addresses.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kcc.errors import LaunchError
from kcc.expression import Expression, Formula, formula, formulas, variables_of
from kcc.manifest import Manifest, Route, Scalar, TensorMap
from kcc.runtime.checks import WORKSPACE_ADDRESS
from kcc.runtime.driver import Device, Function, Run, Tensor, TiledView
from kcc.runtime.memo import remember

TENSOR_MAP_BYTES = 128
_BLANK_MAP = bytes(TENSOR_MAP_BYTES)
_MAX_GRID = 2**31 - 1
_WHOLE = 2**64
"""The modulus that leaves an address as it is."""
_VIEWS_REMEMBERED = 256
_ENCODINGS_REMEMBERED = 4096
"""Of one op: room for the weights of every layer that shares it, in each of their boxes."""

Variables = Mapping[str, int]
Encoder = Callable[[int], bytes]
Planner = Callable[[Variables], bytes | Encoder]
Planned = list[tuple[Function, Sequence[int], list[Any], Sequence[tuple[int, Formula]]]]
"""For each launch of a route: its kernel, its grid, what its arguments' planners gave, and the
place and address of each argument that moves."""


class _Argument(NamedTuple):
    plan: Planner
    address_of: Formula | None
    """What its encoder takes, if it may have one."""


class Arguments(dict[Scalar | TensorMap, _Argument]):
    """Those of an artifact on one device. Its routes have most in common, and share them."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        self._device = device
        self._following_m = {"m"} | {
            f"{rule.name}.shape{axis}"
            for rule in manifest.tensors
            for axis, extent in enumerate(rule.shape)
            if "m" in variables_of(extent)
        }
        self.encode = lru_cache(_ENCODINGS_REMEMBERED)(operator.call)
        """Calls an encoder with an address, unless it has done so lately."""

    def __missing__(self, argument: Scalar | TensorMap) -> _Argument:
        if isinstance(argument, Scalar):
            return self.setdefault(argument, _scalar(argument))
        recurs = all(self._following_m.isdisjoint(variables_of(it)) for it in argument.extents)
        return self.setdefault(argument, _tensor_map(argument, self._device, recurs))


class Launcher:
    """One route on one device, with its expressions as formulas."""

    def __init__(
        self, route: Route, functions: Mapping[str, Function], arguments: Arguments
    ) -> None:
        self.workspace_bytes, self._encode = formula(route.workspace_bytes), arguments.encode
        self._launches = []
        for launch in route.launches:
            own = [arguments[each] for each in launch.arguments]
            moving = [(at, it.address_of) for at, it in enumerate(own) if it.address_of]
            function, planners = functions[launch.symbol], [each.plan for each in own]
            self._launches.append((function, formulas(launch.grid), planners, moving))

    def plan(self, variables: Variables) -> Planned:
        planned: Planned = []
        for function, grid_of, planners, moving in self._launches:
            grid = check_grid(grid_of(variables))
            planned.append((function, grid, [plan(variables) for plan in planners], moving))
        return planned

    def place(self, planned: Planned, variables: Variables, tensors: Mapping[str, Tensor]) -> Run:
        """`tensors` is for the driver."""
        runs, encode = [], self._encode
        for function, grid, unplaced, moving in planned:
            arguments = unplaced.copy()
            for at, address_of in moving:
                if (encoder := arguments[at]) is not _BLANK_MAP:
                    arguments[at] = encode(encoder, address_of(variables))
            runs.append(function.prepare(grid, arguments, tensors))
        return runs[0] if len(runs) == 1 else partial(_run_all, runs)


def _run_all(runs: Sequence[Run], stream: int) -> None:
    for run in runs:
        run(stream)


def check_grid(grid: Sequence[int]) -> Sequence[int]:
    x, y, z = grid
    if not (0 < x <= _MAX_GRID and 0 < y <= _MAX_GRID and 0 < z <= _MAX_GRID):
        raise LaunchError(
            f"this call needs a grid of {list(grid)}; each must be from 1 to {_MAX_GRID}"
        )
    return grid


def _scalar(argument: Scalar) -> _Argument:
    value_of, size_bytes = formula(argument.value), argument.size_bytes

    def encode(value: int) -> bytes:
        try:
            return value.to_bytes(size_bytes, "little", signed=value < 0)
        except OverflowError:
            raise LaunchError(
                f"{argument.value} is {value}; it must fit {size_bytes} bytes"
            ) from None

    def encode_later(variables: Variables) -> Encoder:
        value_of(variables)  # A manifest that cannot be evaluated is refused in the first step.
        return encode

    if any(modulus == _WHOLE for _, modulus in _address_uses([argument.value])):
        return _Argument(encode_later, value_of)
    return _Argument(lambda variables: encode(value_of(variables)), None)


def _tensor_map(argument: TensorMap, device: Device, recurs: bool) -> _Argument:
    """`recurs` if its extents are the same at every M, as the weights' are."""
    is_needed, address_of = formula(argument.when), formula(argument.address)
    extents_of, strides_of = formulas(argument.extents), formulas(argument.strides_bytes)
    box_of, fetches_ahead = formulas(argument.box), formula(argument.fetches_ahead)
    element_bytes, swizzle_bytes = argument.element_bytes, argument.swizzle_bytes
    encoders: dict[object, Encoder] = {}

    def plan(variables: Variables) -> bytes | Encoder:
        if not is_needed(variables):
            return _BLANK_MAP
        layout = (
            extents_of(variables),
            strides_of(variables),
            box_of(variables),
            swizzle_bytes,
            fetches_ahead(variables) != 0,
        )
        if recurs and (known := encoders.get(layout)):
            return known
        encode = device.tensor_map_encoder(TiledView(element_bytes, address_of(variables), *layout))
        return remember(encoders, layout, encode, _VIEWS_REMEMBERED) if recurs else encode

    return _Argument(plan, address_of)


def address_moduli(manifest: Manifest) -> list[tuple[str, int]]:
    """The remainders of addresses that a plan depends on, such as `("out.address", 16)`.

    Two calls of one signature that agree in these differ only in what their encoders give.
    """
    fixed: list[Expression] = []
    moving: list[Expression] = []
    for route in manifest.routes:
        fixed += route.cost, route.workspace_bytes, *(each.holds for each in route.requirements)
        for launch in route.launches:
            fixed += launch.grid
            for argument in launch.arguments:
                if isinstance(argument, Scalar):
                    moving.append(argument.value)
                else:
                    moving.append(argument.address)
                    fixed += argument.when, argument.fetches_ahead
                    fixed += *argument.extents, *argument.box, *argument.strides_bytes
    return sorted(_address_uses(fixed) | {use for use in _address_uses(moving) if use[1] != _WHOLE})


def _address_uses(expressions: Iterable[Expression]) -> set[tuple[str, int]]:
    uses, pending = set(), [(each, _WHOLE) for each in set(expressions)]
    while pending:
        expression, modulus = pending.pop()
        if isinstance(expression, str):
            if expression.endswith(".address"):
                # A workspace that the loader allocates has no address yet when a plan is made.
                uses.add((expression, _WHOLE if expression == WORKSPACE_ADDRESS else modulus))
        elif not isinstance(expression, int):
            name, left, right = expression
            modulus = right if name == "mod" and isinstance(right, int) and right else _WHOLE
            pending += (left, modulus), (right, _WHOLE)
    return uses
