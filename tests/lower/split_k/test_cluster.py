"""A split of K within one cluster, whose workgroups send each other their sums."""

import re

import pytest

import kcc
from kcc.lower.split_k.cluster import _Exchange
from tests.support.artifacts import build, build_afresh
from tests.support.checks import assert_verifies, hazard_after_edit
from tests.support.hopper import SPECS, hopper, split
from tests.support.invariance import bits_of_one_row


def test_a_cluster_needs_no_workspace_and_no_second_kernel():
    op = kcc.load(kcc.compile(SPECS["split"]), device="sim")
    (kernel,) = op.artifact.manifest.kernels
    assert (kernel.cluster_size, op.workspace_bytes(512, 512, 8192)) == (4, 0)


def bits_of_each_owner(chunks, build=build):
    """Eight warps, so that the first, the middle and the last row have three owners."""
    spec = hopper(out="f32", tile=[128, 16, 16], warps=[8, 1], invariant=True, **split(chunks))
    return bits_of_one_row(spec, [128], 16 * chunks, build)


@pytest.mark.parametrize("chunks", [3, 4, 6, 8])
def test_a_rows_bits_do_not_depend_on_which_chunk_owns_it(chunks):
    assert len(bits_of_each_owner(chunks)) == 1


def test_they_would_if_an_owner_began_with_its_own_chunk(monkeypatch):
    receive = _Exchange._receive

    def own_first(exchange, *given):
        with monkeypatch.context() as patch:
            patch.setattr(exchange._context, "cluster_chunk", 0)
            return receive(exchange, *given)

    monkeypatch.setattr(_Exchange, "_receive", own_first)
    assert len(bits_of_each_owner(4, build_afresh)) > 1


def test_a_cluster_adds_its_chunks_in_the_order_of_a_second_kernel():
    keys = {"out": "f32", "tile": [64, 16, 16], "invariant": True, "split_k": 5}
    cluster, ordered = (
        bits_of_one_row(hopper(reduction=each, **keys), [64], 80) for each in ("cluster", "ordered")
    )
    assert cluster == ordered


@pytest.mark.parametrize(
    "spec",
    [
        hopper(tile=[64, 16, 16], **split(3)),
        hopper(tile=[192, 16, 16], warps=[12, 1], **split(5)),
        hopper("fp8_blockwise", tile=[64, 16, 128], **split(6)),
        hopper(tile=[8, 64, 16], swap=True, **split(7)),
        hopper(tile=[64, 16, 16], cluster=[1, 2], **split(3)),
    ],
    ids=["3", "5", "6 promoted", "7 swapped", "3 multicast"],
)
def test_any_count_of_chunks_whether_or_not_it_divides_the_trips(spec):
    chunks = spec.schedule.split_k
    assert_verifies(spec, trips=(chunks, 2 * chunks + 1))


def test_a_cluster_holds_only_eight_workgroups():
    with pytest.raises(kcc.SpecError, match="at most 8 workgroups in all"):
        build(hopper(cluster=[2, 1], **split(5)))


LANDED = r"mbarrier\.try_wait\.parity\.acquire\.cluster\S*\s+(%p\d+),.*"
SEND = r"(st\.async\S+ \[%r\d+)(\].*\[%r\d+)\]"


@pytest.mark.parametrize(
    ("pattern", "replacement", "verdict"),
    [
        (LANDED, r"mov.pred \1, -1;", "before a write has landed|before a read has"),
        (SEND, r"\1+4\2]", "misaligned"),
        (SEND, r"\1+16777216\2]", "goes to another workgroup"),
        (f"{SEND};", "", "deadlock"),
    ],
    ids=["no wait", "misaligned", "two peers", "nothing sent"],
)
def test_a_fault_in_the_text_is_caught(pattern, replacement, verdict):
    assert re.search(verdict, hazard_after_edit(SPECS["split"], pattern, replacement))
