"""The docs' table of formats comes from the compiler and from the cases that tests/gpu runs.

To rewrite it: python -m tests.docs.test_format_table
"""

import re

from kcc import SpecError
from kcc.lower.problem import state_problem
from kcc.targets import TARGETS
from tests.support.card_cases import CARD_CASES
from tests.support.paths import ROOT
from tests.support.retargeted import RETARGETED
from tests.support.specs import FORMATS, formatted

TABLE = re.compile(r"(<!-- formats.*?-->\n).*?(<!-- end -->)", re.DOTALL)
TITLES = {
    "bf16": "bf16",
    "f16": "f16",
    "fp8_tensor": "fp8, scales per tensor",
    "fp8_ptpc": "fp8, scales per row (PTPC)",
    "fp8_blockwise": "fp8, f32 block scales",
    "a8w4_ptpc": "fp8 × fp4, scales per row (A8W4)",
    "mxfp8": "MXFP8",
    "mxfp4": "MXFP4",
    "mxfp8_mxfp4": "MXFP8 × MXFP4",
    "w4a16_int4": "bf16 × int4 weights, scales promoted",
    "w4a16_mxfp4": "f16 × MXFP4 weights",
    "nvfp4": "NVFP4",
    "w4a16_mxfp4_folded": "bf16 × MXFP4 weights",
    "w4a16_zero": "16-bit × int4 weights with zero points",
    "w4a16_nvfp4": "16-bit × NVFP4 weights",
    "w8a16_int8": "16-bit × int8 weights",
    "w8a16_fp8": "16-bit × fp8 weights",
    "w4a8_int4": "fp8 × int4 weights",
    "w8a8_int8": "int8 × int8",
}


def format_of(spec):
    """Its target and its operands' types and scales, however they are laid out or indexed."""
    return spec.target, *((operand.dtype, operand.scale) for operand in (spec.a, spec.b))


def evidence(target, format, card_cases):
    try:
        state_problem(spec := formatted(target, format))
    except SpecError:
        return "refused"
    has_run = format_of(spec) in map(format_of, card_cases)
    run = "run on an H100" if spec.target == "sm_90a" else "its PTX run on an H100"
    _, separator, caveat = TARGETS[target].evidence.partition(";")
    return (run if has_run else "simulated") + separator + caveat


def with_current_table(text):
    cases = [*CARD_CASES.values(), *RETARGETED.values()]
    rows = [["Format", *TARGETS], ["---"] * (1 + len(TARGETS))]
    rows += [
        [TITLES[format], *(evidence(target, format, cases) for target in TARGETS)]
        for format in FORMATS
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return TABLE.sub(rf"\1{table}\2", text)


def page():
    (found,) = (path for path in ROOT.glob("docs/**/*.md") if TABLE.search(path.read_text()))
    return found


def test_the_table_of_formats_is_current():
    text = page().read_text()
    assert text == with_current_table(text), "run python -m tests.docs.test_format_table"


def test_only_a_case_with_that_format_and_target_counts_as_a_run():
    cases = [formatted("h100", "fp8_ptpc", gather=True, split_k=2)]
    assert evidence("sm_90a", "fp8_ptpc", cases) == "run on an H100"
    assert evidence("sm_90a", "fp8_tensor", cases) == "simulated"
    assert evidence("sm_100a", "fp8_ptpc", cases) == "simulated"
    assert evidence("gfx1250", "fp8_ptpc", cases) == "simulated; experimental"
    assert evidence("sm_90a", "mxfp4", cases) == "refused"
    assert evidence("sm_80", "bf16", [formatted("sm_80", "bf16")]) == "its PTX run on an H100"


def test_every_listed_case_is_one_that_an_h100_can_run():
    assert {spec.target for spec in CARD_CASES.values()} == {"sm_90a"}


if __name__ == "__main__":
    page().write_text(with_current_table(page().read_text()))
