"""Short boxes for the last rows of an operand, so that TMA has no zeros to make.

TMA fills the part of a box that lies beyond its tensor with zeros. On an H100 such a row takes over
three times as long as a real one. So an operand gets a second tensor map, whose box has only the
rows that the last box has inside the tensor. The rest of the stage keeps what it held, which
reaches only sums that are never stored.

A box that lies wholly outside loads those same last rows. Then every workgroup of a cluster still
sends something on every trip, which is what keeps them in step.
"""

from typing import NamedTuple

from kcc.ir import Index, Value
from kcc.lower.kernel import Context
from kcc.lower.layouts import SWIZZLE_ROWS
from kcc.lower.plan import Stream, Tiling
from kcc.lower.plan.tiling import Count
from kcc.lower.symbolic import ceil_div

_FEW_ROWS = 2 * SWIZZLE_ROWS
"""A box no taller than this has too few zeros to be worth a second map."""


def has_short_box(tiling: Tiling, stream: Stream) -> bool:
    if not stream.is_operand or makes_zeros(tiling, stream):
        return False
    operand = stream.operand
    size, span = tiling.problem.extents[operand.size].fixed, tiling.tile_grid.span[operand.axis]
    return share_rows(stream) > _FEW_ROWS and not (size and -size % span < SWIZZLE_ROWS)


def makes_zeros(tiling: Tiling, stream: Stream) -> bool:
    """Whether TMA is left to fill the rows beyond the operand's end, with no short box.

    Only if boxes start at multiples of their height does the loader know the last one's.
    """
    operand = stream.operand
    return not tiling.target.card.fills_slowly or operand.transposed or operand.row_alignment > 0


def share_rows(stream: Stream) -> int:
    """Those that one workgroup loads, for all that hold the same tile."""
    return stream.tile.rows // stream.cluster.copies


def short_rows(size: Count, box_rows: int) -> Count:
    """The height of the last box. It is rounded up, for the sake of whole swizzles and vectors."""
    return ceil_div((size - 1) % box_rows + 1, SWIZZLE_ROWS) * SWIZZLE_ROWS


class Share(NamedTuple):
    """What a workgroup loads of one tile."""

    tensor_map: Value
    first_row: Value
    missing_rows: Index
    """Of the whole tile, once every share has landed."""


def share_of(context: Context, stream: Stream, tile_row: Value) -> Share:
    build, rows, size = context.build, share_rows(stream), context.sizes[stream.operand.size]
    own_row = tile_row + stream.cluster.copy_number(context.rank) * rows
    last = (size - 1) // rows * rows
    usual, short = (context.parameters[f"{stream.tensor}{it}_map"] for it in ("", "_short"))
    starts = range(0, stream.tile.rows, rows)
    lack = rows - short_rows(size, rows)
    return Share(
        build.select(last > own_row, usual, short),
        build.value("min", own_row, last),
        sum((build.select(tile_row + each < last, 0, lack) for each in starts), 0),
    )
