"""Every code of every format of weights, on a card."""

from functools import partial

import pytest

from tests.support.gpu import launch_on_copies
from tests.support.weights import WEIGHTS, assert_every_weight_is_read_back, spec_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", WEIGHTS)
def test_every_weight_is_read_back(torch, name):
    spec = spec_of(WEIGHTS[name], "sm_90a")
    assert_every_weight_is_read_back(WEIGHTS[name], spec, partial(launch_on_copies, torch))
