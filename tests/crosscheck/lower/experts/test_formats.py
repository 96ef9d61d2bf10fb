"""Expert layers in each format, with the kernels that kcc chooses."""

import pytest

import kcc
from kcc.lower.problem import state_problem
from kcc.verification import Case, run_cases
from tests.support.artifacts import build
from tests.support.checks import assert_no_spills
from tests.support.layer_calls import GATE, as_in_gpt_oss, layer_spec
from tests.support.routed_specs import assert_routes_pass, layer
from tests.support.specs import TARGETS, changed, formatted

pytestmark = pytest.mark.crosscheck

FORMATS = "fp8_blockwise", "w4a16_mxfp4_folded", "fp8_ptpc", "w4a16_nvfp4", "w8a8_int8", "mxfp8"


def has(target, format):
    try:
        state_problem(formatted(target, format))
    except kcc.SpecError:
        return False
    return True


def rows():
    """DeepSeek's and gpt-oss's formats on every target, and each of the others on two."""
    for number, format in enumerate(FORMATS):
        own = [each for each in TARGETS if has(each, format)]
        yield from ((it, format) for it in (own if number < 2 else (own * 3)[number : number + 2]))


@pytest.mark.parametrize(("target", "format"), list(rows()))
def test_it_verifies(target, format):
    spec = formatted(target, format, shape={"m": [0, 12], "n": 136, "k": 256}, epilogue=GATE)
    spec = changed(spec, experts={"count": 3, "choices": 2, "width": 256})
    artifact = build(as_in_gpt_oss(spec) if "mxfp4" in format else spec)
    assert_no_spills(artifact)
    assert_routes_pass(artifact)


@pytest.mark.parametrize(
    ("target", "format", "tables"),
    [
        ("sm_90a", "fp8_ptpc", {"a": {"source": "bf16"}, "schedule": {"tile": [64, 256, 128]}}),
        ("sm_100a", "nvfp4", {}),
        ("sm_100a", "nvfp4", {"a": {"source": "bf16"}}),
        ("sm_100a", "mxfp8", {"a": {"source": "bf16"}}),
        ("gfx950", "mxfp4", {"a": {"source": "bf16"}}),
        ("gfx942", "bf16", {"a": {"norm": {"eps": 1e-5}}, "schedule": {"split_k": 2}}),
    ],
)
def test_pinned_schedules_verify(target, format, tables):
    assert_routes_pass(build(changed(layer(target, format), **tables)))


def test_a_middle_whose_blocks_fit_no_tile_has_a_remedy():
    keys = layer("sm_100a", "w4a8_int4").canonical() | {"schedule": {}}
    with pytest.raises(kcc.SpecError, match=r"try a.scale = \{ block = \[1, 64\] \}"):
        build(kcc.Spec(**keys))
    assert_routes_pass(build(changed(kcc.Spec(**keys), a={"scale": {"block": [1, 64]}})))


def test_a_sample_finds_its_tiles_where_dies_take_them_in_turn():
    spec = layer_spec("bf16", 4, 2, 64, {"n": 3968, "k": 64}, "gfx950", tile=[32, 64, 64])
    report = run_cases(build(spec), [Case((40, 3968, 64), most_effort=2**22)])
    assert not report.failures and report.outcomes[0].sample
