"""Planning that the matrix parts share: how long a trip's multiplies and reads take, and widths."""

from math import prod

from kcc.lower.plan import Constants, Rules, Tiling
from kcc.lower.problem import Operand
from kcc.lower.symbolic import Number
from kcc.targets.facts import SCHEDULERS_PER_UNIT

ONES = {"e8m0": 0x7F7F7F7F, "fp8_e4m3": 0x38383838}
"""A word of scales, for an operand that has none of the instruction's kind."""


def width_rules(tiling: Tiling) -> Rules:
    """For instructions of which one spans all of a warp's tile."""
    widest = tiling.problem.instruction.max_columns
    yield (
        tiling.warp_tile[not tiling.swapped] <= widest,
        "warps tile",
        f"a warp's tile is at most {widest} wide",
    )


def multiply_cycles(tiling: Tiling) -> int:
    busy_schedulers = min(SCHEDULERS_PER_UNIT, tiling.tile_warps)
    rate = tiling.problem.instruction.products_per_cycle * busy_schedulers // SCHEDULERS_PER_UNIT
    return prod(tiling.schedule.tile) // rate


def read_cycles(tiling: Tiling, constants: Constants) -> Number:
    """Of shared memory's bandwidth."""
    read_bytes = sum(tiling.held_bytes(it) * _readers(tiling, it) for it in tiling.problem.operands)
    return read_bytes // tiling.target.shared_bytes_per_cycle + constants.trip_cycles


def _readers(tiling: Tiling, operand: Operand) -> int:
    """How often each byte of its tile is read."""
    instruction, schedule = tiling.problem.instruction, tiling.schedule
    if instruction.operands == "shared" and operand.axis != tiling.swapped:
        return schedule.tile[tiling.swapped] // (instruction.rows * instruction.warps)
    return schedule.warps[1 - operand.axis]
