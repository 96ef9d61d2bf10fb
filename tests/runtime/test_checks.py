"""Every way in which a call can be wrong is refused before a launch, and no right call is."""

import itertools
import re
from dataclasses import replace
from random import Random

import pytest

from kcc.errors import LaunchError
from kcc.manifest import Launch, PackStep, Route, Scalar, Size
from kcc.runtime.checks import Checker
from tests.support.runtime.samples import (
    OUT,
    TENSORS,
    A,
    B,
    RecordingDriver,
    launches_of,
    manifest,
    problem,
    rule,
    scalars,
    tensor,
)

WRONG_CALLS = {
    "b is missing; qkv takes a, b, out": problem(b=None),
    "bias is not expected; qkv takes a, b, out": problem(bias=tensor(B, (24,))),
    "b has dtype float16; it must be bfloat16": problem(b=tensor(B, (24, 16), dtype="float16")),
    "b has dtype uint8; it must be bfloat16": problem(b=tensor(B, (24, 16), dtype="uint8")),
    "a has shape [1, 4, 16]; it must have rank 2": problem(a=tensor(A, (1, 4, 16))),
    "a has shape []; it must have rank 2": problem(a=tensor(A, ())),
    "b has shape [24, 8]; it must be [24, 16] for m = 4": problem(b=tensor(B, (24, 8))),
    "out has shape [4, 25]; it must be [4, 24]": problem(out=tensor(OUT, (4, 25))),
    "out has shape [0, 24]; it must be [4, 24]": problem(out=tensor(0, (0, 24))),
    "a has shape [4097, 16], so m = 4097; m must be from 1 to 4096": problem(m=4097),
    "k = 20; k must be a multiple of 8": problem(k=20),
    "k = 0; k must be from 8 to": problem(k=0),
    "[2, 8] bytes; its last axis must be contiguous": problem(a=tensor(A, (4, 16), (2, 8))),
    "its rows must start on 16-byte boundaries": problem(a=tensor(A, (4, 16), (40, 2))),
    "a starts at 0x100000002; it must start on a 16-byte": problem(a=tensor(A + 2, (4, 16))),
    "[-32, 2] bytes; none may be negative": problem(a=tensor(A, (4, 16), (-32, 2))),
    "a has a null address": problem(a=tensor(0, (4, 16))),
    "[0, 2] bytes; it is written, so its rows": problem(out=tensor(OUT, (4, 24), (0, 2))),
    "[46, 2] bytes; it is written, so its rows": problem(out=tensor(OUT, (4, 24), (46, 2))),
    "out overlaps a": problem(out=tensor(A + 126, (4, 24))),
    "out overlaps b": problem(out=tensor(B, (4, 24))),
    "out is read-only": problem(out=tensor(OUT, (4, 24), writable=False)),
    "b is on device 1; it must be on device 0, with a": problem(b=tensor(B, (24, 16), device=1)),
    "stream is 'main'; it must be": problem(stream="main"),
    "stream is -1; it must be": problem(stream=-1),
    "stream is True; it must be": problem(stream=True),
}


@pytest.mark.parametrize("message", WRONG_CALLS)
def test_a_wrong_call_is_refused(message):
    driver = RecordingDriver()
    with pytest.raises(LaunchError, match=re.escape(message)):
        launches_of(WRONG_CALLS[message], driver)
    assert not driver.launches


def test_another_target_is_refused_with_both_names():
    with pytest.raises(LaunchError, match="which is sm_90a; qkv was compiled for sm_100a"):
        launches_of(problem(), target="sm_100a")


def test_a_fixed_size_is_named():
    sizes = (Size("m", "a.shape0", 128, 128, 1), *manifest().sizes[1:])
    with pytest.raises(LaunchError, match=r"m = 4; m must be 128$"):
        launches_of(problem(), sizes=sizes)


def test_an_unpacked_tensor_is_sent_to_pack():
    packed = rule("b", ("n", 2, 8), packing=(PackStep("reshape", ("shape0", 2, 8)),))
    with pytest.raises(LaunchError, match=re.escape("as op.pack('b', ...) returns it")):
        launches_of(problem(), tensors=(TENSORS[0], packed, TENSORS[2]))


@pytest.mark.parametrize(("m", "n"), [(0, 24), (4, 0), (0, 0)])
def test_an_empty_problem_launches_nothing(m, n):
    def make(address, shape):
        return tensor(0, shape, (2, 0)) if 0 in shape else tensor(address, shape)

    assert launches_of(problem(m, n, make=make)) == []


INDEXED = {
    "sizes": (Size("m", "a_rows.shape0", 1, 4096, 1), *manifest().sizes[1:]),
    "tensors": (
        rule("a", ("a.shape0", "k")),
        TENSORS[1],
        rule("out", ("out.shape0", "n"), written=True),
        *(rule(name, ("m",), "i32", 4) for name in ("a_rows", "out_rows")),
    ),
}


def indices(count, dtype="int32", stride_bytes=4):
    return tensor(4096, (count,), (stride_bytes,), dtype)


def indexed(m=7, **changes):
    """A has 4 rows, and `out` 9."""
    rows = {"a_rows": indices(m), "out_rows": indices(m)}
    return problem(**{"out": tensor(OUT, (9, 24)), **rows, **changes})


def test_m_is_the_length_of_the_indices():
    (launch,) = launches_of(indexed(), **INDEXED)
    assert scalars(launch.arguments)[3] == 7


@pytest.mark.parametrize("call", [indexed(m=0), indexed(out=tensor(0, (0, 24)))])
def test_a_scatter_of_nothing_or_to_nowhere_launches_nothing(call):
    assert launches_of(call, **INDEXED) == []


WRONG_INDEXED_CALLS = {
    "out_rows is missing": indexed(out_rows=None),
    "a_rows has dtype int64; it must be int32": indexed(a_rows=indices(7, "int64")),
    "out_rows has shape [6]; it must be [7] for m = 7": indexed(out_rows=indices(6)),
    "a_rows has shape [4097], so m = 4097; m must be from 1": indexed(m=4097),
    "[8] bytes; its last axis must be contiguous": indexed(a_rows=indices(7, stride_bytes=8)),
    "out has shape [9, 16]; it must be [9, 24]": indexed(out=tensor(OUT, (9, 16))),
    "out overlaps a_rows": indexed(out=tensor(4096, (9, 24))),
    "k = 0; k must be from 8 to": indexed(k=0),
}


@pytest.mark.parametrize("message", WRONG_INDEXED_CALLS)
def test_a_wrong_indexed_call_is_refused(message):
    with pytest.raises(LaunchError, match=re.escape(message)):
        launches_of(WRONG_INDEXED_CALLS[message], **INDEXED)


def test_keyword_tensors_may_be_bytes_where_the_dtype_allows():
    tensors = (*TENSORS, rule("scale", ("n",), "e8m0", 1))
    for dtype in ("uint8", "float8_e8m0fnu"):
        assert launches_of(problem(scale=tensor(9, (24,), (1,), dtype)), tensors=tensors)
    with pytest.raises(LaunchError, match="int8; it must be float8_e8m0fnu or uint8"):
        launches_of(problem(scale=tensor(9, (24,), (1,), "int8")), tensors=tensors)
    with pytest.raises(LaunchError, match="scale is missing"):
        launches_of(problem(), tensors=tensors)


def test_none_means_omitted_and_inputs_may_be_read_only_or_shared():
    shared = tensor(A, (4, 16), writable=False)
    assert launches_of(problem(n=4, a=shared, b=shared, bias=None))


def with_residual(residual, may_be="out"):
    tensors = (*TENSORS, replace(rule("residual", ("m", "n"), alignment_bytes=2), may_be=may_be))
    call = problem(out=tensor(OUT, (4, 24), (96, 2)), residual=residual)
    return launches_of(call, tensors=tensors)


@pytest.mark.parametrize("address", [OUT, OUT + 48, OUT + 4096])
def test_a_residual_may_be_out_or_apart_from_it(address):
    assert with_residual(tensor(address, (4, 24), (96, 2)))


@pytest.mark.parametrize(("address", "pitch"), [(OUT + 2, 96), (OUT + 96, 96), (OUT, 48), (OUT, 0)])
def test_a_residual_may_not_be_part_of_out(address, pitch):
    with pytest.raises(LaunchError, match="out overlaps residual; they must be the same view"):
        with_residual(tensor(address, (4, 24), (pitch, 2)))


def test_only_the_manifest_lets_a_tensor_be_out():
    with pytest.raises(LaunchError, match="out overlaps residual; it is written"):
        with_residual(tensor(OUT, (4, 24), (96, 2)), may_be="")


def test_the_stride_of_a_single_element_is_its_length():
    (launch,) = launches_of(problem(m=1, a=tensor(A, (1, 16), (-3, 2))))
    assert scalars(launch.arguments)[1] == 32
    assert launches_of(problem(n=1, out=tensor(OUT, (4, 1), (2, 998))))

    tensors = (*TENSORS, rule("extra", (1, 3, 1, 5)))
    strides = tuple(Scalar(8, f"extra.stride{axis}") for axis in range(3))
    routes = (Route((), 0, (Launch("wide", (1, 1, 1), strides),)),)
    call = problem(extra=tensor(16, (1, 3, 1, 5), (1, 64, 1, 2)))
    (launch,) = launches_of(call, tensors=tensors, routes=routes)
    assert [int.from_bytes(each, "little") for each in launch.arguments] == [192, 64, 16]


def addresses(view):
    rows, columns = view.shape
    pitch = view.strides_bytes[0]
    return {view.address + row * pitch + byte for row in range(rows) for byte in range(2 * columns)}


def test_a_call_is_refused_exactly_when_a_byte_is_shared():
    outcomes = set()
    pitches = ((64, 18), (64, 48), (64, 64), (48, 128), (0, 32))
    for m, (a_pitch, pitch), offset in itertools.product((1, 3), pitches, range(-300, 200, 2)):
        a, out = tensor(A, (m, 8), (a_pitch, 2)), tensor(A + offset, (m, 9), (pitch, 2))
        try:
            refused = not launches_of(problem(m, 9, 8, a=a, out=out))
        except LaunchError:
            refused = True
        overlaps = bool(addresses(a) & addresses(out))
        assert refused == overlaps
        outcomes.add(refused)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "options", [{}, {"written": True}, {"strided": True}, {"strided": True, "squeezes": True}]
)
def test_a_check_does_not_depend_on_those_before_it(options):
    def outcome(checker, tensors):
        shapes, strides = zip(*[(it.shape, it.strides_bytes) for it in tensors], strict=True)
        try:
            return checker.check(shapes, strides)
        except LaunchError as error:
            return str(error)

    stacked = manifest(tensors=(*TENSORS, rule("x", ("m", "n", 8), alignment_bytes=2, **options)))
    like = problem(x=tensor(64, (4, 24, 8)))
    random, used = Random(0), Checker(stacked, like)
    for _ in range(400):
        n, strides = random.choice([1, 3]), random.choices([-16, 0, 2, 16, 48, 96], k=2)
        strides = (*strides, random.choice([2, 2, 16]))
        for m in random.choices([0, 1, 2, 3, 7], k=4):
            tensors = problem(m, n, x=tensor(64, (m, n, 8), strides)).values()
            assert outcome(used, tensors) == outcome(Checker(stacked, like), tensors)
