"""Draws specs and shapes. To cover a new format or key, add it to a target's row in `SPACES`."""

import re
from collections import Counter
from random import Random

import kcc
from kcc.dtypes import DTYPES
from kcc.verification import Case, Indices, Layout, Residual, run_cases
from kcc.verification.epilogue import ACTIVATIONS
from kcc.verification.formats import batch_of, groups_of
from tests.support.artifacts import build
from tests.support.specs import FORMATS, SWAPPED_ON_HOPPER, WIDENED, formatted

COMMON = {
    "formats": ["bf16", "f16", "fp8_tensor", "fp8_ptpc", "fp8_blockwise"],
    "cluster": [[1, 1]],
    "pair": [False],
    "split_k": [1, 2, 3],
    "reduction": ["ordered", "atomic"],
    "load": ["dma", "register"],
    "byte_scales": [True],
}
COMMON["formats"] += [*WIDENED, "w8a8_int8"]
AMD_FORMATS = [name for name in FORMATS if name != "nvfp4"]
DTYPE_NAMES = ["bf16", "f16", "fp8_e4m3", "fp8_e5m2", "fp8_e4m3fnuz", "fp4_e2m1", "int8"]
SCALES = [None, None, "tensor", "row", "mx", "nvfp4"] + [
    {"block": block, "dtype": dtype}
    for block, dtype in (
        ([1, 32], "f16"),
        ([1, 64], "bf16"),
        ([3, 128], "f32"),
        ([32, 256], "e8m0"),
        ([128, 128], "bf16"),
    )
]
SIZES = {
    "m": [1, 77, [0, 16], [100, 4096]],
    "n": [48, 208, 256, 50, [17, 300]],
    "k": [128, 384, 96, 640, [200, 1000]],
    "groups": [1, 2, 5, 9],
}
CDNA = COMMON | {
    "tile": ([32, 48, 64, 96, 128], [32, 48, 64, 64, 96, 128], [64, 64, 128, 192]),
    "warps": [[2, 2], [1, 1], [1, 2], [2, 1], [1, 4], [4, 2]],
    "stages": [2, 2, 3, 1],
    "prefetch": [0, 1, 2],
    "partitions": [[1, 1], [1, 1], [2, 1], [1, 2], [3, 1]],
    "swizzle": [True, False],
}
# A tile's k is given in bytes of A, and a value that is listed twice is drawn twice as often.
SPACES = {
    "sm_90a": COMMON
    | {
        "formats": [*COMMON["formats"], "a8w4_ptpc", "mxfp8_mxfp4"],
        "tile": ([64, 128, 192], [48, 96, 8, 24, 64, 128, 72, 136], [32, 64, 96, 128, 192]),
        "warps": [[4, 1], [4, 2], [8, 1]],
        "cluster": [[1, 1], [2, 1], [1, 2], [2, 2], [4, 1]],
        "stages": [2, 3, 4, 5],
        "load": ["dma"],
        "swizzle": [True],
        "swap": [False, False, False, True],
        "byte_scales": [False],
        "ping_pong": [False, False, True],
        "early_trips": [0, 3],
        "wait_hint": [0, 7, 50000],
    },
    "sm_100a": COMMON
    | {
        "formats": list(FORMATS),
        "tile": ([128], [32, 48, 64, 128, 128, 128], [64, 128, 128, 256]),
        "cluster": [[1, 1], [2, 1], [2, 1], [1, 2], [2, 2]],
        "pair": [False, True],
        "stages": [2, 3, 4],
        "load": ["dma"],
        "wait_hint": [0, 7, 50000],
    },
    "gfx942": CDNA,
    "gfx950": CDNA
    | {"formats": AMD_FORMATS, "tile": (*CDNA["tile"][:2], [64, 128, 128, 128, 256, 384])},
    "gfx1250": COMMON
    | {
        "formats": AMD_FORMATS,
        "tile": (*CDNA["tile"][:2], [128, 128, 256]),
        "warps": [[2, 2], [2, 2], [1, 2], [1, 4], [4, 2]],
        "stages": [2, 3, 4],
        "partitions": CDNA["partitions"],
        "swizzle": [False],
    },
}
_BY_WARPS = {key: CDNA[key] for key in ("warps", "swizzle")} | {
    "load": ["dma"],
    "stages": [2, 3, 4],
}
_BY_WARPS["tile"] = *CDNA["tile"][:2], [64, 128, 128, 256]
_WITHOUT_FP8 = [name for name in COMMON["formats"] if "fp8" not in FORMATS[name][0]["dtype"]]
_ASYNC = COMMON | _BY_WARPS | {key: CDNA[key] for key in ("prefetch", "partitions")}
MMA_SYNC_SPACES = {
    "sm_80": _ASYNC | {"formats": _WITHOUT_FP8},
    "sm_89": _ASYNC | {"formats": [name for name in AMD_FORMATS if name != "mxfp4"]},
    "sm_120a": COMMON | _BY_WARPS | {"formats": list(FORMATS), "wait_hint": [0, 50000]},
}


def random_spec(random, target):
    """The tile is always pinned, so that there is one kernel. Other keys often are."""

    def chance(probability):
        return random.random() < probability

    def some(choices, probability):
        return {key: random.choice(each) for key, each in choices.items() if chance(probability)}

    space = dict((SPACES | MMA_SYNC_SPACES)[target])
    name, (m, n, k) = random.choice(space.pop("formats")), map(random.choice, space.pop("tile"))
    k = k * 8 // DTYPES[FORMATS[name][0]["dtype"]].bits
    is_swapped = target == "sm_90a" and name in SWAPPED_ON_HOPPER
    tile = [n, m, 4 * k] if is_swapped else [m, n, k]
    flags = {key: chance(0.5) for key in ("preshuffle", "fast")}
    flags |= {key: chance(0.3) for key in ("gather", "scatter", "invariant")}
    epilogue = {key: chance(0.35) for key in ("bias", "gated", "residual")}
    epilogue |= some({"activation": list(ACTIVATIONS)}, 0.5)
    out = random.choice(["bf16", "f16", "f32"])
    spec = formatted(target, name, out, **flags, epilogue=epilogue).canonical()
    for table, dtypes in ("a", DTYPE_NAMES), ("b", [*DTYPE_NAMES, "int4"]):
        spec[table] |= some({"dtype": dtypes}, 0.04) | some({"scale": SCALES}, 0.15)
    spec["b"] |= some({"layout": ["kn"]}, 0.4 if name in ("bf16", "f16") else 0.02)
    spec["b"] |= some({"layout": ["blocked"]}, 0.15 if target in ("gfx942", "gfx950") else 0)
    if name in WIDENED:
        spec["math"] = spec.get("math", {}) | {"round_weights": chance(0.5)}
    shape = some(SIZES, 0.15) | some({"groups": SIZES["groups"]}, 0.25)
    schedule = some(space, 0.3) | {"tile": tile}
    if "groups" in shape and chance(0.3):
        shape["batch"] = shape.pop("groups")
    return spec | {"shape": shape, "schedule": schedule}


def random_case(random, manifest):
    schedule = manifest.kernels[0].schedule
    m, n, k = schedule["tile"]
    trips = random.choice([1, 2, 3, 2 * schedule["stages"] + 2]) * schedule["split_k"]

    def allowed(size, room):
        least = -(-max(size.minimum, 1) // size.multiple) * size.multiple
        return random.randrange(least, min(least + room, size.maximum + 1), size.multiple)

    shape = tuple(map(allowed, manifest.sizes, (3 * m, 2 * n, trips * k)))
    offsets = [random.randint(-2, shape[0] + 9) for _ in range(groups_of(manifest.spec))]
    choices = {
        "layout": list(Layout),
        "tiles_each": [1, 3],
        "indices": list(Indices),
        "global_scale": [False, True],
        "offsets": [None, tuple(offsets), tuple(sorted(offsets))],
        "residual": list(Residual),
    }
    if batch_of(manifest.spec):
        choices |= {"offsets": [None], "counts": choices["offsets"][:2]}
    choices["route"] = range(len(manifest.routes))
    return Case(shape, **{key: random.choice(values) for key, values in choices.items()})


def is_refused_or_verifies(spec):
    """Says which. A refusal must name a key of the spec."""
    try:
        artifact = build(spec)
    except kcc.SpecError as error:
        assert re.match(r"(\w+\.\w+)\b.*: \w", str(error))[1] in dotted_keys(kcc.Spec)
        return "refused"
    kernel = artifact.manifest.kernels[0]
    for key, value in spec["schedule"].items():
        assert kernel.schedule.get(key, False) == value  # `pair` may not apply.
    random = Random(str(spec))
    cases = [random_case(random, artifact.manifest) for _ in range(2)]
    failures = run_cases(artifact, cases).failures
    assert not failures, (failures, kernel.schedule)
    return "verified"


def assert_random_specs_hold(target, count, first_seed=0, draw=random_spec):
    """Draws until `count` specs have verified. About as many are refused, which costs little."""
    tally = Counter()
    for seed in range(first_seed, first_seed + 5 * count):
        spec = draw(Random(f"{target} {seed}"), target)
        print(seed, spec)  # pytest shows it if the spec fails.
        tally[is_refused_or_verifies(spec)] += 1
        if tally["verified"] == count:
            break
    assert tally["verified"] == count, tally


def dotted_keys(model):
    tables = {name: field.annotation for name, field in model.model_fields.items()}
    return {
        f"{name}.{key}"
        for name, table in tables.items()
        for key in getattr(table, "model_fields", ())
    }
