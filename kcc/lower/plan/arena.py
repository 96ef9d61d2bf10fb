"""A workgroup's shared memory. Parts ask the `Arena` for room, and it lays all of that out:

    A's ring | B's ring | staging buffers | scales' rings | barriers and other small regions

Once a workgroup has no next tile, it may use A's and B's rings for other things.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kcc.lower.layouts import SWIZZLE_PERIOD_BYTES, SharedTile, round_up
from kcc.lower.plan.streams import Stream

BARRIER_BYTES = 8
"""PTX ISA, "Size and alignment of mbarrier object"."""
_SMALL_REGIONS_BYTES = 1024
"""Enough for all the barriers and other small regions."""


class Staging(NamedTuple):
    """The buffers through which a warp's results pass to be stored as whole rows."""

    tile: SharedTile
    buffers: int
    in_ring: bool = False
    by_tma: bool = False
    start_bytes: int = 0
    sharers: int = 1
    """How many warps pool their results in each buffer."""
    rest: SharedTile | None = None
    """A shorter or narrower piece, where `tile` does not divide a run of the warp's results."""
    pieces: int = 1
    """How many a buffer holds. If more than one, that is all of a warp's tile."""

    @property
    def warp_bytes(self) -> int:
        return self.buffers * self.pieces * self.tile.size_bytes


@dataclass(frozen=True)
class Memory:
    streams: tuple[Stream, ...]
    """A and B, and then whatever scales pass through the ring."""
    staging: Staging
    regions: Mapping[str, int]
    """Where each small region starts."""
    size_bytes: int
    stage_bytes: int
    """What one more stage would add."""

    def moved_by(self, copy: str) -> list[Stream]:
        return [each for each in self.streams if each.copy == copy]


class Arena:
    def __init__(self, streams: Sequence[Stream], stages: int) -> None:
        self._operands, self._scales, self._stages = streams[:2], streams[2:], stages
        self.ring_bytes = sum(map(self._bytes_of, self._operands))
        self.scale_bytes = sum(map(self._bytes_of, self._scales))
        self._regions: list[tuple[str, int, int]] = []
        self._least_bytes = 0

    def take(self, name: str, size_bytes: int, alignment_bytes: int = BARRIER_BYTES) -> None:
        """Ask for a region, usually a small one. `Memory.regions` will say where it is."""
        self._regions.append((name, size_bytes, alignment_bytes))

    def reuse_ring(self, size_bytes: int) -> None:
        """Make the operands' rings at least this large."""
        self.ring_bytes = max(self.ring_bytes, round_up(size_bytes, SWIZZLE_PERIOD_BYTES))

    def pad_to(self, size_bytes: int) -> None:
        self._least_bytes = max(self._least_bytes, size_bytes)

    def room_bytes(self, limit_bytes: int) -> int:
        """What is left for staging, beside the rings."""
        large = sum(size + step for _, size, step in self._regions if size > _SMALL_REGIONS_BYTES)
        return limit_bytes - self.ring_bytes - self.scale_bytes - large - _SMALL_REGIONS_BYTES

    def lay_out(self, staging: Staging, warps: int) -> Memory:
        start_bytes = 0 if staging.in_ring else self.ring_bytes
        staging_end = start_bytes + warps // staging.sharers * staging.warp_bytes
        scale_start = self.ring_bytes if staging.in_ring else staging_end
        end, regions = max(scale_start + self.scale_bytes, staging_end), {}
        # The most aligned go first, so that none needs padding.
        for name, size_bytes, alignment_bytes in sorted(self._regions, key=lambda each: -each[2]):
            regions[name] = round_up(end, alignment_bytes)
            end = regions[name] + size_bytes
        operand_bytes = sum(each.stage_bytes for each in self._operands)
        return Memory(
            streams=(*self._place(self._operands, 0), *self._place(self._scales, scale_start)),
            staging=staging._replace(start_bytes=start_bytes),
            regions=regions,
            size_bytes=max(end, self._least_bytes),
            stage_bytes=operand_bytes + self.scale_bytes // self._stages,
        )

    def _bytes_of(self, stream: Stream) -> int:
        return self._stages * stream.laps * stream.stage_bytes

    def _place(self, streams: Sequence[Stream], start_bytes: int) -> list[Stream]:
        placed = []
        for stream in streams:
            placed.append(stream._replace(start_bytes=start_bytes))
            start_bytes += self._bytes_of(stream)
        return placed
