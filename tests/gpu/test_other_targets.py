"""The PTX of sm_80, sm_89 and sm_120a, assembled for an H100, leaves the simulator's bits."""

import pytest

from bench.retarget import for_h100
from kcc.verification import choose_cases
from tests.support.artifacts import build
from tests.support.retargeted import RETARGETED, assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", RETARGETED)
def test_the_card_and_the_simulator_agree_bit_for_bit(torch, name):
    original = build(RETARGETED[name])
    retargeted = for_h100(original)
    for case in choose_cases(original.manifest):
        assert_same_bits(original, retargeted, case, "gpu")
