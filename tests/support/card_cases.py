"""The specs that tests/gpu verifies on an H100. The table of formats takes its evidence from them.

Other tests there try more shapes and ways to call, but no table counts on those.
"""

from itertools import product

from kcc.verification import verify
from tests.support.artifacts import build
from tests.support.hopper import SPECS as HOPPER_SPECS
from tests.support.hopper import split
from tests.support.specs import (
    EVERY_STEP,
    EXPERTS,
    LINEAR_STEPS,
    SWAPPED_ON_HOPPER,
    changed,
    dense,
    examples,
    formatted,
)

UNITS = 132
COMPARED = {
    "default": dense("sm_90a"),
    "f16": dense("sm_90a", "f16", "f16", tile=[64, 64, 64]),
    "f32 out": dense("sm_90a", "f16", "f32", tile=[64, 96, 32], cluster=[1, 2]),
    "narrow": dense("sm_90a", tile=[64, 8, 16], wait_hint=0),
    "odd sides": dense("sm_90a", tile=[64, 48, 96], cluster=[2, 2]),
    "cluster of 4": dense("sm_90a", tile=[64, 96, 64], cluster=[4, 1]),
    "warps along n": dense("sm_90a", tile=[64, 256, 64], warps=[4, 2]),
    "setmaxnreg": dense("sm_90a", tile=[256, 160, 64], warps=[8, 1], cluster=[1, 1]),
    "fixed sizes": dense("sm_90a", shape={"n": 200, "k": 328}, tile=[64, 64, 64]),
    "ordered split": dense("sm_90a", tile=[64, 64, 64], split_k=3),
    **{
        f"atomic {out}": dense("sm_90a", out=out, tile=[64, 32, 64], split_k=2, reduction="atomic")
        for out in ("bf16", "f16", "f32")
    },
    "fp8 by tensor": formatted("sm_90a", "fp8_tensor", tile=[64, 64, 128]),
    "fp8 by row": formatted("sm_90a", "fp8_ptpc", fast=True, tile=[128, 128, 128]),
    "fp8 by block": formatted("sm_90a", "fp8_blockwise", tile=[128, 128, 128]),
    "short boxes": dense("sm_90a", tile=[64, 96, 64], cluster=[2, 2], early_trips=2),
    "short boxes of int4": formatted("sm_90a", "w4a16_int4", tile=[24, 128, 128], cluster=[2, 1]),
    "split in three": dense("sm_90a", tile=[128, 48, 64], cluster=[2, 1], **split(3)),
    "split in five": formatted("sm_90a", "fp8_blockwise", tile=[64, 32, 128], **split(5)),
    "narrow rest": dense("sm_90a", tile=[64, 184, 64]),
    "low rest": dense("sm_90a", tile=[88, 64, 64], swap=True, epilogue=LINEAR_STEPS),
    "low rest by TMA": dense("sm_90a", tile=[136, 64, 64], swap=True),
    "idle team": dense("sm_90a", shape={"groups": 3}, tile=[128, 32, 64], warps=[8, 1]),
    "skipped rounds": formatted(
        "sm_90a", "fp8_blockwise", shape={"groups": 3}, tile=[128, 32, 128], warps=[4, 1]
    ),
    **HOPPER_SPECS,
}
"""Those that must also leave the same bits as in the simulator."""

_SPLITS = {"": {}, ", ordered": {"split_k": 3}, ", atomic": {"split_k": 2, "reduction": "atomic"}}
_SIDES = ["gather"], ["scatter"], ["gather", "scatter"]
_EXPERT_LAYER = {"epilogue": EVERY_STEP, **EXPERTS}
CARD_CASES = {
    **COMPARED,
    **{
        f"default {format}{name}": formatted("sm_90a", format, **keys)
        for format in ("bf16", "fp8_ptpc", "fp8_blockwise", "mxfp8")
        for name, keys in _SPLITS.items()
    },
    **{
        f"default {format}": formatted("sm_90a", format)
        for format in ("f16", "fp8_tensor", "w4a16_mxfp4")
    },
    **{
        f"{name}.toml": changed(examples()[f"{name}.toml"], target="sm_90a")
        for name in ("bias_gelu", "swiglu", "grouped", "w4a16_int4")
    },
    **{
        f"{format}, {' and '.join(sides)}": formatted(
            "sm_90a", format, **dict.fromkeys(sides, True)
        )
        for format, sides in product(("bf16", "fp8_ptpc", "fp8_blockwise"), _SIDES)
    },
    **{
        f"indexed, {reduction}": formatted(
            "sm_90a", "bf16", gather=True, scatter=True, split_k=2, reduction=reduction
        )
        for reduction in ("ordered", "atomic")
    },
    **{
        f"packed {format}": formatted("sm_90a", format, preshuffle=True)
        for format in (*SWAPPED_ON_HOPPER, "w8a8_int8")
    },
    "ordered experts": formatted("sm_90a", "bf16", split_k=2, **_EXPERT_LAYER),
    "atomic layer": formatted(
        "sm_90a", "bf16", "f32", epilogue=LINEAR_STEPS, split_k=3, reduction="atomic"
    ),
    "fp8_blockwise experts": formatted("sm_90a", "fp8_blockwise", **_EXPERT_LAYER),
    "kn experts": formatted("sm_90a", "f16", layout="kn", **_EXPERT_LAYER),
}


def forms_run_on_a_card():
    reports = [verify(build(spec), units=UNITS) for spec in COMPARED.values()]
    assert all(report.ok for report in reports)
    assert not any(each.sample for report in reports for each in report.outcomes)
    return frozenset().union(*(each.forms for report in reports for each in report.outcomes))
