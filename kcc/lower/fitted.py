"""The cost model's constants. `python -m bench.fit` fits them to an H100, the only card timed.

They are fitted to rank plans, not one by one, so each is only roughly what its name says.
"""

from typing import NamedTuple


class Constants(NamedTuple):
    # The limits. Each counts in part if it is the worst, and adds a share even if it is not.
    work_percent: int = 85
    memory_percent: int = 83
    tail_percent: int = 77
    work_share_percent: int = 9
    waiting_share_percent: int = 8
    cache_share_percent: int = 27
    """Much of this is power: at its limit, the card slows its clock."""
    idle_share_percent: int = 7
    """Of the time of a unit's resources other than its slowest."""

    # What is left of an operand's traffic through L2, which merges the requests of nearby units.
    multicast_percent: int = 25
    paired_percent: int = 42
    """Of B, where two neighbours have the same columns."""
    one_row_percent: int = 37
    many_rows: int = 15
    """Of A, with one row of tiles; and how many rows it takes for none of A to be merged."""

    # A trip.
    latency_cycles: int = 1667
    """From issuing a copy until its stage can be refilled, with memory under load."""
    copy_bytes_per_cycle: int = 80
    empty_row_percent: int = 514
    """Of a cycle. TMA takes longer to make a row of zeros beyond the edge than to load one."""
    trip_cycles: int = 79
    issue_cycles: int = 36
    """The least that a team takes for each wgmma."""
    carried_scale_percent: int = 37
    """Of a cycle."""

    # A round of promotion: what it takes from the unit, and how long it pauses its own team.
    promotion_cycles: int = 10
    promotion_pause_cycles: int = 69
    scale_product_cycles: int = 3
    widening_cycles: int = 139
    widening_pause_cycles: int = 92
    """These two are for 128 along K."""

    # A tile.
    tile_cycles: int = 928
    overlapped_tile_cycles: int = 200
    piece_cycles: int = 270
    """For each staging buffer that a warp fills."""
    activation_percent: int = 12
    """Of a cycle, for each element."""
    peer_bytes_per_cycle: int = 7
    peer_cycles: int = 158
    refill_cycles: int = 518

    # A launch.
    start_cycles: int = 1149
    launch_cycles: int = 1389
    """These pass during the previous kernel, if there is room beside it."""
    ring_percent: int = 6
    """Of the time to fill the whole ring, by which the first stage is late."""
    cluster_cycles: int = 450
    early_gain_cycles: int = 500
    early_loss_cycles: int = 900


FITTED = Constants()
