"""Batches on a card."""

import pytest

from kcc.verification import verify
from tests.support.artifacts import build
from tests.support.batches import batched
from tests.support.specs import examples

pytestmark = pytest.mark.gpu

SPECS = {
    "batched.toml": examples()["batched.toml"],
    "program": batched("sm_90a", "fp8_blockwise", "program", "ordered", "prepared"),
    "cluster split": batched("sm_90a", "f16", "gated", "cluster"),
}


@pytest.mark.parametrize("name", SPECS)
def test_a_batch_verifies(torch, name):
    assert verify(build(SPECS[name]), device="gpu").failures == []
