"""A workgroup is spared only if one that was given just the same has run."""

import numpy as np
import pytest

from kcc.errors import HazardError
from kcc.sim import Configuration, SimulatedDriver, driver
from kcc.sim.ptx.program import Program
from tests.support.sim.ptx.kernels import assembly

DOUBLE = """
mov.u32 %r1, %ctaid.x; mad.lo.u32 %r1, %r1, 32, %t;
mad.wide.u32 %rd0, %r1, 4, %arg1; ld.global.u32 %r0, [%rd0]; add.u32 %r0, %r0, %r0;
mad.wide.u32 %rd1, %r1, 4, %arg0; st.global.u32 [%rd1], %r0;
"""


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    """The workgroups that were not spared."""
    driver._programs.cache_clear()
    ran, run = [], Program._run_cluster
    monkeypatch.setattr(Program, "_run_cluster", lambda *it: (ran.append(it[1][0][0]), run(*it)))
    return ran


def call(words, *others, body=DOUBLE, size=None, grid=None, writable=False):
    words = np.array(words, np.uint32)
    words.flags.writeable = writable
    arguments = np.zeros(size or words.size, np.uint32), words, *others
    device = SimulatedDriver("sm_90a", skips_repeats=True)
    text = assembly(body, arguments)
    record = device.run(text, arguments, Configuration(32), (grid or words.size // 32,))
    return arguments[0].tolist(), record


def test_only_workgroups_that_load_something_new_are_run(simulated):
    first = call(range(64))
    assert call(range(64)) == first and simulated == [0, 1]
    words = [*range(63), 7, *range(32)]
    assert call(words)[0] == [2 * each for each in words]
    assert simulated == [0, 1, 1, 2]


def test_a_spared_workgroup_must_still_keep_to_the_tensors():
    call(range(64))
    with pytest.raises(HazardError, match="out of bounds"):
        call(range(64), size=63)
    with pytest.raises(HazardError, match="out of bounds"):
        call(range(63), size=64, grid=2)


def test_a_spared_workgroup_still_races_with_another(simulated):
    body = DOUBLE.replace("[%rd1]", "[%out]")
    call(range(32), body=body)
    with pytest.raises(HazardError, match="two writes may land in either order"):
        call(range(64), body=body)
    assert simulated == [0, 1]


def test_an_argument_or_a_grid_that_it_reads_must_be_the_same():
    body = "cvt.u32.u64 %r0, %arg2; st.global.u32 [%out], %r0;"
    assert [call(range(32), np.uint64(it), body=body)[0][0] for it in (3, 4)] == [3, 4]
    body = DOUBLE.replace("add.u32 %r0, %r0, %r0", "mov.u32 %r0, %nctaid.x")
    assert [call(range(32 * it), body=body)[0][0] for it in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"writable": True},
        {"body": DOUBLE + "st.global.u32 [%rd1], 1;"},
        {"body": DOUBLE.replace("st.global", "red.global.add")},
    ],
    ids=["loads what may change", "stores twice", "adds"],
)
def test_one_whose_order_might_matter_is_never_spared(simulated, options):
    assert call(range(32), **options) == call(range(32), **options)
    assert simulated == [0, 0]
