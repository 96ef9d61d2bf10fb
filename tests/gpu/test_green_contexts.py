"""Part of a card: exact results from kernels that fit it, through both loaders."""

import ctypes
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import pytest

import kcc
from kcc.export import export_c
from kcc.loading import find_artifacts
from kcc.runtime.cuda import CudaFunction
from tests.support.export.building import C99, run
from tests.support.gpu import exact, integers
from tests.support.specs import dense

pytestmark = pytest.mark.gpu

N, K, ROWS = 1024, 8192, (1, 16, 64, 512, 4096)
SHAPE = {"m": [1, ROWS[-1]], "n": N, "k": K}
UNASKED = dense("h100", out="f32", shape=SHAPE)
PERSISTENT = dense("h100", out="f32", shape=SHAPE, tile=[128, 256, 64], cluster=[1, 1])
CLUSTERED = dense(
    "h100", out="f32", shape=SHAPE, tile=[64, 64, 128], split_k=8, reduction="cluster"
)
BORROWING = dense("h100", out="f32", shape=SHAPE, tile=[128, 128, 64], split_k=2)

NON_BLOCKING = DEFAULT_STREAM = IGNORE_COSCHEDULING = 1
SPLITS = {
    "8 SMs": {"units": 8},
    "32 SMs": {"units": 32},
    "the remainder": {"units": 120, "takes_remainder": True},
    "8 scattered SMs": {"units": 8, "flags": IGNORE_COSCHEDULING},
}
WAYS = ["its stream", "current, with its stream", "current, with the default stream"]

# `op`'s signature, for an export.
C_CALLER = """
static kcc_green_handle *handle;
static kcc_error error;
const char *multiply(void *a, void *b, void *out, int64_t m, int64_t n, int64_t k, void *stream) {
    kcc_green_arguments_ENTRY call = {
        kcc_matrix(a, m, k), kcc_matrix(b, n, k), kcc_matrix(out, m, n), 0, 0};
    if (!handle && kcc_green_open(&handle, 0, &error)) return error.message;
    return kcc_green_launch_ENTRY(handle, &call, stream, &error) ? error.message : "";
}
"""


class Green(NamedTuple):
    units: int
    context: object
    stream: int


def call(name, *arguments):
    driver = pytest.importorskip("cuda.bindings.driver")
    status, *results = getattr(driver, name)(*arguments)
    assert status == 0, (name, status)
    return results[0] if len(results) == 1 else results


@contextmanager
def green_context(units, flags=0, takes_remainder=False):
    """Each is destroyed, so later ones may be given the same handles."""
    kind = pytest.importorskip("cuda.bindings.driver").CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    device = call("cuDeviceGet", 0)
    whole = call("cuDeviceGetDevResource", device, kind)
    (group,), _, remainder = call("cuDevSmResourceSplitByCount", 1, whole, flags, units)
    part = remainder if takes_remainder else group
    description = call("cuDevResourceGenerateDesc", [part], 1)
    green = call("cuGreenCtxCreate", description, device, DEFAULT_STREAM)
    stream = call("cuGreenCtxStreamCreate", green, NON_BLOCKING, 0)
    try:
        yield Green(part.sm.smCount, call("cuCtxFromGreenCtx", green), int(stream))
    finally:
        call("cuStreamDestroy", stream)
        call("cuGreenCtxDestroy", green)


@contextmanager
def working_in(green, way):
    """Gives the stream to launch on, and at the end waits for that stream alone."""
    with ExitStack() as stack:
        if way.startswith("current"):
            call("cuCtxPushCurrent", green.context)
            stack.callback(call, "cuCtxPopCurrent")
        stream = 0 if way.endswith("default stream") else green.stream
        yield stream
        call("cuStreamSynchronize", stream)


@pytest.fixture(scope="module")
def operands(torch):
    torch.manual_seed(0)
    a, b = integers(torch, ROWS[-1], K), integers(torch, N, K)
    return a, b, exact(a, b, torch.empty(0))


def blanks(torch, *rows):
    outs = [torch.full((m, N), torch.nan, device="cuda") for m in rows]
    torch.cuda.synchronize()
    return outs


@pytest.fixture(scope="module")
def loaders(tmp_path_factory):
    @cache
    def exported():
        folder, (artifact,) = (
            tmp_path_factory.mktemp("export"),
            find_artifacts(kcc.compile(UNASKED)),
        )
        header, source = export_c([artifact], folder, "kcc_green")
        text, library = C_CALLER.replace("ENTRY", artifact.manifest.name), folder / "caller.so"
        flags = "-shared", "-fPIC", "-include", header, "-o", library
        run(*C99, *flags, source, "-xc", "-", "-ldl", text=text)
        multiply = ctypes.CDLL(library).multiply
        multiply.argtypes, multiply.restype = [ctypes.c_int64] * 7, ctypes.c_char_p
        return multiply

    def from_c(a, b, out, stream):
        assert exported()(a.data_ptr(), b.data_ptr(), out.data_ptr(), len(a), N, K, stream) == b""

    return {"Python": kcc.load(kcc.compile(UNASKED)), "C": from_c}


@pytest.mark.parametrize("loader", ["Python", "C"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("split", SPLITS)
def test_every_size_is_exact(torch, operands, loaders, split, way, loader):
    (a, b, expected), outs = operands, blanks(torch, *ROWS)
    with green_context(**SPLITS[split]) as green, working_in(green, way) as stream:
        for out in outs:
            loaders[loader](a[: len(out)], b, out, stream=stream)
    assert [len(out) for out in outs if not torch.equal(out, expected[: len(out)])] == []


@pytest.mark.parametrize("way", WAYS)
def test_a_persistent_grid_has_a_workgroup_for_each_sm(torch, operands, monkeypatch, way):
    grids, prepare = [], CudaFunction.prepare
    monkeypatch.setattr(CudaFunction, "prepare", lambda *it: grids.append(it[1]) or prepare(*it))
    (a, b, expected), (out,) = operands, blanks(torch, ROWS[-1])
    with green_context(32) as green, working_in(green, way) as stream:
        kcc.load(kcc.compile(PERSISTENT))(a, b, out, stream=stream)
    assert grids == [(green.units, 1, 1)]
    assert torch.equal(out, expected)


@pytest.mark.parametrize("way", WAYS)
def test_a_cluster_that_cannot_fit_is_refused(torch, operands, way):
    (a, b, _), (out,) = operands, blanks(torch, 64)
    op = kcc.load(kcc.compile(CLUSTERED))
    op(a[:64], b, out)
    torch.cuda.synchronize()
    with (
        green_context(4, IGNORE_COSCHEDULING) as green,
        working_in(green, way) as stream,
        pytest.raises(kcc.LaunchError, match=f"green context has {green.units} SMs"),
    ):
        op(a[:64], b, out, stream=stream)


@pytest.mark.parametrize("way", WAYS)
def test_a_workspace_is_borrowed_in_the_contexts_own_order(torch, operands, way):
    (a, b, expected), (out,) = operands, blanks(torch, 512)
    with green_context(16) as green, working_in(green, way) as stream:
        # 1 is the default stream under another name, so torch's allocator is not used.
        kcc.load(kcc.compile(BORROWING))(a[:512], b, out, stream=stream or 1)
    assert torch.equal(out, expected[:512])


@pytest.mark.parametrize("loader", ["Python", "C"])
@pytest.mark.parametrize("is_green", [False, True])
def test_asking_about_a_stream_does_not_spoil_its_capture(
    torch, operands, loaders, loader, is_green
):
    (a, b, expected), (out,) = operands, blanks(torch, 3 + is_green)
    with green_context(8, IGNORE_COSCHEDULING) as green:
        stream = torch.cuda.ExternalStream(green.stream) if is_green else torch.cuda.Stream()
        mode = pytest.importorskip("cuda.bindings.driver").CUstreamCaptureMode(0)  # Global.
        call("cuStreamBeginCapture", stream.cuda_stream, mode)
        try:
            loaders[loader](a[: len(out)], b, out, stream=stream.cuda_stream)
        finally:
            graph = call("cuStreamEndCapture", stream.cuda_stream)
        runnable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphLaunch", runnable, stream.cuda_stream)
        stream.synchronize()
        call("cuGraphExecDestroy", runnable)
        call("cuGraphDestroy", graph)
    assert torch.equal(out, expected[: len(out)])
