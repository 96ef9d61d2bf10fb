"""The tiles that Hopper's matrix part offers the planner, in families.

An instruction is 64 tall and any multiple of 8 wide. So a usual tile can be cut finely along N, and
a swapped one along M. Fine cuts let a grid just fill the card, which helps only if N is known, and
if M says how many tiles there are. Such a problem is called a *layer* here.
"""

from collections.abc import Iterable, Iterator
from itertools import product

from kcc.lower.plan import Family, Options
from kcc.lower.problem import Problem

Tile = tuple[int, int, int]

_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_NARROW_HEIGHTS = (8, 16, 32, 64, 128)
_TALL_HEIGHTS = (96, 160, 192, 256)
"""With one accumulator there is room for these, over which widening is spread further."""
_LOW_HEIGHTS = (8, 16, 24, 32, 48, 64)
"""Of a layer's swapped tiles, those that may share a unit."""
_WIDENED_DEPTHS = (128, 256)
_FULLEST_SIDES = (192, 256), (120, 256)
"""Their sums come nearest to a limit on registers, with or without those of the service warps."""
_ALONE, _DOWN, _FOURS = ((1, 1),), ((1, 1), (2, 1)), ((2, 2), (4, 1), (1, 4))
_MOST_COLUMNS_FOR_FOURS = 3072
"""Only small tiles fill the card with so few, and those wait for L2 unless many share each load."""


def usual_tiles(problem: Problem, fine: bool) -> Iterator[Tile]:
    line = problem.line_depth
    heights = (64, 128) if problem.operands[0].gathered else (64, 128, 192, 256)  # For registers.
    step = 8 if _is_layer(problem) and not problem.promotion_depth else 16
    # Few large tiles fit a ring at twice the depth. It pays only to spare a promoted sum's pauses.
    deep_sides = 256 if problem.promotion_depth else 160
    for m, n, k in product(heights, range(16, 257, step) if fine else _WIDTHS, (line, 2 * line)):
        if (k == line or m + n <= deep_sides) and not (fine and _often_spills(problem, m, n)):
            yield m, n, k


def swapped_tiles(problem: Problem) -> Iterator[Tile]:
    line, widened = problem.line_depth, problem.operands[1].widened
    depths = _WIDENED_DEPTHS if widened else (line, 2 * line, 4 * line)
    yield from product(_NARROW_HEIGHTS, (64, 128, 256), depths)
    if widened and not problem.promotion_depth:
        yield from product(_TALL_HEIGHTS, (128, 256), sorted({line, depths[0]}))


def families(problem: Problem) -> Iterator[Family]:
    sides = [(128, 128), (128, 176), (128, 192), (256, 96)]
    # 192×128 suits programs over whole heads. Other layers get it only with no scales or bias.
    is_bare = _is_layer(problem) and not problem.epilogue.early_loads
    sides += [(192, 128)] * (is_bare or not problem.epilogue.is_copy)
    sides += [(128, n) for n in (96, 112, 144, 160, 208) if _is_layer(problem)]
    favoured: Options = {"tile": [(*it, problem.line_depth) for it in sides]}
    if _is_layer(problem) and problem.halves > 1:  # Without a cluster, gated ones are slow.
        favoured = {**favoured, "cluster": ((2, 1), (1, 2))}
    yield Family({"ping_pong": True}, favoured)
    if not problem.operands[1].widened:
        widths = range(128, 257, 16 if problem.extents["n"].fixed else 64)
        sides = [it for it in product((128, 192, 256), widths) if not _often_spills(problem, *it)]
        tiles = [(*it, problem.line_depth) for it in sides]
        yield Family({}, {"tile": tiles}, stores_whole=True)


def families_for_few_tiles(problem: Problem) -> Iterator[Family]:
    line, is_layer, widened = problem.line_depth, _is_layer(problem), problem.operands[1].widened
    depths = _WIDENED_DEPTHS if widened else (line, 2 * line)
    heights: tuple[int, ...]
    if widened:
        heights = _LOW_HEIGHTS if problem.extents["n"].fixed else _NARROW_HEIGHTS
        yield _swapped(product(heights, (64, 128), depths), _ALONE, sharing=(1, 2, 4))
        yield _swapped(product(heights[:3], (192,), depths), _ALONE)
    else:
        widths = (32, 64, 96, 128, 192, 256) if is_layer else (32, 64, 128, 256)
        tiles = list(product((64, 128, 192) if is_layer else (64, 128), widths, depths))
        yield Family({}, {"tile": tiles, "cluster": _DOWN}, is_usual=True)
        if is_layer and problem.extents["n"].maximum <= _MOST_COLUMNS_FOR_FOURS:
            tiles = list(product([128], (48, 64, 80, 96), [line]))
            yield Family({}, {"tile": tiles, "cluster": _FOURS}, may_split=False)
        heights = _LOW_HEIGHTS if is_layer else (8, 16, 32)
        yield _swapped(product(heights, (64, 128), depths), _ALONE, (1, 2) if is_layer else (2,))
    if not (is_layer or (widened and problem.extents["n"].fixed)):
        return
    if problem.promotion_depth and not widened:
        return  # Swapped, a lane would need a scale of A for every other sum.
    step = 8 if is_layer else 32
    tall = (
        (m, n, k)
        for n, k in product((64, 128, 192, 256), depths)
        for m in range(32, 257, step)
        if not _often_spills(problem, m, n, swapped=True)
    )
    tiles = [(m, n, k) for m, n, k in tall if k == depths[0] or m + n * (not widened) <= 160]
    yield _swapped(tiles, ((1, 1), (2, 1), (1, 2)))._replace(may_split=False)
    # A warp with two bands has no registers left to add up a split.
    yield _swapped((it for it in tiles if it[0] % 16 == 0 and it[1] < 256), _DOWN)


def _often_spills(problem: Problem, height: int, width: int, *, swapped: bool = False) -> bool:
    """Where the budget of registers is too hopeful. One spill has the whole artifact built again.

    Rows cost most when swapped, since each lane then holds a part of every fourth row.
    """
    epilogue = problem.epilogue
    vectors = (each.tensor for each in epilogue.early_loads if each.tensor.inner_axes)
    has_row_scales = any(each.rows.size == "m" for each in vectors)
    if has_row_scales and _is_layer(problem) and (height, width) in _FULLEST_SIDES:
        return True
    if swapped and epilogue.is_scattered:
        return height > 128
    has_inputs = bool(epilogue.early_loads or epilogue.late_loads)
    return swapped and has_inputs and width == 256 and height > 176


def _swapped(
    tiles: Iterable[Tile], clusters: tuple[tuple[int, int], ...], sharing: tuple[int, ...] = (1,)
) -> Family:
    return Family({"swap": True}, {"tile": list(tiles), "cluster": clusters}, sharing)


def _is_layer(problem: Problem) -> bool:
    return bool(problem.extents["n"].fixed) and not problem.grouping.count
