"""A schedule, which is every choice made, and the terms in which parts offer and limit choices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kcc.frontend.sections import Reduction

MAX_SPLIT_K = 64

Pins = Mapping[str, Any]
"""The schedule keys that the user gave."""
Options = Mapping[str, Sequence[Any]]
"""For some keys, the values to consider, the best first."""
Rule = tuple[bool, str, str]
"""Whether it holds, the keys that could cure it (the likeliest first), and what to say if not."""
Rules = Iterator[Rule]
"""Each is worked out only if those before it hold, so it may assume them."""


@dataclass(frozen=True)
class Schedule:
    """A key that no part of the target offers is None."""

    tile: tuple[int, int, int]
    warps: tuple[int, int]
    cluster: tuple[int, int]
    stages: int
    load: Literal["dma", "register"]
    swizzle: bool
    split_k: int
    reduction: Reduction
    pair: bool | None = None
    prefetch: int | None = None
    partitions: tuple[int, int] | None = None
    wait_hint: int | None = None
    swap: bool | None = None
    ping_pong: bool | None = None
    early_trips: int | None = None
    byte_scales: bool | None = None


PREFERENCE = "byte_scales", "pair", "prefetch", "load", "warps", "partitions", "stages"
"""The keys that have several options. To find a legal schedule, the last gives way first: fewer
stages are tried before other warps are."""
OFF_IS_HARMLESS = "pair", "ping_pong", "early_trips", "byte_scales"
"""A spec may turn these off even for a target that lacks them."""
RESOURCE_KEYS = {"warps", "load", "partitions", "prefetch"}
"""Pinning one of these may leave no schedule that builds without spills."""
CLOSED_KEYS = {"prefetch"}
"""Integer keys whose options are all the values that they can have."""


class Family(NamedTuple):
    """A kind of schedule that suits some shapes, beside the usual kind."""

    keys: Pins
    favoured: Options
    """The tiles and clusters that have proved worth a look. If empty, only the tuner tries it."""
    sharing: tuple[int, ...] = (1,)
    """How many workgroups its rings leave room for on a unit."""
    is_usual: bool = False
    """Whether the usual search finds its plans anyway, unless K is split."""
    may_split: bool = True
    stores_whole: bool = False
    """Whether it gives up a stage, for a store that need not be waited for."""
