"""The mutation test of tests/verification, on every kind of pipeline. `-s` prints the tallies."""

import re
from math import prod

import pytest

from kcc import SpecError
from kcc.frontend.sections import Schedule
from tests.support.artifacts import build
from tests.support.mutation.judge import judge_mutants
from tests.support.mutation.kernels import QUICK, SLOW, kernel
from tests.support.mutation.mutants import DELETE, MUTATIONS, lines_of
from tests.support.specs import FORMATS, TARGETS, WIDENED, small

pytestmark = pytest.mark.crosscheck

# These kernels synchronise more than they need, in ways that no function has an argument for.
# Each survivor is given as the LDS instruction before it, its line, and what replaced that.
KNOWN_SURVIVORS = {
    # It guards the rows that were staged before, and this kernel has one tile of a few rows.
    "Hopper, shared rows and K": [(None, "bar.sync 1, 128;", "")],
    # Scale warps wait for the second stage of a span of two trips, only to arrive in its phase.
    # Their last wait implies that: a promoted sum opens the next stage before it frees one.
    "Hopper, MX and atomics": [(None, "mbarrier.try_wait.parity.shared.b64", "mov.pred")],
    # It keeps a warp's lanes at one phase of a barrier, and the simulator never lets them part.
    "Hopper, an idle team": [(None, "bar.warp.sync -1;", "")],
    # By the second loop, only wgmma of one shape has touched the sums, which needs no fence.
    "Hopper, loads between trips": [(None, "wgmma.fence.sync.aligned;", "")],
    # The warps that widen B have waited for the same stage, and the issuing thread waits for them.
    "Blackwell, widening": [(None, "mbarrier.try_wait.parity.shared.b64", "mov.pred")],
    # The store fills the next trip's B. No wave reads that before a later wait and barrier.
    "gfx1250, transposing reads": [("ds_store_b128", "s_wait_dscnt 0x0", "s_wait_dscnt 1")],
    # The last trips free layer 0 but never refill it, so only reads lie on either side.
    "gfx950, two layers": [("ds_read_b128", "s_barrier", "")],
    "gfx950, two packed layers": [("ds_read_b128", "s_barrier", "")],
    # It keeps the results' staging from reads for a trip after the last, which nothing uses.
    "gfx950, four stages": [("ds_read_b128", "s_barrier", "")],
    # The load is of scales. Only a TDM comes before the next wait, and it writes no scales.
    "gfx1250, MX by bytes": [("ds_load_b32", "s_wait_dscnt 0x0", "s_wait_dscnt 1")],
    # The whole store waits for a read of the masked one, but no wave takes both ways.
    **{
        name: [("ds_load_b128", "s_wait_dscnt 0x0", after) for after in ("", "s_wait_dscnt 1")]
        for name in ("gfx1250, promotion", "gfx1250, widening")
    },
}

# A kind of pipeline is what one of these keys asks for.
KINDS = [
    *({"load": load} for load in ("dma", "register")),
    *({"prefetch": depth} for depth in (0, 1, 2)),
    *({"split_k": 2, "reduction": reduction} for reduction in ("ordered", "atomic", "cluster")),
    *({key: True} for key in ("swap", "ping_pong", "gather", "scatter")),
    *({"format": it} for it in ("bf16", "fp8_ptpc", "fp8_blockwise", "mxfp8", "w4a16_zero")),
    {"format": "mxfp8", "preshuffle": True},
    *({"cluster": [2, 1], "pair": pair} for pair in (False, True)),
    {"partitions": [2, 1]},
    {"early_trips": 1},
    *({"format": "mxfp8", "byte_scales": each} for each in (False, True)),
]
ONLY_SIZES = {"tile", "warps", "stages", "swizzle", "wait_hint"}
SAME_PIPELINE = {
    "f16": "bf16",
    "fp8_tensor": "fp8_ptpc",
    "a8w4_ptpc": "fp8_ptpc",
    "mxfp4": "mxfp8",
    "mxfp8_mxfp4": "mxfp8",
    "nvfp4": "mxfp8",
    "w8a8_int8": "fp8_ptpc",
    **dict.fromkeys(WIDENED, "w4a16_zero"),
}
CDNA = {"gfx942", "gfx950"}
"""One pipeline serves both, so a kernel for either counts."""
NOT_MUTATED = {"gfx1250": [{"split_k": 2, "reduction": "ordered"}]}
"""LLVM puts waits round stores to a misaligned workspace, which no call can reach."""


@pytest.mark.parametrize("name", SLOW)
def test_every_mutant_is_caught_or_needless(name):
    artifact = kernel(*SLOW[name])
    lines, (tally, survivors) = lines_of(artifact), judge_mutants(artifact)
    print(dict(tally))

    def last_lds_instruction(index):
        earlier = (line.split()[0] for line in reversed(lines[:index]) if line.startswith("ds_"))
        return next(earlier, None)

    def text(line):
        return line.partition(" %")[0]  # PTX's registers are numbered anew at any change.

    found = [(last_lds_instruction(it.index), text(it.before), text(it.after)) for it in survivors]
    assert found == KNOWN_SURVIVORS.get(name, []), "\n".join(map(str, survivors))


def traits(keys):
    """What these keys ask for, whatever the shape of a grid or the width of a format."""
    return {
        (key, prod(value) > 1 if isinstance(value, list) else SAME_PIPELINE.get(value, value))
        for key, value in keys.items()
        if key not in ("tables", "shape")
    }


def is_accepted(target, keys):
    try:
        build(small(target, **keys))
    except SpecError:
        return False
    return True


def unmutated_kinds(target, family):
    """Those that the target accepts, and that no kernel for its family has."""
    defaults = {"format": "bf16", "pair": False, "byte_scales": False}  # Off is always accepted.
    mutated = [
        traits(defaults | keys | dict(kernel(its, keys).manifest.kernels[0].schedule))
        for its, keys in (QUICK | SLOW).values()
        if its in family
    ]
    assert is_accepted(target, {})  # So a refusal is for the kind, and not for the tile.
    missing = [kind for kind in KINDS if not any(traits(kind) <= each for each in mutated)]
    return [kind for kind in missing if is_accepted(target, kind)]


@pytest.mark.parametrize("target", TARGETS)
def test_every_kind_of_pipeline_that_a_target_accepts_is_mutated(target):
    family = CDNA if target in CDNA else {target}
    assert unmutated_kinds(target, family) == NOT_MUTATED.get(target, [])


@pytest.mark.parametrize("family", [("sm_80", "sm_89"), ("sm_120a",)], ids="+".join)
def test_every_kind_of_pipeline_that_feeds_mma_sync_is_mutated(family):
    """One pipeline serves a family, and the last of it accepts the most."""
    assert unmutated_kinds(family[-1], family) == []


def test_every_schedule_key_and_format_has_its_kinds():
    """So a new key, choice or format fails until it has a kernel, or is said to need none."""
    asked = set().union(*map(traits, KINDS))
    assert Schedule.model_fields.keys() - ONLY_SIZES <= {key for key, _ in asked}
    for key, field in Schedule.model_fields.items():
        choices = re.findall(r"'(\w+)'", str(field.annotation))
        assert {(key, choice) for choice in choices} <= asked
    assert set().union(*(traits({"format": format}) for format in FORMATS)) <= asked


def test_every_instruction_that_is_deleted_is_in_some_kernel():
    """`mutants` checks the converse: that each line which synchronises has a mutation."""
    lines = {line for each in (QUICK | SLOW).values() for line in lines_of(kernel(*each))}
    deleted = [pattern for pattern, new in MUTATIONS if new == DELETE]
    assert [it for it in deleted if not any(re.match(it, line) for line in lines)] == []
