"""The cost model's constants. `python -m bench.fit` fits them to an H100, the only card timed.

They are fitted to rank plans, not one by one, so each is only roughly what its name says.
"""

from typing import NamedTuple


class Constants(NamedTuple):
    # The limits. Each counts in part if it is the worst, and adds a share even if it is not.
    work_percent: int = 81
    memory_percent: int = 85
    uneven_percent: int = 14
    """Of the memory time that the last wave's idle units would have had."""
    work_share_percent: int = 11
    waiting_share_percent: int = 16
    cache_share_percent: int = 29
    """Much of this is power: at its limit, the card slows its clock."""
    idle_share_percent: int = 4
    """Of the time of a unit's resources other than its slowest."""

    # What is left of an operand's traffic through L2, which merges the requests of nearby units.
    multicast_percent: int = 12
    paired_percent: int = 61
    """Of B, where two neighbours have the same columns."""
    one_row_percent: int = 13
    many_rows: int = 17
    """Of A, with one row of tiles; and how many rows it takes for none of A to be merged."""

    # A trip.
    latency_cycles: int = 1528
    """From issuing a copy until its stage can be refilled, with memory under load."""
    copy_bytes_per_cycle: int = 69
    empty_row_percent: int = 490
    """Of a cycle. TMA takes longer to make a row of zeros beyond the edge than to load one."""
    trip_cycles: int = 143
    issue_cycles: int = 24
    """The least that a team takes for each wgmma."""
    carried_scale_percent: int = 45
    """Of a cycle."""

    # A round of promotion: what it takes from the unit, and how long it pauses its own team.
    promotion_cycles: int = 10
    opening_pause_cycles: int = 40
    scale_product_cycles: int = 2
    widening_cycles: int = 145
    widening_alone_cycles: int = 262
    widening_pause_cycles: int = 98
    """These three are for 128 along K."""

    # A tile.
    tile_cycles: int = 728
    overlapped_tile_cycles: int = 229
    piece_cycles: int = 297
    """For each staging buffer that a warp fills."""
    activation_percent: int = 8
    """Of a cycle, for each element."""
    peer_bytes_per_cycle: int = 7
    peer_cycles: int = 120
    refill_cycles: int = 508

    # A launch.
    start_cycles: int = 1097
    launch_cycles: int = 1049
    """These pass during the previous kernel, if there is room beside it."""
    cluster_cycles: int = 815
    early_gain_cycles: int = 1155


FITTED = Constants()
