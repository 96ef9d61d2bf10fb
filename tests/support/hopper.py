"""The schedules that only Hopper has: swapped operands, a cluster's split of K, ping-pong."""

from random import Random

from tests.support.random_specs import random_spec
from tests.support.specs import EVERY_STEP, EXPERTS, changed, small


def split(chunks):
    return {"split_k": chunks, "reduction": "cluster"}


def hopper(format="bf16", **keys):
    return small("sm_90a", format, **keys)


ROPE = {
    "inputs": {name: {"shape": ["m", 32], "dtype": "f32"} for name in ("cos", "sin")},
    "epilogue": {
        "program": "x, y = split(acc, 32)\n"
        "out = where(column < 64, join(x * cos - y * sin, y * cos + x * sin, 32), acc)"
    },
}
FP8_OUT = {"out": {"dtype": "fp8_e4m3", "scale": {"block": [1, 32]}}}
SPECS = {
    "swapped": hopper(tile=[8, 128, 64], warps=[1, 4], swap=True, early_trips=2),
    "swapped kn": hopper(tile=[16, 64, 64], swap=True, layout="kn", cluster=[2, 1], early_trips=9),
    "swapped experts": hopper(tile=[16, 128, 64], swap=True, epilogue=EVERY_STEP, **EXPERTS),
    "swapped mixed fp8": hopper("mxfp8", tile=[8, 64, 128], swap=True),
    "split": hopper(tile=[64, 16, 64], cluster=[1, 2], **split(2)),
    "split kn": hopper(tile=[64, 16, 32], layout="kn", early_trips=1, **split(4)),
    "split experts": hopper("fp8_blockwise", epilogue=EVERY_STEP, **EXPERTS, **split(2)),
    "split int4": hopper("w4a16_int4", tile=[8, 64, 128], early_trips=2, **split(8)),
    "split with carried and packed scales": changed(
        hopper("w4a16_int4", preshuffle=True, tile=[16, 64, 256], stages=3, **split(2)),
        a={"scale": {"block": [1, 64], "dtype": "f32"}},
    ),
    "whole store": hopper(tile=[64, 200, 16], warps=[4, 1]),
    "rope in registers": changed(hopper(tile=[64, 128, 32], warps=[4, 1]), **ROPE),
    "fp8 from registers": changed(hopper(tile=[64, 96, 32], warps=[4, 1], **split(2)), **FP8_OUT),
    "ping-pong": hopper(tile=[64, 32, 64], stages=3, cluster=[2, 1], ping_pong=True),
    "ping-pong experts": hopper(
        "fp8_ptpc", fast=True, epilogue=EVERY_STEP, ping_pong=True, **EXPERTS
    ),
}


def random_hopper_spec(random: Random, target):
    """Any spec, but nearly always with some of those keys."""
    spec = random_spec(random, target)
    pins, (m, n, k) = spec["schedule"], spec["schedule"]["tile"]
    pins.pop("warps", None)
    if m % 64 == 0 and random.random() < 0.5:
        pins |= {"swap": True, "tile": [n, m, k]}
    if random.random() < 0.6:
        pins |= split(random.choice([2, 2, 3, 4, 5, 6, 8])) | {"ping_pong": False}
        if pins["split_k"] > 2:  # A cluster holds eight in all.
            pins.pop("cluster", None)
    elif spec["a"]["dtype"] == spec["b"]["dtype"]:
        pins["ping_pong"], spec["math"] = True, {"fast_accumulate": True}
    if "groups" not in spec["shape"]:
        pins["early_trips"] = random.choice([0, 1, 5])
    return spec
