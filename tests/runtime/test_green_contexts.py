"""Part of a card, in the stand-in driver. Each launch's grid is (resident, units, 1)."""

import ctypes
from dataclasses import replace

import pytest

from kcc.errors import LaunchError
from kcc.runtime.cuda import CudaDriver
from tests.support.export.building import compile_stand_in
from tests.support.runtime.samples import GREEN_STREAM, cluster_routes, layer_routes

pytestmark = pytest.mark.parametrize("gpu", ["cuda"], indirect=True)

WHOLE = ("cluster8", "480,132,1")
PLAIN_STREAM = 99


@pytest.fixture
def op(gpu):
    gpu.set(green_is_current=False, green_units=12, green_cluster=2)
    return gpu.op(**cluster_routes(1, 2, 8))


def launched(gpu):
    return [(launch.symbol, launch.grid) for launch in gpu.calls("launch")]


@pytest.mark.parametrize(
    ("is_current", "stream"), [(False, GREEN_STREAM), (True, GREEN_STREAM), (True, 0), (True, 1)]
)
@pytest.mark.parametrize(
    ("units", "largest", "expected"),
    [
        (32, 8, ("cluster8", "32,32,1")),
        (13, 2, ("cluster2", "12,13,1")),
        (6, 1, ("cluster1", "12,6,1")),
    ],
)
def test_the_kernel_and_its_grid_fit_the_context(
    gpu, op, is_current, stream, units, largest, expected
):
    gpu.set(green_is_current=is_current, green_units=units, green_cluster=largest)
    op(**gpu.problem(), stream=stream)
    op(**gpu.problem(), stream=PLAIN_STREAM)
    assert launched(gpu) == [expected, WHOLE]
    assert len(gpu.calls("confined")) == 1


def test_a_thread_with_no_context_may_use_a_green_stream(gpu, op):
    gpu.library.test_set_current(-1)
    op(**gpu.problem(), stream=GREEN_STREAM)
    assert launched(gpu) == [("cluster2", "12,12,1")]
    assert gpu.library.test_current() == -1


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("noticed_by", ["a misfit", "another call"])
def test_a_repeated_launch_follows_the_current_context(gpu, op, is_bound, noticed_by):
    problem = gpu.problem()
    launch = op.bind(**problem) if is_bound else lambda: op(**problem)
    launch()
    expected = ("cluster2", "12,12,1")
    if noticed_by == "another call":
        gpu.set(green_cluster=8)
        gpu.op().bind(**problem, stream=GREEN_STREAM)
        expected = ("cluster8", "8,12,1")
    for is_current in True, False, True:
        gpu.set(green_is_current=is_current)
        launch()
    assert launched(gpu) == [WHOLE, expected, WHOLE, expected]
    assert len(gpu.calls("confined")) == 2


def test_a_repeated_launch_asks_the_driver_nothing(gpu, op):
    def questions_of_repeating(stream):
        problem = gpu.problem()
        launch = op.bind(**problem, stream=stream)
        op(**problem, stream=stream)
        before = gpu.library.test_questions()
        launch()
        op(**problem, stream=stream)
        return gpu.library.test_questions() - before

    streams = 0, PLAIN_STREAM, GREEN_STREAM, PLAIN_STREAM, 0
    # Only a default stream can change its context, and only where there is a green one.
    assert [*map(questions_of_repeating, streams)] == [0, 0, 0, 0, 2]


def test_a_handle_may_come_back_as_another_stream(gpu, op):
    gpu.set(green_cluster=8)
    op(**gpu.problem(), stream=GREEN_STREAM)
    gpu.set(green_cluster=1)  # As many SMs, but the remembered cluster is refused.
    op(**gpu.problem(), stream=GREEN_STREAM)
    gpu.set(green_units=0)  # A plain stream, which any new call notices for all.
    op(**gpu.problem(m=5), stream=GREEN_STREAM)
    op(**gpu.problem(), stream=GREEN_STREAM)
    assert launched(gpu) == [("cluster8", "8,12,1"), ("cluster1", "24,12,1"), WHOLE, WHOLE]


def test_a_known_call_is_not_planned_for_a_context_that_has_gone(gpu, op):
    launch = op.bind(**gpu.problem())
    gpu.set(green_is_current=True)
    op(**gpu.problem(m=5))
    gpu.set(green_units=4)  # Another context, with the same handle.
    launch()
    assert launched(gpu)[-1] == ("cluster2", "4,4,1")


def test_another_devices_green_context_is_ignored(gpu, op):
    gpu.set(green_is_current=True)
    for device in 1, 0, 1, 1:
        op(**gpu.problem(device))
    assert [each.grid for each in gpu.calls("launch")] == ["480,78,1", "12,12,1", *["480,78,1"] * 2]


def test_a_workspace_is_borrowed_in_the_green_contexts_own_order(gpu, op):
    routes = tuple(replace(each, workspace_bytes=64) for each in op.artifact.manifest.routes)
    gpu.set(green_is_current=True)
    gpu.op(**cluster_routes(1, 2, 8) | {"routes": routes})(**gpu.problem(), stream=1)
    assert (len(gpu.calls("allocate")), len(gpu.calls("confined"))) == (1, 2)


@pytest.mark.parametrize("stream", [GREEN_STREAM, 0])
def test_with_only_large_clusters_nothing_leaves_the_context(gpu, op, stream):
    op = gpu.op(**cluster_routes(4, 8))
    op(**gpu.problem())
    gpu.set(green_is_current=stream == 0)
    with pytest.raises(LaunchError, match=r"green context has 12 SMs, .* forces no cluster"):
        op(**gpu.problem(), stream=stream)
    assert launched(gpu) == [WHOLE]


def test_a_route_is_passed_over_if_only_its_second_matmul_does_not_fit(gpu, op):
    gpu.op(**layer_routes(2, 8))(**gpu.problem(), stream=GREEN_STREAM)
    expected = [(symbol, "24,12,1") for symbol in ("first", "cluster2", "sum")]
    assert launched(gpu) == expected
    with pytest.raises(LaunchError, match=r"must fit on the device.* green context has 12 SMs"):
        gpu.op(**layer_routes(4, 8))(**gpu.problem(), stream=GREEN_STREAM)
    assert launched(gpu) == expected


def test_a_layer_starts_again_if_a_remembered_second_matmul_is_refused(gpu, op):
    """Only the last launch writes `out`, so the first matmul may run twice."""
    launch = gpu.op(**layer_routes(2, 8)).bind(**gpu.problem())
    gpu.set(green_is_current=True)
    launch()
    assert [symbol for symbol, _ in launched(gpu)] == ["first", "first", "cluster2", "sum"]


def test_a_driver_from_before_green_contexts_serves(gpu, tmp_path):
    library = ctypes.CDLL(compile_stand_in(tmp_path / "old.so", "-DBEFORE_GREEN_CONTEXTS"))
    library.test_journal.restype = ctypes.c_char_p
    gpu.library, gpu.driver = library, CudaDriver(library)
    gpu.op(**cluster_routes(1, 8))(**gpu.problem())
    assert launched(gpu) == [WHOLE]
