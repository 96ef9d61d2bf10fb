"""The loader picks the route and builds the arguments that the manifest describes."""

from dataclasses import replace

import pytest

from kcc.errors import ArtifactError, LaunchError
from kcc.manifest import Launch, Requirement, Route, Scalar
from kcc.runtime.driver import TiledView
from kcc.runtime.op import Op
from kcc.runtime.routes import Chooser
from tests.support.runtime.samples import (
    MAP_OF_A,
    NARROW,
    OUT,
    TENSORS,
    WIDE,
    A,
    B,
    RecordingDriver,
    artifact,
    launches_of,
    problem,
    rule,
    scalars,
    tensor,
)


def only(*arguments, grid=(1, 1, 1), symbol="wide"):
    return (Route((), 0, (Launch(symbol, grid, arguments),)),)


@pytest.mark.parametrize(
    ("m", "offset", "symbol", "grid"),
    [
        (99, 0, "narrow", [99, 7, 1]),
        (100, 0, "narrow", [100, 7, 1]),
        (101, 0, "wide", [6, 1, 1]),
        (101, 2, "narrow", [101, 7, 1]),
    ],
)
def test_the_first_cheapest_possible_route_is_taken(m, offset, symbol, grid):
    a, out = tensor(A, (m, 16), (2**33, 2)), tensor(OUT + 64 + offset, (m, 24))
    (launch,) = launches_of(problem(m, a=a, out=out, stream=5))
    assert (launch.symbol, launch.grid, launch.stream) == (symbol, grid, 5)
    assert scalars(launch.arguments) == (A, 2**33, out.address, m)
    assert [name for name, each in launch.tensors.items() if each.writable] == ["out"]


def test_a_kernel_that_does_not_fit_is_passed_over():
    routes = (replace(WIDE, cost=("div", 1, "resident")), NARROW)
    (launch,) = launches_of(problem(), RecordingDriver(resident={"wide": 0}), routes=routes)
    assert launch.symbol == "narrow"


def test_with_no_possible_route_the_reasons_are_given():
    with pytest.raises(LaunchError, match=r"can serve this call: out must be aligned$"):
        launches_of(problem(out=tensor(OUT + 2, (4, 24))), routes=(WIDE, WIDE))


def test_a_route_launches_all_its_kernels_in_order():
    routes = (Route((), 0, WIDE.launches + NARROW.launches),)
    assert [each.symbol for each in launches_of(problem(), routes=routes)] == ["wide", "narrow"]


def test_tensor_maps_are_encoded_only_where_needed():
    driver = RecordingDriver()
    for m in (1, 3):
        launches_of(problem(m), driver, routes=only(MAP_OF_A, Scalar(2, -2)))
    assert [launch.arguments for launch in driver.launches] == [
        [bytes(128), b"\xfe\xff"],
        [b"T" * 128, b"\xfe\xff"],
    ]
    assert driver.views == [TiledView(2, A, (16, 3), (32,), (64, 128), 128)]


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (only(Scalar(4, "a.address")), "a.address is 4294967296; it must fit 4 bytes"),
        (only(grid=(2**32 + 1, 1, 1)), "needs a grid of"),
        (only(grid=(1, 0, 1)), "needs a grid of"),
    ],
)
def test_nothing_is_truncated(routes, message):
    with pytest.raises(LaunchError, match=message):
        launches_of(problem(), routes=routes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": TENSORS[:2]}, "fewer than three"),
        ({"tensors": (*TENSORS[:2], replace(TENSORS[2], optional=True))}, "an optional a, b or"),
        ({"tensors": (*TENSORS, TENSORS[0])}, "two tensors of one name"),
        ({"tensors": (*TENSORS, rule("x", (1,), "fp3"))}, "a dtype"),
        ({"tensors": (*TENSORS, rule("x", (1,), other_dtypes=("fp3",)))}, "a dtype"),
        ({"tensors": (*TENSORS, rule("x", ()))}, "no axes"),
        ({"tensors": (*TENSORS[:2], replace(TENSORS[2], other_dtypes=("f32",)))}, "a written"),
        ({"routes": (replace(NARROW, wins=(1,)),)}, "no stop"),
        ({"routes": (replace(NARROW, matmul=1),)}, "none of its launches"),
        ({"tensors": (*TENSORS, rule("x", (1,), squeezes=True))}, "is not strided"),
        ({"routes": (Route((), 0, ()),)}, "no launches"),
        ({"routes": only(symbol="other")}, "unlisted kernel"),
        ({"routes": only(grid=(1,))}, "three axes"),
        ({"routes": only(Scalar(3, 0))}, "malformed"),
        ({"routes": only(replace(MAP_OF_A, box=(64,)))}, "malformed"),
        ({"routes": only(Scalar(4, "q"))}, "cannot be evaluated: KeyError"),
        ({"routes": only(Scalar(4, ("div", 1, 0)))}, "cannot be evaluated: ZeroDivision"),
    ],
)
def test_a_manifest_that_cannot_be_obeyed_is_refused(changes, message):
    with pytest.raises(ArtifactError, match=message):
        launches_of(problem(), **changes)


def test_an_optional_tensor_has_address_0_or_is_checked():
    tensors = (*TENSORS, replace(rule("factor", (1,), "f32", 4), optional=True))
    driver = RecordingDriver()
    op = Op(artifact(tensors=tensors, routes=only(Scalar(8, "factor.address"))), driver)
    for keywords in ({}, {"factor": tensor(64, (1,), dtype="float32")}, {"factor": None}):
        op(**problem(**keywords))
    assert [int.from_bytes(each.arguments[0], "little") for each in driver.launches] == [0, 64, 0]
    for address, message in ((0, "factor has a null address"), (66, "on a 4-byte boundary")):
        with pytest.raises(LaunchError, match=message):
            op(**problem(factor=tensor(address, (1,), dtype="float32")))
    with pytest.raises(LaunchError, match="factor has dtype bfloat16"):
        op(**problem(factor=tensor(64, (1,))))


@pytest.fixture
def weighed(monkeypatch):
    """Grows each time that the routes' costs are compared."""
    calls, weigh = [], Chooser.weigh
    monkeypatch.setattr(Chooser, "weigh", lambda *a: calls.append(a) or weigh(*a))
    return calls


@pytest.mark.parametrize(
    ("m", "offset", "units", "resident", "symbol", "is_looked_up"),
    [
        (1, 0, 7, 6, "narrow", False),
        (2, 0, 7, 6, "narrow", True),
        (100, 0, 7, 6, "narrow", True),
        (101, 0, 7, 6, "wide", True),
        (299, 0, 7, 6, "wide", True),
        (300, 0, 7, 6, "wide", False),
        (101, 2, 7, 6, "narrow", False),
        (101, 0, 7, 0, "narrow", False),
        (101, 0, 8, 6, "wide", False),
    ],
)
def test_a_route_is_looked_up_where_it_is_known_to_win(
    weighed, m, offset, units, resident, symbol, is_looked_up
):
    routes = replace(NARROW, wins=(2, 101)), replace(WIDE, wins=(101, 200, 200, 300))
    call, driver = problem(m, out=tensor(OUT + offset, (m, 24))), RecordingDriver()
    driver.resident["wide"] = resident
    (launch,) = launches_of(call, driver, routes=routes, ranked_units=units)
    assert (launch.symbol, not weighed) == (symbol, is_looked_up)
    assert launch.grid[0] == (m if symbol == "narrow" else resident)


def test_a_tensor_map_is_encoded_once_for_each_view_and_address():
    driver, map_of_b = RecordingDriver(), replace(MAP_OF_A, address="b.address", extents=("k", "n"))
    op = Op(artifact(routes=only(MAP_OF_A, map_of_b)), driver)
    for m, b in (2, B), (3, B), (3, B + 1024):
        op(**problem(m, b=tensor(b, (24, 16))))
    found = [(view.address, view.extents[1]) for view in driver.views]
    assert found == [(A, 2), (B, 24), (A, 3), (B + 1024, 24)]


def test_routes_share_the_tensor_maps_of_the_weights():
    driver, map_of_b = RecordingDriver(), replace(MAP_OF_A, address="b.address", extents=("k", "n"))
    map_of_b = replace(map_of_b, strides_bytes=("b.stride0",))
    (narrow,), (wide,) = only(map_of_b, symbol="narrow"), only(map_of_b)
    op = Op(artifact(routes=(replace(narrow, cost="m"), replace(wide, cost=100))), driver)
    for m, pitch in (2, 32), (200, 32), (201, 64):
        op(**problem(m, b=tensor(B, (24, 16), (pitch, 2))))
    assert [each.symbol for each in driver.launches] == ["narrow", "wide", "wide"]
    assert [view.strides_bytes for view in driver.views] == [(32,), (64,)]


def test_a_route_is_chosen_once_for_each_shape_and_alignment(weighed):
    driver = RecordingDriver()
    op = Op(artifact(), driver)
    for offset in (0, 2, 512, 514, 1024):
        op(**problem(200, out=tensor(OUT + offset, (200, 24))))
    assert [each.symbol for each in driver.launches] == ["wide", "narrow"] * 2 + ["wide"]
    assert len(weighed) == 2


def test_arguments_follow_the_addresses_of_each_call():
    aligned = ("eq", ("mod", "out.address", 16), 0)
    mapped = replace(MAP_OF_A, when=aligned, address=("add", "a.address", 32))
    arguments = mapped, Scalar(8, ("sub", "out.address", "a.address")), Scalar(1, aligned)
    driver = RecordingDriver()
    op = Op(artifact(routes=only(*arguments)), driver)
    offsets = [(0, 0), (64, 2), (128, 16), (0, 18)]
    for a, out in offsets:
        op(**problem(a=tensor(A + a, (4, 16)), out=tensor(OUT + out, (4, 24))))
    assert [view.address - A for view in driver.views] == [32, 160]
    for launch, (a, out) in zip(driver.launches, offsets, strict=True):
        distance, flag = (int.from_bytes(each, "little") for each in launch.arguments[1:])
        assert (distance, flag) == (OUT + out - A - a, out % 16 == 0)
        assert any(launch.arguments[0]) == flag


def test_a_remembered_route_respects_any_use_of_an_address():
    below = Requirement(("le", "out.address", "a.address"), "")
    driver = RecordingDriver()
    op = Op(artifact(routes=(replace(WIDE, requirements=(below,), cost=0), NARROW)), driver)
    for address in (4096, OUT):
        op(**problem(out=tensor(address, (4, 24))))
    assert [each.symbol for each in driver.launches] == ["wide", "narrow"]
