"""On Hopper, a group's last tile does not multiply the bands that hold none of its rows."""

import numpy as np
import pytest

from kcc.verification.operands import make_operands
from tests.support.artifacts import build, simulated
from tests.support.checks import assert_layer_verifies
from tests.support.hopper import hopper, split
from tests.support.reference import ALL
from tests.support.specs import changed


def grouped(format="bf16", rows=128, **keys):
    tile = [rows, 16, 16 if format == "bf16" else 128]
    return hopper(format, out="f32", shape={"groups": 2}, tile=tile, **keys)


SPECS = {
    "two bands": grouped(warps=[4, 1]),
    "two teams": grouped(warps=[8, 1]),
    "ping-pong": grouped(ping_pong=True),
    "promoted bands": grouped("fp8_blockwise", warps=[4, 1]),
    "promoted teams": grouped("fp8_blockwise", warps=[8, 1]),
    "multicast": grouped(warps=[8, 1], cluster=[1, 2]),
    "split": grouped(warps=[8, 1], **split(3)),
    "gathered": grouped(warps=[8, 1], gather=True),
}


def multiplies(spec, rows):
    """How many `wgmma` run if the second group has so many rows. Four trips wrap the ring."""
    (op, driver), k = simulated(spec, units=1), 4 * spec.schedule.tile[2]
    operands = make_operands(spec.canonical(), (rows, 16, k), offsets=(0, rows))
    out = np.full(operands.out_shape, np.nan, operands.out)
    op(out=out, **operands.arguments())
    assert np.array_equal(out, operands.expected(*ALL))
    (launch,), lines = driver.launches, op.artifact.assembly.split("\n")
    return sum(count for at, count in launch.executions.items() if "wgmma.mma" in lines[at - 1])


@pytest.mark.parametrize("name", SPECS)
def test_a_half_empty_tile_takes_half_the_multiplies(name):
    half, whole, whole_and_half = (multiplies(SPECS[name], rows) for rows in (64, 65, 129))
    assert half > 0 and (whole, whole_and_half) == (2 * half, 3 * half)


@pytest.mark.parametrize(("k", "loops"), [(4096, 2), (4112, 1)])
def test_no_band_is_skipped_where_l2_cannot_keep_the_rows(k, loops):
    spec = changed(grouped(warps=[4, 1]), shape={"k": k})
    assert build(spec).assembly.count("wgmma.commit_group") == loops


@pytest.mark.parametrize(
    ("keys", "bands"),
    [
        ({"rows": 192, "warps": [4, 1]}, {64: 1, 65: 3}),
        ({"rows": 192, "warps": [12, 1]}, {64: 1, 128: 2, 129: 3}),
        ({"rows": 256, "warps": [8, 1]}, {64: 2, 65: 3, 192: 3, 193: 4}),
    ],
    ids=str,
)
def test_each_team_skips_its_own_later_half(keys, bands):
    in_a_band = 4 * 4  # Warps and trips.
    assert {rows: multiplies(grouped(**keys), rows) / in_a_band for rows in bands} == bands


@pytest.mark.parametrize("name", ["two teams", "ping-pong", "promoted bands"])
def test_it_verifies_under_hostile_offsets(name):
    assert_layer_verifies(SPECS[name])
