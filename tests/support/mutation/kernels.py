"""The kernels that are mutated, each a target and keys for `formatted`.

They are as small as their pipelines allow, since every mutant is simulated.
"""

from itertools import product

from tests.support.artifacts import build
from tests.support.hopper import ROPE
from tests.support.specs import changed, formatted, without_scale

_ALONE = {"cluster": [1, 1], "stages": 2}
_HOPPER = _ALONE | {"tile": [64, 16, 32]}
_HOPPER_FP8 = _ALONE | {"tile": [64, 16, 128]}
_BLACKWELL = _ALONE | {"tile": [128, 16, 16]}
_BLACKWELL_FP8 = _ALONE | {"tile": [128, 16, 128]}
_PAIR = {"cluster": [2, 1], "pair": True}
_INDEXED = {"gather": True, "scatter": True}
_ORDERED, _ATOMIC = {"split_k": 2}, {"split_k": 2, "reduction": "atomic", "out": "f32"}
_ONE_WARP_IN_HALVES = {"tile": [32, 16, 128], "warps": [1, 1], "partitions": [2, 1]}
_WORDS, _BYTES = {"byte_scales": False}, {"byte_scales": True}
_TWO_LAYERS = {"format": "mxfp4", "tile": [32, 32, 512], "prefetch": 2} | _WORDS
_THREE_STAGES = {"format": "mxfp4", "tile": [32, 32, 256], "stages": 3} | _WORDS
_BY_ROWS = {"tables": {"out": {"dtype": "fp8_e4m3", "scale": {"block": [1, 32]}}}}
_NORMALISED = {"tables": {"a": {"norm": {"eps": 1e-5}}}, "shape": {"k": [16, 512]}}
_SHARED_ROWS = _BY_ROWS | _ALONE | {"tile": [8, 64, 16], "swap": True}
_HALF_EMPTY = _ALONE | {"tile": [128, 8, 16], "shape": {"groups": 2}}
_SPANS_OF_FOUR = {"format": "fp8_blockwise", "stages": 3}
"""Scale warps that load for four trips at once need the waits of the trips between."""

QUICK = {
    "Hopper": ("sm_90a", _HOPPER),
    "Hopper, multicast": ("sm_90a", _HOPPER | {"cluster": [2, 1]}),
    "Hopper, gather": ("sm_90a", _HOPPER | {"gather": True}),
    "Blackwell": ("sm_100a", _BLACKWELL),
    "gfx942": ("gfx942", {"tile": [32, 32, 32], "load": "register", "prefetch": 1}),
    "gfx950": ("gfx950", {"tile": [32, 32, 64], "load": "dma", "prefetch": 2}),
}
"""For `make test`."""

_OTHERS = {
    "Hopper, cluster of 4": ("sm_90a", {"tile": [64, 32, 32], "cluster": [2, 2], "stages": 3}),
    "Hopper, f32": ("sm_90a", _ALONE | {"tile": [64, 96, 32], "cluster": [1, 2], "out": "f32"}),
    "Hopper, setmaxnreg": ("sm_90a", _ALONE | {"tile": [256, 192, 16], "warps": [8, 1]}),
    "Hopper, promotion": ("sm_90a", _HOPPER_FP8 | _SPANS_OF_FOUR),
    "Hopper, ordered split": ("sm_90a", _HOPPER | _ORDERED),
    "Hopper, cluster split": (
        "sm_90a",
        _HOPPER | {"split_k": 2, "reduction": "cluster", "early_trips": 1},
    ),
    "Hopper, ping-pong": ("sm_90a", _HOPPER | {"ping_pong": True}),
    "Hopper, cluster split in three": ("sm_90a", _HOPPER | {"split_k": 3, "reduction": "cluster"}),
    "Hopper, short boxes": ("sm_90a", _ALONE | {"tile": [64, 48, 16], "cluster": [2, 1]}),
    "Hopper, a narrow rest": ("sm_90a", _ALONE | {"tile": [64, 88, 16]}),
    "Hopper, a low rest": ("sm_90a", _ALONE | {"tile": [88, 64, 16], "swap": True}),
    "Hopper, a whole store": ("sm_90a", _ALONE | {"tile": [64, 136, 16]}),
    "Hopper, an idle team": ("sm_90a", _HALF_EMPTY | {"warps": [8, 1]}),
    "Hopper, skipped bands in turns": ("sm_90a", _HALF_EMPTY | {"ping_pong": True}),
    "Hopper, skipped rounds": (
        "sm_90a",
        _HALF_EMPTY | _SPANS_OF_FOUR | {"tile": [128, 8, 128], "warps": [4, 1]},
    ),
    "Hopper, indexed fp8": ("sm_90a", _HOPPER | _INDEXED | {"format": "fp8_ptpc"}),
    "Hopper, MX and atomics": (
        "sm_90a",
        _HOPPER_FP8 | _ATOMIC | {"format": "mxfp8", "preshuffle": True},
    ),
    "Hopper, int4": (
        "sm_90a",
        _ALONE | {"format": "w4a16_int4", "tile": [8, 64, 128], "preshuffle": True},
    ),
    "Hopper, folded scales": (
        "sm_90a",
        _ALONE | {"format": "w4a16_zero", "tile": [8, 64, 64]},
    ),
    "Hopper, own rows": ("sm_90a", _BY_ROWS | _ALONE | {"tile": [64, 32, 16], "scatter": True}),
    "Hopper, loads between trips": ("sm_90a", _ALONE | {"tables": ROPE, "tile": [64, 64, 16]}),
    "Hopper, shared rows": ("sm_90a", _SHARED_ROWS),
    "Hopper, shared rows and K": ("sm_90a", _SHARED_ROWS | {"split_k": 2, "reduction": "cluster"}),
    "Hopper, prepared A": ("sm_90a", _HOPPER | _NORMALISED),
    "Blackwell, widening": (
        "sm_100a",
        _ALONE | {"format": "w4a16_zero", "tile": [128, 32, 64], "stages": 3},
    ),
    "Blackwell, pair": ("sm_100a", _BLACKWELL | _PAIR),
    "Blackwell, multicast": ("sm_100a", _BLACKWELL | {"cluster": [1, 2], "pair": False}),
    "Blackwell, scales by TMA": (
        "sm_100a",
        _BLACKWELL_FP8 | _ORDERED | {"format": "mxfp8", "preshuffle": True},
    ),
    "Blackwell, scale warps": (
        "sm_100a",
        _BLACKWELL_FP8 | _PAIR | _WORDS | {"format": "mxfp8", "unscaled": "a"},
    ),
    "Blackwell, scales by bytes": ("sm_100a", _BLACKWELL_FP8 | _BYTES | {"format": "mxfp8"}),
    "Blackwell, overlapped sums": (
        "sm_100a",
        _ALONE | {"format": "nvfp4", "tile": [128, 256, 64], "preshuffle": True},
    ),
    "Blackwell, swap": ("sm_100a", _ALONE | {"tile": [8, 256, 16], "swap": True}),
    "Blackwell, shared gather": (
        "sm_100a",
        _BLACKWELL | {"gather": True, "cluster": [1, 2], "pair": False},
    ),
    "Blackwell, gather on three warps": (
        "sm_100a",
        _ALONE | {"format": "fp8_blockwise", "tile": [128, 256, 128], "gather": True},
    ),
    "Blackwell, promotion": ("sm_100a", _BLACKWELL_FP8 | _ATOMIC | {"format": "fp8_blockwise"}),
    "Blackwell, gather4 and scatter4": (
        "sm_100a",
        _ALONE | _INDEXED | {"format": "fp8_ptpc", "tile": [128, 16, 32]},
    ),
    **{
        f"{target}, {load}, prefetch {prefetch}": (
            target,
            {"tile": [32, 32, 64], "load": load, "prefetch": prefetch},
        )
        for target, load, prefetch in product(("gfx942", "gfx950"), ("dma", "register"), (0, 1, 2))
    },
    "gfx942, partitions": ("gfx942", {"tile": [64, 64, 32], "partitions": [2, 1], "out": "f32"}),
    "gfx950, partitions": ("gfx950", {"tile": [64, 64, 64], "partitions": [2, 2]}),
    "gfx950, three stages": ("gfx950", {"tile": [32, 64, 32], "stages": 3, "warps": [1, 2]}),
    "gfx950, four stages": ("gfx950", {"tile": [16, 32, 64], "stages": 4, "warps": [1, 2]}),
    "gfx942, one stage": ("gfx942", {"tile": [32, 32, 64], "stages": 1, "prefetch": 2}),
    "gfx950, transposing reads": ("gfx950", {"tile": [32, 32, 64], "layout": "kn"}),
    "gfx950, blocked B": ("gfx950", {"tile": [32, 32, 64], "layout": "blocked"}),
    "gfx950, MX by bytes": ("gfx950", {"format": "mxfp4", "tile": [32, 32, 256]} | _BYTES),
    "gfx950, packed MX": ("gfx950", {"format": "mxfp4", "tile": [64, 64, 256], "preshuffle": True}),
    "gfx950, two layers": ("gfx950", _TWO_LAYERS),
    "gfx950, two packed layers": ("gfx950", _TWO_LAYERS | {"preshuffle": True}),
    "gfx950, widening": ("gfx950", {"format": "w4a16_zero", "tile": [32, 32, 64]}),
    "gfx950, shared rows": ("gfx950", _BY_ROWS | {"tile": [32, 32, 32], "warps": [1, 2]}),
    "gfx942, promotion": (
        "gfx942",
        _ORDERED | {"format": "fp8_blockwise", "tile": [16, 16, 128], "prefetch": 0},
    ),
    "gfx942, indexed": (
        "gfx942",
        _INDEXED | _ATOMIC | {"format": "fp8_ptpc", "tile": [16, 16, 64], "load": "register"},
    ),
    "gfx1250": ("gfx1250", {"tile": [64, 32, 32], "stages": 2, "out": "f32"}),
    "gfx1250, widening": (
        "gfx1250",
        {"format": "w4a16_zero", "tile": [32, 32, 64], "stages": 2},
    ),
    "gfx1250, MX": ("gfx1250", _THREE_STAGES),
    "gfx1250, MX by bytes": ("gfx1250", _THREE_STAGES | _BYTES),
    "gfx1250, transposing reads": ("gfx1250", {"tile": [32, 32, 32], "stages": 2, "layout": "kn"}),
    "gfx1250, packed MX": ("gfx1250", _THREE_STAGES | {"preshuffle": True}),
    "gfx1250, promotion": (
        "gfx1250",
        {"format": "fp8_blockwise", "tile": [32, 32, 128], "stages": 2, "out": "f32"},
    ),
    "gfx1250, indexed": (
        "gfx1250",
        _INDEXED | _ATOMIC | _ONE_WARP_IN_HALVES | {"format": "fp8_ptpc", "load": "register"},
    ),
}
SLOW = {name: kernel for name, kernel in _OTHERS.items() if kernel not in QUICK.values()}
"""For `make crosscheck`."""

_TWO_WARPS = {"tile": [16, 32, 32], "warps": [1, 2], "stages": 2}
_LINE_OF_BYTES = _TWO_WARPS | {"tile": [16, 32, 128]}
_WIDENED = _TWO_WARPS | {"format": "w4a16_zero", "tile": [16, 32, 64]}
SLOW |= {
    "Ampere": ("sm_80", _TWO_WARPS),
    "Ampere, four stages": ("sm_80", _TWO_WARPS | _ORDERED | {"stages": 4, "layout": "kn"}),
    "Ampere, one warp": ("sm_80", _TWO_WARPS | {"warps": [1, 1], "stages": 3, "out": "f32"}),
    "Ampere, partitions": ("sm_80", _TWO_WARPS | {"tile": [32, 32, 64], "partitions": [2, 1]}),
    "Ampere, indexed int8": (
        "sm_80",
        _TWO_WARPS | _INDEXED | _ATOMIC | {"format": "w8a8_int8", "tile": [16, 32, 64]},
    ),
    "Ampere, prefetch 0": ("sm_80", _TWO_WARPS | {"prefetch": 0}),
    "Ampere, prefetch 2": ("sm_80", _TWO_WARPS | {"prefetch": 2, "tile": [16, 32, 64]}),
    "Ampere, widening": ("sm_80", _WIDENED | {"stages": 3}),
    "Ada, promotion": ("sm_89", _LINE_OF_BYTES | {"format": "fp8_blockwise"}),
    "Ada, MX": ("sm_89", _LINE_OF_BYTES | _WORDS | {"format": "mxfp8"}),
    "Ada, packed MX": ("sm_89", _LINE_OF_BYTES | _BYTES | {"format": "mxfp8", "preshuffle": True}),
    "Ada, shared rows": ("sm_89", _TWO_WARPS | _BY_ROWS | {"tile": [128, 32, 16]}),
    "RTX Blackwell": ("sm_120a", _TWO_WARPS),
    "RTX Blackwell, split": ("sm_120a", _TWO_WARPS | _ORDERED | {"stages": 3, "layout": "kn"}),
    "RTX Blackwell, indexed fp8": ("sm_120a", _LINE_OF_BYTES | _INDEXED | {"format": "fp8_ptpc"}),
    "RTX Blackwell, widening": ("sm_120a", _WIDENED),
    "RTX Blackwell, promotion": ("sm_120a", _LINE_OF_BYTES | _ATOMIC | {"format": "fp8_blockwise"}),
    "RTX Blackwell, scale warps": ("sm_120a", _LINE_OF_BYTES | _WORDS | {"format": "mxfp8"}),
    "RTX Blackwell, scales by bytes": ("sm_120a", _LINE_OF_BYTES | _BYTES | {"format": "nvfp4"}),
    "RTX Blackwell, scales by TMA": (
        "sm_120a",
        _ALONE | {"format": "nvfp4", "tile": [128, 128, 64], "warps": [2, 2], "preshuffle": True},
    ),
}


def kernel(target, keys):
    """`unscaled` names an operand that has no scales, whatever the format says. `tables` adds
    keys to the spec."""
    keys = {"format": "bf16"} | keys
    unscaled, tables = keys.pop("unscaled", None), keys.pop("tables", {})
    spec = changed(formatted(target, **keys), **tables)
    return build(without_scale(spec, unscaled) if unscaled else spec)
