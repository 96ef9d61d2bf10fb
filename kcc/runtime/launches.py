"""From a route and a call's variables to grids and argument bytes.

It takes two steps, since many calls differ only in their addresses. The first gives the bytes of
every argument that holds no address, and a function for each of the others.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kcc.errors import LaunchError
from kcc.expression import Expression, formula, formulas
from kcc.manifest import Manifest, Route, Scalar, TensorMap
from kcc.runtime.checks import WORKSPACE_ADDRESS
from kcc.runtime.driver import Device, Function, TiledView
from kcc.runtime.memo import remember

TENSOR_MAP_BYTES = 128
_MAX_GRID = 2**31 - 1
_WHOLE = 2**64
"""The modulus that leaves an address as it is."""
_MAPS_REMEMBERED = 256
"""Of one argument: room for the weights of every layer that shares an op."""

Variables = Mapping[str, int]
Argument = bytes | Callable[[Variables], bytes]
"""A kernel argument, or a function of the variables if it changes with an address."""


class Planned(NamedTuple):
    function: Function
    grid: Sequence[int]
    arguments: Sequence[Argument]


class Launcher:
    """One route on one device, with its expressions as formulas."""

    def __init__(self, route: Route, device: Device, functions: Mapping[str, Function]) -> None:
        self.workspace_bytes = formula(route.workspace_bytes)
        self._launches = [
            (
                functions[launch.symbol],
                formulas(launch.grid),
                [
                    _scalar(each) if isinstance(each, Scalar) else _tensor_map(each, device)
                    for each in launch.arguments
                ],
            )
            for launch in route.launches
        ]

    def plan(self, variables: Variables) -> list[Planned]:
        return [
            Planned(function, check_grid(grid(variables)), [each(variables) for each in arguments])
            for function, grid, arguments in self._launches
        ]


def check_grid(grid: Sequence[int]) -> Sequence[int]:
    if min(grid) < 1 or max(grid) > _MAX_GRID:
        raise LaunchError(
            f"this call needs a grid of {list(grid)}; each must be from 1 to {_MAX_GRID}"
        )
    return grid


def _scalar(argument: Scalar) -> Callable[[Variables], Argument]:
    value_of, size_bytes = formula(argument.value), argument.size_bytes

    def pack(variables: Variables) -> bytes:
        value = value_of(variables)
        try:
            return value.to_bytes(size_bytes, "little", signed=value < 0)
        except OverflowError:
            raise LaunchError(
                f"{argument.value} is {value}; it must fit {size_bytes} bytes"
            ) from None

    def pack_later(variables: Variables) -> Argument:
        value_of(variables)  # A manifest that cannot be evaluated is refused in the first step.
        return pack

    moves = any(modulus == _WHOLE for _, modulus in _address_uses([argument.value]))
    return pack_later if moves else pack


def _tensor_map(argument: TensorMap, device: Device) -> Callable[[Variables], Argument]:
    """It remembers what it encoded, since the weights' maps are the same at every M."""
    is_needed, address_of = formula(argument.when), formula(argument.address)
    sizes_of = formulas((*argument.extents, *argument.box, *argument.strides_bytes))
    fetches_ahead, rank = formula(argument.fetches_ahead), len(argument.extents)
    encoders: dict[object, Argument] = {}
    encoded: dict[object, bytes] = {}

    def plan(variables: Variables) -> Argument:
        if not is_needed(variables):
            return bytes(TENSOR_MAP_BYTES)
        key = sizes, is_eager = sizes_of(variables), bool(fetches_ahead(variables))
        if known := encoders.get(key):
            return known
        view = TiledView(
            argument.element_bytes,
            address_of(variables),
            sizes[:rank],
            sizes[2 * rank :],
            sizes[rank : 2 * rank],
            argument.swizzle_bytes,
            is_eager,
        )
        encode = device.tensor_map_encoder(view)

        def pack(variables: Variables) -> bytes:
            address = address_of(variables)
            found = encoded.get((encode, address))
            return found or remember(encoded, (encode, address), encode(address), _MAPS_REMEMBERED)

        return remember(encoders, key, pack, _MAPS_REMEMBERED)

    return plan


def address_moduli(manifest: Manifest) -> list[tuple[str, int]]:
    """The remainders of addresses that a plan depends on, such as `("out.address", 16)`.

    Two calls of one signature that agree in these differ only in the functions among their
    `Argument`s.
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
    uses, pending = set(), [(each, _WHOLE) for each in expressions]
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
