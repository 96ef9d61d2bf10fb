"""The simulated driver: what it refuses, where it puts arrays, and what it records."""

from types import SimpleNamespace

import numpy as np
import pytest

from kcc.errors import HazardError, LaunchError
from kcc.runtime.driver import TiledView
from kcc.sim import Configuration, SimulatedDriver
from kcc.sim.listing import Listing, Statement
from kcc.sim.ptx import load
from tests.support.sim.ptx.kernels import PRODUCT, assembly, output, run

FOR_AMD = SimpleNamespace(manifest=SimpleNamespace(target="gfx942"))
VIEW = TiledView(2, 1 << 40, (100, 50), (256,), (64, 8), 128)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": (1 << 40) + 8}, "address"),
        ({"extents": (100, 0)}, "extents"),
        ({"extents": (2**31 + 1, 1)}, "extents"),
        ({"strides_bytes": (200,)}, "strides"),
        ({"strides_bytes": (2**40,)}, "strides"),
        ({"strides_bytes": ()}, "each axis"),
        ({"box": (64, 257)}, "box sizes"),
        ({"box": (4, 8)}, "multiple of 16 bytes"),
        ({"box": (128, 8)}, "fit in the swizzle"),
        ({"swizzle_bytes": 256}, "swizzle must be"),
        ({"element_bytes": 3}, "element"),
        ({"extents": (1,) * 6}, "rank"),
    ],
)
def test_tensor_maps_follow_the_real_rules(change, rule):
    device = SimulatedDriver("sm_90a").device(0)
    assert len(device.encode_tensor_map(VIEW)) == 128
    with pytest.raises(LaunchError, match=f"would refuse .*: .*{rule}"):
        device.encode_tensor_map(VIEW._replace(**change))


@pytest.mark.parametrize(
    ("configuration", "grid", "directives", "message"),
    [
        (Configuration(1056), (1,), "", "1056 threads"),
        (Configuration(64), (1,), ".maxntid 32", "64 threads"),
        (Configuration(64), (1,), ".reqntid 128, 1, 1", "reqntid"),
        (Configuration(32, 16), (16,), "", "16 workgroups in a cluster"),
        (Configuration(32, 2), (2,), ".reqnctapercluster 4", "reqnctapercluster"),
        (Configuration(32, 2), (3,), "", "whole clusters"),
        (Configuration(32, 1, 227 * 1024 + 1), (1,), "", "shared memory"),
        (Configuration(384, registers=169), (1,), "", "registers"),
        (Configuration(32), (0,), "", "grid"),
        (Configuration(32), (1, 65536), "", "grid"),
    ],
)
def test_launches_follow_the_real_limits(configuration, grid, directives, message):
    arguments = [np.zeros(1)]
    text = assembly("", arguments, directives)
    with pytest.raises(LaunchError, match=message):
        SimulatedDriver("sm_90a").run(text, arguments, configuration, grid)


@pytest.mark.parametrize(
    ("configuration", "workgroups"),
    [
        (Configuration(32), 32),
        (Configuration(1024), 2),
        (Configuration(384, registers=168), 1),
        (Configuration(128, 1, 113 * 1024), 2),
        (Configuration(128, 1, 113 * 1024 + 1), 1),
    ],
)
def test_a_unit_holds_what_its_scarcest_resource_allows(configuration, workgroups):
    assert load(assembly("", [None]), "sm_90a")["test"].admit(configuration) == workgroups


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda driver: SimulatedDriver("sm_75"), "not sm_75"),
        (lambda driver: SimulatedDriver("sm_90a", units=0), "at least 1"),
        (lambda driver: SimulatedDriver("gfx942").encode_tensor_map(VIEW), "no tensor maps"),
        (lambda driver: driver.load(FOR_AMD), "for gfx942 cannot run on sm_90a"),
        (lambda driver: driver.device(1), "only device 0"),
        (lambda driver: driver.describe("a", [1.0]), "a is a builtins.list"),
        (lambda driver: driver.describe("a", np.zeros(4)[::-1]), "negative stride"),
        (lambda driver: driver.describe("a", np.zeros(4, ">f4")), "big-endian"),
        (lambda driver: driver.run("", [], Configuration(32), symbol="f"), "no kernel f"),
        (
            lambda driver: driver.run(assembly("", [None]), [np.int32(0)], Configuration(32)),
            r"takes arguments of \[8\] bytes, not \[4\]",
        ),
    ],
)
def test_bad_use_is_refused(call, message):
    with pytest.raises(LaunchError, match=message):
        call(SimulatedDriver("sm_90a"))


def test_text_that_is_cut_short_is_refused():
    with pytest.raises(HazardError, match="ends inside a kernel"):
        load(assembly("", [None]).removesuffix("}\n"), "sm_90a")


def test_views_keep_their_offsets_above_4_gib():
    driver, buffer = SimulatedDriver("sm_90a"), np.zeros((8, 64), np.float32)
    whole, part = (driver.describe("a", view).address for view in (buffer, buffer[2:, 3:]))
    assert whole > 2**32 and whole % 256 == 0
    assert part - whole == (2 * 64 + 3) * 4
    assert abs(driver.describe("b", buffer.copy()).address - whole) > 2**32


def fill_rows(pitch_bytes, offset=0):
    """Thread t writes t to row t."""
    return f"mad.wide.u32 %rd0, %t, {pitch_bytes}, %arg0; st.global.u32 [%rd0+{offset}], %t;"


def test_a_view_may_span_more_than_4_gib(tmp_path):
    view = np.memmap(tmp_path / "sparse", np.uint32, "w+", shape=(32, 2**26))[:, :2]
    run(fill_rows(2**28), view)
    assert view[:, 0].tolist() == list(range(32))
    with pytest.raises(HazardError, match="two lanes write different values"):
        run(
            "shl.b32 %r0, %t, 28; mad.wide.u32 %rd0, %r0, 1, %arg0; st.global.u32 [%rd0], %t;", view
        )


def test_the_gaps_of_a_view_do_not_exist():
    buffer = np.zeros((32, 8), np.uint32)
    run(fill_rows(32, 8), buffer[:, 1:4])
    for offset in -4, 12:
        with pytest.raises(HazardError, match="out of bounds"):
            run(fill_rows(32, offset), buffer[:, 1:4])
    assert buffer[:, 3].sum() == buffer.sum() == sum(range(32))


def test_a_broadcast_input_costs_nothing_and_cannot_be_written():
    row = np.arange(32, dtype=np.uint32)
    huge = np.broadcast_to(row, (2**40, 32))
    copy = "mad.wide.u32 %rd0, %t, 4, %arg1; ld.global.u32 %r0, [%rd0]; st.global.u32 [%out], %r0;"
    np.testing.assert_array_equal(output(copy, huge), row)
    with pytest.raises(HazardError, match="an input is written"):
        output("st.global.u32 [%arg1], 0;", huge)


def test_a_race_is_seen_through_two_names_for_one_array():
    out = np.zeros(32, np.uint32)
    alias = out.view()
    alias.flags.writeable = False
    with pytest.raises(HazardError, match="a write may come before a read"):
        run("ld.global.u32 %r0, [%arg1]; st.global.u32 [%out], %r0;", out, alias)


def test_a_sample_runs_whole_clusters_and_tells_what_they_wrote():
    body = """
        mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ctaid.y; mad.lo.u32 %r0, %r1, 8, %r0;
        mad.wide.u32 %rd0, %r0, 4, %arg0; st.global.u32 [%rd0], %rank;
    """
    out = np.full((3, 4), 9, np.uint32).repeat(2, axis=1)[:, :4]
    driver = SimulatedDriver("sm_90a", sample=lambda clusters: [1, clusters - 2])
    assert not driver.written(out).any()
    record = driver.run(assembly(body, [out]), [out], Configuration(1, 2), (4, 3))
    assert (record.clusters, record.clusters_run) == (6, 2)
    assert out.tolist() == [[9, 9, 0, 1], [9, 9, 9, 9], [0, 1, 9, 9]]
    np.testing.assert_array_equal(driver.written(out), out != 9)
    with pytest.raises(LaunchError, match="names cluster 1, but the grid has 1"):
        driver.run(assembly(body, [out]), [out], Configuration(1))


def test_conflicts_are_counted_apart_in_the_main_loop():
    conflict = "mad.lo.u32 %r4, %lane, 8, %s; ld.shared.u32 %r5, [%r4];"
    record = PRODUCT.edited(
        fence=f"{conflict} mov.u32 %r6, 0;\nSTEP: {conflict} wgmma.fence.sync.aligned;",
        commit="wgmma.commit_group.sync.aligned; add.u32 %r6, %r6, 1;\n"
        "setp.lt.u32 %p1, %r6, 3; @%p1 bra STEP;",
    ).check()
    warps, trips = 4, 3
    assert {record.executions[line] for line in record.main_loop} == {warps * trips}
    assert record.main_loop_bank_conflicts == warps * trips
    assert sum(record.bank_conflicts.values()) == warps * (trips + 1)


def test_the_main_loop_is_the_innermost_that_multiplies():
    flow = {
        0: (1,),  # a loop over tiles, with a peeled product
        1: (3,),
        2: (3, 5),  # the latch of a loop over K, laid out before its header
        3: (3, 4),  # a spin
        4: (2,),
        5: (5, 6),  # a loop of stores
        6: (0, 7),
    }
    statements = [Statement(at, "", "", after, at in (1, 4)) for at, after in flow.items()]
    assert Listing(statements).main_loop == {2, 3, 4}
