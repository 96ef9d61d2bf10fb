"""The layers of served models, the third of them that no fit may see, and random cases on them.

layers.csv has linear layers, whole or as one of `tp` GPUs holds them. experts.csv has expert
layers as one of eight GPUs holds them, with an eighth of the model's experts as its groups.
"""

import hashlib
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from bench.cases import (
    GROUPED,
    GROUPED_BLOCKWISE,
    LARGEST_GROUPED_M,
    LARGEST_M,
    LOW_BIT,
    ROOT,
    SUITE,
    Case,
    read_rows,
)

SPECS = "bf16", "fp8_ptpc", "fp8_blockwise", "w4a16_int4", GROUPED_BLOCKWISE, *LOW_BIT
LAYERS_PER_SPEC = 12
_DENSE_PER_GROUPED_LAYER = 3
_SIZES_PER_LAYER = 4
"""A layer's artifact and weights cost more than a timing does, so several sizes share them."""
_UNSCALED_ALONG_K = "bf16", "grouped_bf16", "fp8_ptpc", "w8a8_int8"
_SCALE_BLOCK = 128
"""Checkpoints with scales along K have whole blocks of them."""
_FEWEST_ROWS_PER_GROUP = 2
"""With fewer, so few experts are read that L2 would hold them."""


class Layer(NamedTuple):
    n: int
    k: int
    groups: int


def _read(name: str) -> list[Layer]:
    rows = read_rows(ROOT / "bench" / name)
    return [Layer(int(row["n"]), int(row["k"]), int(row.get("groups", 1))) for row in rows]


LINEARS, EXPERTS = _read("layers.csv"), _read("experts.csv")
_LISTED = {(layer.n, layer.k) for layer in LINEARS + EXPERTS}
_FITTED = {(case.n, case.k) for case in SUITE}


def is_held_out(n: int, k: int) -> bool:
    """Whether no fit may see this layer, in any spec and at any M.

    A hash decides, so that nobody chooses, and listing another layer moves none. The suite's layers
    are never held out, since the cost model was fitted to them before there was a rule.
    """
    digest = int(hashlib.sha256(f"{n}x{k}".encode()).hexdigest(), 16)
    return digest % 3 == 0 and (n, k) in _LISTED and (n, k) not in _FITTED


def draw(
    seed: int, specs: Iterable[str] = SPECS, layers: int = LAYERS_PER_SPEC, *, held_out: bool
) -> list[Case]:
    """Cases on the held-out layers, or on the others. A spec's do not depend on the other specs."""
    cases = []
    for spec in specs:
        random, pool = Random(f"{seed} {spec}"), pool_of(spec, held_out)
        count = -(-layers // _DENSE_PER_GROUPED_LAYER) if spec == GROUPED_BLOCKWISE else layers
        for layer in sorted(random.sample(pool, min(count, len(pool)))):
            cases += (Case(spec, m, *layer) for m in _sizes_of_m(random, layer.groups))
    return cases


def pool_of(spec: str, held_out: bool) -> list[Layer]:
    multiple = 1 if spec in _UNSCALED_ALONG_K else _SCALE_BLOCK
    listed = EXPERTS if spec in GROUPED else LINEARS
    return [it for it in listed if is_held_out(it.n, it.k) == held_out and it.k % multiple == 0]


def _sizes_of_m(random: Random, groups: int) -> list[int]:
    """An expert layer also gets the largest M, which has a row of its own in the report."""
    if groups == 1:
        return _log_uniform(random, 1, LARGEST_M, _SIZES_PER_LAYER)
    fewest = _FEWEST_ROWS_PER_GROUP * groups
    return [*_log_uniform(random, fewest, LARGEST_M, _SIZES_PER_LAYER - 1), LARGEST_GROUPED_M]


def _log_uniform(random: Random, low: int, high: int, count: int) -> list[int]:
    """One from each of `count` equal parts of the log scale, so that no draw lacks large sizes."""
    shares = ((part + random.random()) / count for part in range(count))
    return [round(low * (high / low) ** share) for share in shares]
