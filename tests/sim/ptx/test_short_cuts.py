"""The simulator's short cuts give what the long way gives: the same bits, and the same hazards."""

import random
import re
from dataclasses import replace
from functools import lru_cache

import ml_dtypes
import numpy as np
import pytest

from kcc.errors import HazardError
from kcc.runtime.op import Op
from kcc.sim import LazyArray, SimulatedDriver, Tiled, driver
from kcc.sim.ptx import load, searches
from kcc.sim.ptx.lanewise import Lanewise
from kcc.sim.ptx.mbarrier import TryWait
from kcc.sim.shadow import Shadow
from kcc.verification import Case, run_cases
from tests.support.artifacts import build
from tests.support.sim.ptx.kernels import PRODUCT, WGMMA, assembly, output, run
from tests.support.specs import small

FORMS = "add.s32", "add.s32", "xor.b32", "mul.lo.s32", "add.rn.f32", "mov.b32"


def take_the_long_way(monkeypatch):
    monkeypatch.setattr("kcc.sim.ptx.lanewise.Stretch.try_run", lambda *arguments: False)
    monkeypatch.setattr("kcc.sim.ptx.chains.Chain.try_run", lambda *arguments: False)
    monkeypatch.setattr("kcc.sim.ptx.searches.Search.go_on", lambda *arguments: 0)
    monkeypatch.setattr("kcc.sim.tensor_shadow._MOST_FIRST_READS", 0)
    monkeypatch.setattr("kcc.sim.tensor_shadow.CHUNK_BYTES", 2**40)
    monkeypatch.setattr("kcc.sim.copies.Copies.add", lambda *arguments: None)
    monkeypatch.setattr("kcc.sim.sectors.Sectors.load", lambda *arguments: False)
    monkeypatch.setattr("kcc.sim.global_memory._LARGEST_KEPT_LOAD_BYTES", 0)
    monkeypatch.setattr("kcc.sim.ptx.program.hoisted", list)
    # Kernels are decoded again, and are not left in the cache for other tests.
    monkeypatch.setattr("kcc.sim.driver._programs", lru_cache(4)(driver._programs.__wrapped__))


def verdict(body, *inputs, **options):
    try:
        return output(body, *inputs, **options).tolist()
    except HazardError as error:
        return str(error)


def arithmetic(seed):
    """A loop that reuses a few registers in every way, and that lanes leave at different times."""
    draw, count = random.Random(seed), 4 + seed % 9
    lines = [f"mad.lo.s32 %r{each}, %t, {each + 3}, {each};" for each in range(count)]
    lines += ["and.b32 %r15, %t, 3;", "LOOP:"]
    for form in draw.choices(FORMS[: 4 + 2 * (seed % 2)], k=24):
        registers = draw.choices(range(count), k=2 if form == "mov.b32" else 3)
        lines.append(f"{form} {', '.join(f'%r{each}' for each in registers)};")
    lines.append("sub.s32 %r15, %r15, 1; setp.ge.s32 %p0, %r15, 0; @%p0 bra LOOP;")
    lines += [f"mad.lo.s32 %r0, %r0, 31, %r{each};" for each in range(1, count)]
    return "\n".join([*lines, "st.global.u32 [%out], %r0;"])


def test_batches_keep_every_dependence(monkeypatch):
    batched = [output(arithmetic(seed)) for seed in range(40)]
    take_the_long_way(monkeypatch)
    np.testing.assert_array_equal(batched, [output(arithmetic(seed)) for seed in range(40)])


def test_a_stretch_keeps_a_register_undefined_in_the_lanes_that_skip_it():
    body = "@!%lane0 bra END; mov.u32 %r0, 1; add.s32 %r0, %r0, 1; END: st.global.u32 [%out], %r0;"
    with pytest.raises(HazardError, match="uninitialised data reaches a global store"):
        output(body)


def test_a_register_that_only_one_stretch_names_still_carries_a_value_between_its_trips():
    body = """
    mov.u32 %r0, 0;
    LOOP:
    add.s32 %r1, %r2, %t; mov.u32 %r2, %r0; add.s32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, TRIPS;
    @%p0 bra LOOP;
    st.global.u32 [%out], %r1;
    """
    assert verdict(body.replace("TRIPS", "5")) == list(range(3, 35))
    assert "uninitialised data reaches a global store" in verdict(body.replace("TRIPS", "1"))


def arithmetic_among_accesses(seed):
    """One block, in which some registers may be read before they are written."""
    draw = random.Random(seed)
    forms = [
        *["add.s32 {0}, {1}, {2};", "mad.lo.s32 {0}, {1}, 3, %t;", "mov.b32 {0}, 7;"] * 2,
        "@%lane0 xor.b32 {0}, {1}, {2};",
        "st.shared.u32 [%mine], {0};",
        "ld.shared.u32 {0}, [%mine];",
        "shfl.sync.bfly.b32 {0}, {1}, 1, 31, -1;",
        "shfl.sync.down.b32 {0}, {1}, {2}, 0x101f, -1;",
        "mov.b32 {{%h0, %h1}}, {1}; mov.b32 {0}, {{%h1, %h0}};",
    ]
    registers = [f"%r{each}" for each in range(8)]
    lines = [f"add.s32 {each}, %t, {seed};" for each in registers[seed % 2 :]]
    lines.append("st.shared.u32 [%mine], %t;")
    lines += [form.format(*draw.choices(registers, k=3)) for form in draw.choices(forms, k=30)]
    lines += [f"mad.lo.s32 %r0, %r0, 31, {each};" for each in registers[1:]]
    return "\n".join([*lines, "st.global.u32 [%out], %r0;"])


def test_hoisting_keeps_every_dependence_and_every_doubt(monkeypatch):
    quick = [verdict(arithmetic_among_accesses(seed)) for seed in range(60)]
    assert {type(each) for each in quick} == {list, str}
    take_the_long_way(monkeypatch)
    assert [verdict(arithmetic_among_accesses(seed)) for seed in range(60)] == quick


def doubtful_arithmetic(seed):
    """Registers are undefined in some lanes. Some lanes skip a stretch, and one stores."""
    draw, registers = random.Random(seed), [f"%r{each}" for each in range(6)]
    lines = ["and.b32 %r8, %t, 1; setp.eq.u32 %p0, %r8, 0; setp.lt.u32 %p1, %t, 16;"]
    guards = "", "", "@%p0", "@!%p0", "@%p1"
    lines += [f"{draw.choice(guards)} mov.u32 {each}, %t;" for each in registers]
    lines.append(f"{draw.choice(['@%p1', '@%p0', '@%lane0'])} bra END;")
    forms = [
        *["add.s32 {0}, {1}, {2};", "mov.b32 {0}, 7;", "selp.b32 {0}, {1}, {2}, %p0;"] * 3,
        "not.pred %p0, %p0;",
    ]
    lines += [form.format(*draw.choices(registers, k=3)) for form in draw.choices(forms, k=6)]
    lines.append(f"END: setp.eq.u32 %p2, %t, {draw.randrange(32)};")
    return "\n".join([*lines, f"@%p2 st.global.u32 [%out], {draw.choice(registers)};"])


def test_a_stretch_passes_doubts_on_as_its_statements_would(monkeypatch):
    """A register has one origin for all its lanes, so the line that is blamed may differ."""

    def verdicts():
        found = (verdict(doubtful_arithmetic(seed)) for seed in range(300))
        return [each.splitlines()[0] if isinstance(each, str) else each for each in found]

    quick = verdicts()
    assert {type(each) for each in quick} == {list, str}
    take_the_long_way(monkeypatch)
    assert verdicts() == quick


def test_undefined_data_does_not_break_up_a_stretch(monkeypatch):
    monkeypatch.delattr(Lanewise, "__call__")
    assert "uninitialised" in verdict("add.s32 %r0, %r1, 1; st.global.u32 [%out], %r0;")


CHAINED = f"{WGMMA}, 1, 1, 1, 0, 0;"


def short_product(rows, stored_rows, seed, **edits):
    """Only so many rows of A are loaded, and only so many of the product are stored."""
    (out, a, b), expected = PRODUCT.setup()
    expect = f"@%t0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+4096], {32 * rows + 256};"
    body = PRODUCT.edited(expect=expect, second=CHAINED, **edits).body
    row = "shr.u32 %r1, %lane, 2; mad.lo.u32 %r1, %warp, 16, %r1;"
    for place, down in ("[%rd2]", 0), ("[%rd2+256]", 8):
        store = f"st.global.v2.b32 {place}"
        body = body.replace(
            store, f"{row} setp.lt.s32 %p1, %r1, {stored_rows - down}; @%p1 {store}"
        )
    try:
        run(body, out, Tiled(a.array, (rows, 16), 32), b, threads=128, seed=seed)
    except HazardError as error:
        return str(error)
    return np.array_equal(out[:stored_rows], expected[:stored_rows])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("rows", [8, 16, 40])
def test_rows_beyond_a_short_box_spoil_just_their_own_sums(monkeypatch, rows, seed):
    monkeypatch.delattr("kcc.sim.ptx.matrices.read")  # Nor do they need the long way.
    assert short_product(rows, rows, seed) is True
    assert "uninitialised data reaches a global store" in short_product(rows, rows + 1, seed)


def test_rows_beyond_a_short_box_still_race(monkeypatch):
    store = "@%t0 st.shared.v4.u32 [%s+2032], {1, 1, 1, 1};"
    fill = "@!%warp0 bra GO; mad.lo.u32 %r1, %t, 16, %s; st.shared.v4.u32 [%r1+1536], {1, 1, 1, 1};"
    edits = (
        {"commit": f"{store} wgmma.commit_group.sync.aligned;"},
        {"fence": f"{fill} GO: wgmma.fence.sync.aligned;"},
    )

    def verdicts():
        return [short_product(48, 48, seed, **each) for each in edits for seed in range(6)]

    quick = verdicts()
    assert all("may come before" in each or "no proxy fence" in each for each in quick)
    take_the_long_way(monkeypatch)
    assert verdicts() == quick


@pytest.mark.parametrize(
    ("stored", "is_defined"),
    [("%r9, %r9, %r9, %r9", False), ("%r9, 1, %r9, %r9", True), ("1, %r9, 1, 1", False)],
)
def test_a_chunk_is_undefined_in_just_the_words_that_were(stored, is_defined):
    body = f"""
    mad.lo.u32 %r1, %t, 16, %s; st.shared.v4.u32 [%r1], {{{stored}}};
    ld.shared.u32 %r0, [%r1+4]; st.global.u32 [%out], %r0;
    """
    assert (verdict(body) == [1] * 32) if is_defined else "uninitialised" in verdict(body)


def test_a_use_of_an_accumulator_is_not_hoisted_above_the_fence_that_it_follows():
    late = PRODUCT.edited(fence="wgmma.fence.sync.aligned;\nmov.b32 %r8, 0;")
    with pytest.raises(HazardError, match="fence lies between a register's use"):
        late.check()


@pytest.mark.parametrize(
    ("edits", "problem"),
    [
        ({"wait": ""}, "a write may come before a read has finished"),
        ({"fence": ""}, "no wgmma.fence comes before"),
        ({"landed": "bar.sync 0;"}, "a read may come before a write has landed"),
        ({"descriptor": "mad.wide.u32 %rd1, %warp, 2, %rd0;"}, "warps of a warpgroup disagree"),
        ({"descriptor": "mad.wide.u32 %rd1, %lane, 2, %rd0;"}, "lanes of a warp disagree"),
        ({"descriptor": ""}, "uninitialised data reaches an operand"),
        ({"fence": "wgmma.fence.sync.aligned; @%warp0 ret;"}, "skips a wgmma"),
    ],
)
def test_a_chain_is_blamed_as_its_wgmmas_would_be(monkeypatch, edits, problem):
    def verdicts():
        found = []
        for seed in range(4):
            with pytest.raises(HazardError) as caught:
                PRODUCT.edited(second=CHAINED, **edits).check(seed)
            found.append(str(caught.value))
        return found

    quick = verdicts()
    assert any(problem in each for each in quick)
    take_the_long_way(monkeypatch)
    assert verdicts() == quick


def test_a_chain_rounds_after_each_wgmma(monkeypatch):
    artifact = build(small("sm_90a", out="f32"))
    draw = np.random.default_rng(0).standard_normal
    a, b = (draw((64, 256)).astype(ml_dtypes.bfloat16) for _ in "ab")

    def product():
        Op(artifact, SimulatedDriver("sm_90a"))(a, b, out := np.zeros((64, 64), np.float32))
        return out

    with monkeypatch.context() as patch:
        patch.delattr("kcc.sim.ptx.matrices.read")
        quick = product()
    take_the_long_way(monkeypatch)
    np.testing.assert_array_equal(product(), quick)


SEARCH = """
mov.u32 %r0, 0; mov.u32 %r1, 0; mov.u64 %rd0, %arg1;
LOOP:
ld.global.u32 %r2, [%rd0];
add.u32 %r0, %r0, %r2; add.u64 %rd0, %rd0, 4; add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, TRIPS;
@%p0 bra LOOP;
"""


def searched(before="", after="", trips="8", seed=0, words=40):
    body = f"{before} {SEARCH.replace('TRIPS', trips)} {after} st.global.u32 [%out], %r0;"
    out = np.zeros(96, np.uint32)
    try:
        record = run(body, out, np.arange(words, dtype=np.uint32), threads=96, seed=seed)
    except HazardError as error:
        return str(error).splitlines()[0]
    return out.tolist(), record.executions


def test_a_search_that_another_warp_has_made_ends_alike(monkeypatch):
    change = "@%t0 st.global.u32 [%arg1+20], 100;"
    kernels = {
        "alike": {},
        "long": {"trips": "600", "words": 600},
        "by warp": {"trips": "%r3", "before": "add.u32 %r3, %warp, 3;"},
        "by lane": {"trips": "%lane"},
        "one lane": {"before": "@!%lane0 ret;"},
        "beyond the end": {"trips": "41"},
        "changed between": {
            "before": "@%warp0 bra GO; bar.sync 0; GO:",
            "after": f"@!%warp0 bra END; bar.warp.sync -1; {change} bar.sync 0; END:",
        },
        "changed too soon": {
            "after": f"setp.eq.u32 %p1, %warp, 2; @%p1 bra END; bar.sync 0, 64; {change} END:"
        },
    }

    def verdicts():
        return {
            name: [searched(**it, seed=seed) for seed in range(6)] for name, it in kernels.items()
        }

    again, load_again = [], searches._load_again
    monkeypatch.setattr(
        searches, "_load_again", lambda *it: again.append(load_again(*it)) or again[-1]
    )
    quick = verdicts()
    assert set(again) == {True, False}
    assert all("may come before" in each for each in quick["changed too soon"])
    assert quick["changed between"][0][0][::32] == [28, 123, 123]
    take_the_long_way(monkeypatch)
    long = verdicts()
    assert all("may come before" in each for each in long.pop("changed too soon"))
    assert long == {name: quick[name] for name in long}


def test_a_search_that_never_ends_is_found():
    endless = SEARCH.replace("%rd0, 4", "%rd0, 0").replace("TRIPS", "20000")
    assert "does not end after" in verdict(endless, np.zeros(1, np.uint32))


@pytest.mark.parametrize(
    ("before", "after", "blocks"),
    [
        ("", "@!%p0 bra WAIT;", True),
        ("mov.u32 %r1, 9;", "not.pred %p1, %p0; @%p1 bra WAIT;", True),
        ("", "@%p0 bra WAIT;", False),
        ("", "not.pred %p1, %p0; @!%p1 bra WAIT;", False),
        ("", "@!%p1 bra WAIT;", False),
        ("", "@!%p0 bra END; END:", False),
        ("add.u32 %r1, %r1, 1;", "@!%p0 bra WAIT;", False),
        ("st.shared.u32 [%mine], 0;", "@!%p0 bra WAIT;", False),
        ("mov.u32 %r1, 9; INSIDE:", "@!%p0 bra WAIT; bra INSIDE;", False),
    ],
)
def test_a_try_blocks_at_once_only_if_a_failure_would_leave_no_trace(before, after, blocks):
    body = f"WAIT: {before} mbarrier.try_wait.parity.shared.b64 %p0, [%s], 0; {after}"
    (kernel,) = load(assembly(body, [np.zeros(1)]), "sm_90a").values()
    (wait,) = (it.execute for it in kernel._steps if isinstance(it.execute, TryWait))
    assert wait.blocks == blocks


def global_exchanges(seed):
    """Two warps load and store each other's chunks, or parts of them. Some barriers are missing."""
    draw, lines = random.Random(seed), []
    for _ in range(6):
        lines += draw.choices(["bar.sync 0;", "bar.warp.sync -1;", ""], [7, 1, 1])
        lines.append(f"xor.b32 %r1, %t, {draw.choice([0, 1, 32])};")
        lines.append("mad.wide.u32 %rd0, %r1, 16, %arg1;")
        accesses = (
            "ld.global.v4.u32 {%r2, %r3, %r4, %r5}, [%rd0];",
            "st.global.v4.u32 [%rd0], {%t, %t, %t, %t};",
            "ld.global.u32 %r2, [%rd0+8];",
            "st.global.u32 [%rd0+4], %t;",
        )
        lines += draw.choices(accesses, [4, 2, 1, 1])
    return "\n".join(lines)


def test_a_late_or_coarse_shadow_of_a_tensor_finds_races_in_the_same_words(monkeypatch):
    def verdicts():
        return [
            verdict(global_exchanges(seed), np.zeros((16, 16), np.uint32), threads=64, seed=seed)
            for seed in range(120)
        ]

    quick = verdicts()
    assert any(isinstance(each, list) for each in quick)
    for problem in "a write may come before a read", "a read may come before", "two writes":
        assert any(problem in each for each in quick)
    take_the_long_way(monkeypatch)
    assert verdicts() == quick


def exchanges(seed):
    """Two warps load and store each other's values in two slots. Some barriers are missing."""
    draw = random.Random(seed)
    lines = ["mov.u32 %r0, %t; st.shared.u32 [%mine], %t; st.shared.u32 [%mine+256], %t;"]
    for _ in range(8):
        lines += draw.choices(["bar.sync 0;", "bar.warp.sync -1;", ""], [7, 1, 1])
        kind, offset = draw.choice([("u32", 0), ("u16", 2), ("u8", 1)])
        place = f"[%r1+{offset + draw.choice([0, 256])}]"
        lines.append(f"xor.b32 %r1, %t, {draw.choice([0, 1, 32])}; mad.lo.u32 %r1, %r1, 4, %s;")
        load = f"ld.shared.{kind} %r2, {place}; mad.lo.u32 %r0, %r0, 31, %r2;"
        stores = [f"st.shared.{kind} {place}, {value};" for value in ("%r0", "5", "%r9")]
        lines += draw.choices([load, *stores], [12, 6, 2, 1])
    return "\n".join([*lines, "st.global.u32 [%out], %r0;"])


@pytest.mark.parametrize("most_deferred", [2, 1000])
def test_loads_that_the_shadow_is_spared_race_in_the_same_words(monkeypatch, most_deferred):
    def verdicts():
        return [verdict(exchanges(seed), threads=64, seed=seed) for seed in range(60)]

    deferred, defer = [], Shadow.defer_read
    monkeypatch.setattr(Shadow, "defer_read", lambda *given: deferred.append(defer(*given)))
    monkeypatch.setattr("kcc.sim.shadow._MOST_DEFERRED_READS", most_deferred)
    quick = verdicts()
    assert deferred and any(isinstance(each, list) for each in quick)
    for problem in "a write may come before a read", "a read may come before", "uninitialised":
        assert any(problem in each for each in quick)
    take_the_long_way(monkeypatch)
    assert verdicts() == quick


def test_a_load_must_also_follow_a_store_that_its_own_warp_only_repeated():
    body = """
    @%t0 st.shared.v4.u32 [%s], {5, 5, 5, 5};
    @%warp0 ret;
    mov.u32 %r0, 0; SPIN: add.s32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 40; @%p0 bra SPIN;
    @%lane0 st.shared.u32 [%s], 5;
    bar.warp.sync -1;
    ld.shared.u32 %r0, [%s];
    """
    assert "a read may come before a write has landed" in verdict(body, threads=64)


def test_a_load_of_an_input_is_not_kept_if_an_output_overlaps_it():
    words = np.arange(64, dtype=np.uint32)
    given = words.view()
    given.flags.writeable = False
    # Lane 0 lies outside the output, and so the input answers for all the lanes.
    load = "ld.global.u32 %r0, [%rd0];"
    body = f"""
    mad.wide.u32 %rd0, %t, 4, %arg2; {load}
    @%t0 st.global.u32 [%arg1], 99; bar.sync 0;
    {load} st.global.u32 [%out], %r0;
    """
    run(body, out := np.zeros(32, np.uint32), words[1:], given)
    assert out[1] == 99


def test_a_load_that_is_kept_does_not_excuse_a_wider_one():
    words = np.arange(3, dtype=np.uint32)
    words.flags.writeable = False
    body = "ld.global.u32 %r0, [%arg1+8]; ld.global.u64 %rd0, [%arg1+8];"
    assert "out of bounds" in verdict(body, words)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_a_broken_pipeline_is_reported_in_the_same_words(monkeypatch, target):
    artifact = build(small(target))
    pattern = r"(?m)^.*(mbarrier\.try_wait|wgmma\.wait_group|fence\.proxy|bulk\.wait_group).*$"
    texts = [artifact.assembly] + [
        artifact.assembly[: found.start()]
        + re.sub(r"mbarrier\S+\s+(%\w+).*|\S.*", passing_at_once, found[0].strip())
        + artifact.assembly[found.end() :]
        for found in re.finditer(pattern, artifact.assembly)
    ]

    def verdicts():
        case = Case((64, 64, 320))
        return [run_cases(replace(artifact, assembly=text), [case]).failures for text in texts]

    quick = verdicts()
    assert not quick[0] and any("a write may come before a read has" in str(each) for each in quick)
    take_the_long_way(monkeypatch)
    assert verdicts() == quick


def passing_at_once(found):
    return f"mov.pred {found[1]}, 1;" if found[1] else ""


def test_a_lazy_input_is_read_without_its_gaps_and_is_never_written():
    words = np.arange(32, dtype=np.uint32)
    lazy = LazyArray(
        (32, 1), (8, 4), words.dtype, lambda at, width: words[at // 4, None].view("u1")
    )

    def after(access):
        address = "mov.u32 %r0, 0; mad.wide.u32 %rd0, %t, 8, %arg1;"
        return output(f"{address} {access}; st.global.u32 [%out], %r0;", lazy)

    np.testing.assert_array_equal(after("ld.global.u32 %r0, [%rd0]"), words)
    with pytest.raises(HazardError, match="out of bounds"):
        after("ld.global.u32 %r0, [%rd0+4]")
    with pytest.raises(HazardError, match="an input is written"):
        after("st.global.u32 [%rd0], %t")
