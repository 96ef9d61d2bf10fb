"""The terms in which a part says what it costs. `kcc.lower.search.cost` puts them together.

Time comes in two kinds. *Work* keeps one of a unit's resources busy, so it adds up over the
workgroups that share the unit. *Waiting* is what one workgroup takes even on an idle unit, so it
overlaps with that of the others.
"""

from typing import NamedTuple

from kcc.lower.symbolic import Number


class Cycles(NamedTuple):
    """What a part costs whatever the shape."""

    trip_work: tuple[Number, ...] = ()
    """For each resource that it keeps busy, in one trip round the main loop."""
    trip_wait: tuple[Number, ...] = ()
    """For each chain of steps that a trip cannot be faster than."""
    tile_work: Number = 0
    tile_wait: Number = 0
    """These two are for each tile, beside its trips."""
    store: Number = 0
    drain: Number = 0
    """What a store goes on for, after its warps have turned to the next tile."""
    hides_store: bool = False
    """Whether it lets the next tile's multiplies run while one is stored."""


class Workload(NamedTuple):
    """A shape, as one plan cuts it up."""

    m: Number
    n: Number
    units: Number
    tiles: Number
    tile_columns: Number
    """Each chunk of K counts as a tile, here and in `tiles`."""
    trips: Number


class LaunchCycles(NamedTuple):
    """What a part costs on a workload."""

    limits: tuple[Number, ...] = ()
    """Times that the whole launch cannot be faster than."""
    saved: Number = 0
    added: Number = 0
    skipped: Number = 0
    """Of each unit's work, what it turns out not to need."""


class Constants(NamedTuple):
    """The cost model's. They are fitted together, so each is only roughly what its name says.

    Those that a card's formula and parts do not read stay 0.
    """

    # A trip.
    work_percent: Number = 0
    waiting_percent: Number = 0
    latency_cycles: Number = 0
    """From issuing a copy until its stage can be refilled, with memory under load."""
    multicast_latency_cycles: Number = 0
    handshake_cycles: Number = 0
    """What a trip takes longer if its stage is freed in other workgroups too."""
    copy_bytes_per_cycle: Number = 0
    empty_row_percent: Number = 0
    """Hundredths of a cycle for TMA to make a row of zeros beyond the edge. Loading is quicker."""
    trip_cycles: Number = 0
    read_percent: Number = 0
    """Of the time to read operands from shared memory, what shows beside the multiplies."""
    issue_cycles: Number = 0
    """The least that a team takes for each wgmma."""
    carried_scale_percent: Number = 0
    """Hundredths of a cycle, for each scale that passes through registers."""
    skipped_percent: Number = 0
    """Of the multiplies of a group's empty bands, what skipping them saves."""

    # A round of a sum that is promoted, or whose weights are widened.
    promotion_cycles: Number = 0
    promotion_percent: Number = 0
    """Hundredths of a cycle for each 64 partial sums, where the warps that multiply add them."""
    scale_product_percent: Number = 0
    """Hundredths of a cycle for each scale that a lane applies."""
    widening_cycles: Number = 0
    folding_cycles: Number = 0
    widening_alone_cycles: Number = 0
    """These three are for 128 values of K. "Alone" is the least, however narrow the tile."""
    arithmetic_percent: Number = 0
    """Of all that, what shows beside the multiplies."""
    promotion_pause_percent: Number = 0
    widening_pause_percent: Number = 0
    """Of each, how long its own team stands still."""

    # A tile.
    tile_cycles: Number = 0
    overlapped_tile_cycles: Number = 0
    piece_cycles: Number = 0
    """For each staging buffer that a warp fills."""
    lone_buffer_cycles: Number = 0
    """Likewise, if it has only one."""
    staged_piece_cycles: Number = 0
    """For each piece of each warp, where a buffer takes its whole tile."""
    stored_line_percent: Number = 0
    stored_row_percent: Number = 0
    """Hundredths of a cycle, for each 128 bytes and for each row of a buffer."""
    hidden_store_percent: Number = 0
    """Of a store that the next tile hides, the least that a tile then takes."""
    drain_stall_percent: Number = 0
    """Of a store that drains beside the next tile, how long it holds up that tile's loads."""
    activation_percent: Number = 0
    """Hundredths of a cycle, for each element."""
    peer_line_percent: Number = 0
    """Hundredths of a cycle, to send 128 bytes of sums to another workgroup."""
    exchange_cycles: Number = 0
    peer_cycles: Number = 0
    refill_cycles: Number = 0

    # How tiles are dealt out. The first three are hundredths of a tile, added to a unit's.
    last_wave_percent: Number = 0
    crowding_percent: Number = 0
    early_crowding_percent: Number = 0
    packed_percent: Number = 0
    """Of what a launch would lose if its workgroups took as few units as can hold them."""
    uneven_percent: Number = 0
    """Of the memory time that the last wave's idle units would have had."""
    tail_percent: Number = 0
    """Of a tile's waits, added if workgroups that share a unit need a further wave."""

    # Memory.
    memory_percent: Number = 0
    result_percent: Number = 0
    """Of `out`, what is written back before the kernel ends."""
    ragged_result_percent: Number = 0
    """What that costs in addition, where tiles or their pieces end within a line."""
    crossing_percent: Number = 0
    lone_crossing_percent: Number = 0
    """What B costs in addition if many clusters, or many lone workgroups, read each line."""
    drifting_crossing_percent: Number = 0
    """Likewise for lone workgroups with groups, whose tiles differ and so fall out of step."""
    last_tile_percent: Number = 0
    """Of what a tile takes beside its trips, what follows the last load."""

    cache_bytes_per_cycle: Number = 0
    """What L2 can give each unit, once the loads that are shared have been discounted as below."""
    # Energy.
    product_percent: Number = 0
    """Of the multiplies' time, if all units shared them evenly."""
    loaded_bytes_per_cycle: Number = 0
    a_load_percent: Number = 0
    a_multicast_percent: Number = 0
    multicast_percent: Number = 0
    paired_percent: Number = 0
    """Of a load of B: one of A, plain or multicast; one that is multicast; one that two merge."""

    # A launch.
    start_cycles: Number = 0
    launch_cycles: Number = 0
    """These pass during the previous kernel, if there is room beside it."""
    cluster_cycles: Number = 0
    last_trip_percent: Number = 0
    last_store_percent: Number = 0
    last_drain_percent: Number = 0
    fill_percent: Number = 0
    """Hundredths of a cycle for each KiB of B in the ring, whose first stages all wait together."""
    early_gain_cycles: Number = 0
    early_loss_cycles: Number = 0
    """For each trip that is fetched early, by a plan that has nothing to gain by it."""
    reduction_cycles: Number = 0
    """For the second kernel of an ordered split."""
    underfilled_cycles: Number = 0
    """Unless 0, a grid that needlessly leaves over a quarter of the units idle is charged this, and
    half its time again."""

    # What `estimate` adds of each limit, beside the worst one.
    work_share_percent: Number = 0
    waiting_share_percent: Number = 0
    cache_share_percent: Number = 0
    idle_share_percent: Number = 0
    """Of the time of a unit's resources other than its slowest."""
