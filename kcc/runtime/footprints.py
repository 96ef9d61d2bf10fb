"""The bytes that a call's tensors cover, and the checks that need their addresses."""

from collections.abc import Mapping, Sequence
from math import gcd
from typing import NamedTuple

from kcc.errors import LaunchError


class Rows(NamedTuple):
    span_bytes: int
    row_bytes: int
    axes: list[tuple[int, int]]
    """The (stride, extent) of each that steps from row to row, the longest stride first."""


class Role(NamedTuple):
    """What a call asks of a tensor's address, whatever its shape."""

    name: str
    variable: str
    alignment_bytes: int
    written: bool
    may_be: str


Footprint = tuple[Role, Rows]
"""The bytes that a tensor covers, wherever it may start."""


def check_addresses(footprints: Sequence[Footprint], addresses: Mapping[str, int]) -> None:
    for role, rows in footprints:
        address = addresses[role.variable]
        if address == 0:
            raise LaunchError(f"{role.name} has a null address; it must have memory of its own")
        if address % role.alignment_bytes:
            raise LaunchError(
                f"{role.name} starts at {address:#x}; "
                f"it must start on a {role.alignment_bytes}-byte boundary"
            )
        if not role.written:
            continue
        for other, other_rows in footprints:
            distance = addresses[other.variable] - address
            if -other_rows.span_bytes < distance < rows.span_bytes and other is not role:
                _check_neighbours((role, rows), (other, other_rows), distance)


def _check_neighbours(written: Footprint, neighbour: Footprint, distance: int) -> None:
    """For tensors whose spans meet, though their rows may not."""
    (role, rows), (other, other_rows) = written, neighbour
    if not _overlap(rows, other_rows, distance):
        return
    if other.may_be != role.name:
        raise LaunchError(f"{role.name} overlaps {other.name}; it is written, so it must not")
    if distance or other_rows != rows:
        raise LaunchError(
            f"{role.name} overlaps {other.name}; they must be the same view, or share no byte"
        )


def _overlap(one: Rows, other: Rows, distance: int) -> bool:
    """Whether they share a byte, if `other` starts `distance` bytes after `one`.

    Separate buffers, and column slices of one, need no search.
    """
    if not -other.span_bytes < distance < one.span_bytes:
        return False
    if one.axes < other.axes:
        one, other, distance = other, one, -distance
    if not one.axes:
        return True
    # All rows of a tensor start at the same place within this period.
    period = gcd(*[stride for stride, _ in one.axes + other.axes])
    if one.row_bytes <= distance % period <= period - other.row_bytes:
        return False
    (stride, extent), *inner = one.axes
    part_bytes = one.span_bytes - stride * (extent - 1)
    first, last = (distance - part_bytes) // stride + 1, (distance + other.span_bytes) // stride
    return any(
        _overlap(Rows(part_bytes, one.row_bytes, inner), other, distance - part * stride)
        for part in range(max(first, 0), min(last + 1, extent))
    )
