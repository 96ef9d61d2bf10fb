"""A schedule that breaks a rule is refused, with the limit and a value that works."""

import json
import re

import pytest

import kcc
from kcc import SpecError
from kcc.lower.search.planner import choose_plans
from tests.support.artifacts import build
from tests.support.blackwell import indexed
from tests.support.specs import dense, example

REFUSED = [
    ("sm_90a", {"tile": [128, 128, 24]}, "tile", "k must be a multiple of 16"),
    ("sm_90a", {"tile": [100, 128, 64]}, "tile", "tile m must be a multiple of 16"),
    ("sm_90a", {"tile": [128, 128, 64], "warps": [4, 12]}, "warps", "at most 28 warps"),
    ("sm_90a", {"warps": [2, 2]}, "warps", "4 warps along m issue each wgmma"),
    ("sm_90a", {"tile": [128, 256, 64], "stages": 5}, "stages", "5 × 49,152 bytes .* has 232,448"),
    ("sm_90a", {"stages": 1}, "stages", "freed only once"),
    ("sm_90a", {"cluster": [4, 4]}, "cluster", "is at most 8"),
    ("sm_90a", {"tile": [64, 24, 64], "cluster": [2, 1]}, "cluster", "cannot split 24 rows"),
    ("sm_90a", {"tile": [512, 64, 64], "cluster": [1, 1]}, "tile", "at most 256 rows"),
    ("sm_90a", {"tile": [64, 512, 64], "warps": [4, 1]}, "warps", "at most 256 wide"),
    ("sm_90a", {"tile": [192, 224, 64], "warps": [12, 1]}, "warps|tile", "one wgmma needs 138"),
    ("sm_90a", {"tile": [256, 256, 64]}, "tile", "registers for accumulators"),
    ("sm_90a", {"tile": [100, 100, 100]}, "tile", "k must be a multiple of 16; try"),
    ("gfx950", {"tile": [1024, 1024, 1024]}, "tile", "shared memory .*; try"),
    ("sm_90a", {"tile": [64, 8, 16], "stages": 90}, "stages", "; try 64"),
    ("sm_90a", {"cluster": [3, 1]}, "cluster", "a power of two"),
    ("sm_90a", {"split_k": 65}, "split_k", "at most 64 chunks; try 64"),
    ("sm_90a", {"split_k": 9, "reduction": "cluster"}, "split_k", "8 workgroups.*; try 8"),
    ("sm_90a", {"split_k": 8, "reduction": "cluster", "cluster": [2, 1]}, "split_k", "8 workg"),
    ("sm_90a", {"split_k": 2, "reduction": "cluster", "ping_pong": True}, "ping_pong", "one tile"),
    ("sm_90a", {"tile": [64, 32, 64], "swap": True}, "tile", "tile n must be a multiple of 16"),
    ("sm_100a", {"reduction": "cluster"}, "reduction", "cannot sum within a cluster"),
    ("gfx950", {"reduction": "cluster"}, "reduction", "cannot sum within a cluster"),
    ("sm_100a", {"ping_pong": True}, "ping_pong", "no such setting"),
    ("gfx950", {"swap": False}, "swap", "no such setting"),
    ("sm_100a", {"warps": [4, 1]}, "warps", "no such setting"),
    ("sm_100a", {"tile": [64, 64, 64]}, "tile", "m must be"),
    ("sm_100a", {"pair": True, "cluster": [1, 2]}, "pair", "two workgroups along"),
    ("gfx1250", {"stages": 5}, "stages", "2 to 4 stages; try 4"),
    ("gfx1250", {"swizzle": True}, "swizzle", "padded"),
    ("gfx1250", {"tile": [64, 64, 96]}, "tile", "a power of two of bytes"),
    ("sm_90a", {"load": "register"}, "load", "with TMA"),
    ("sm_90a", {"swizzle": False}, "swizzle", "always swizzled"),
    ("sm_90a", {"prefetch": 1}, "prefetch", "no such setting"),
    ("sm_90a", {"pair": True}, "pair", "no such setting"),
    ("gfx950", {"wait_hint": 5}, "wait_hint", "no such setting"),
    ("gfx950", {"cluster": [2, 1]}, "cluster", "at most 1"),
    ("gfx950", {"tile": [96, 64, 64], "warps": [3, 1]}, "warps", "a power of two"),
    ("gfx950", {"stages": 1, "prefetch": 1}, "stages", "needs at least 2 stages"),
    (
        "gfx950",
        {"tile": [64, 64, 64], "partitions": [3, 1]},
        "partitions",
        "which partitions must divide",
    ),
    (
        "gfx950",
        {"tile": [256, 256, 64], "warps": [1, 2]},
        "warps",
        "512 registers for accumulators",
    ),
    (
        "gfx950",
        {"tile": [16, 512, 64], "warps": [1, 1], "partitions": [1, 1]},
        "partitions",
        "arithmetic can use",
    ),
    ("gfx942", {"tile": [256, 256, 64], "prefetch": 1}, "tile", "131,072 of .* has 65,536"),
]


@pytest.mark.parametrize(
    ("target", "pins", "key", "reason"), REFUSED, ids=lambda each: str(each)[:40]
)
def test_a_refusal_names_the_key_the_limit_and_a_value_that_works(target, pins, key, reason):
    with pytest.raises(SpecError, match=rf"^schedule\.({key}) = .*{reason}") as caught:
        choose_plans(dense(target, **pins))
    key, value, remedy = re.match(r"schedule\.(\w+) = (.*?): .*; (.*)", str(caught.value)).groups()
    assert json.loads(value) == pins[key]
    mended = {name: given for name, given in pins.items() if name != key}
    if remedy != "leave it out":
        mended[key] = json.loads(remedy.removeprefix("try "))
    assert choose_plans(dense(target, **mended))


@pytest.mark.parametrize(
    ("schedule", "numbers"),
    [
        # A stage takes 272 bytes for each row of A and B: 256 of values, and 16 of scales.
        ({"tile": [256, 256, 512]}, "2 × 139,264 bytes .* 278,528 .* gfx950 has 163,840"),
        ({"tile": [192, 128, 512]}, "2 × 87,040 bytes .* 174,080 .* gfx950 has 163,840"),
        ({"tile": [256, 256, 256], "warps": [1, 2]}, r"512 registers .* \d+ more, .* it has 512"),
    ],
)
def test_a_schedule_that_is_too_large_is_refused_with_the_numbers(schedule, numbers):
    with pytest.raises(kcc.SpecError, match=numbers):
        kcc.compile(example("mxfp4_deep_k", "ab", **schedule))


def test_a_pair_needs_two_workgroups_along_m():
    with pytest.raises(kcc.SpecError, match="a pair is two workgroups along a cluster's m"):
        build(indexed(cluster=[1, 2], pair=True))
