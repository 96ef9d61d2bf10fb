"""How many cycles a plan takes for one trip round the main loop, and for a tile beside its trips.

This adds up what the parts say, for `estimate`. `kcc.lower.plan.cycles` defines work and waiting.
"""

from typing import NamedTuple

from kcc.lower.interfaces import Parts
from kcc.lower.plan import Constants, Plan
from kcc.lower.symbolic import Number, maximum


class TileCycles(NamedTuple):
    trip_copy: Number
    trip_work: Number
    trip_wait: Number
    tile_work: Number
    tile_wait: Number
    last_store: Number
    """A store that is hidden by the next tile still shows after the last one."""


def tile_cycles(plan: Plan, parts: Parts, constants: Constants) -> TileCycles:
    costs = [part.cycles(plan, constants) for part in parts.all]
    copy = sum(map(plan.tiling.held_bytes, plan.problem.operands)) // constants.copy_bytes_per_cycle
    busy = [copy, *(cycles for each in costs for cycles in each.trip_work)]
    most = maximum(*busy)
    trip_work = most + (sum(busy) - most) * constants.idle_share_percent // 100
    trip_wait = constants.latency_cycles + trip_work
    if ahead := parts.pipeline.trips_ahead(plan):
        chains = (cycles for each in costs for cycles in each.trip_wait)
        trip_wait = maximum(constants.latency_cycles // ahead, *chains)

    store, is_hidden = sum(each.store for each in costs), any(each.hides_store for each in costs)
    tile_work = constants.overlapped_tile_cycles if is_hidden else constants.tile_cycles + store
    tile_work += sum(each.tile_work for each in costs)
    tile_wait = tile_work + sum(each.tile_wait for each in costs)
    tile_wait += constants.refill_cycles * (not plan.tiling.is_persistent)
    return TileCycles(copy, trip_work, trip_wait, tile_work, tile_wait, store * is_hidden)
