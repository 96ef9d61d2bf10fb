"""The CUDA and HIP drivers, against a C library that records what it is asked."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kcc.errors import LaunchError
from kcc.manifest import Launch, Route
from kcc.runtime.cuda import CudaFunction, CUlaunchAttribute, CUlaunchConfig, _pack_config
from tests.support.runtime.samples import MAP_OF_A, OUT, SCALARS, A, kernel

cuda_only = pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
MAPPED = {
    "kernels": (kernel("mapped", cluster_size=2, dynamic_shared_bytes=200_000, starts_early=True),),
    "routes": (Route((), 0, (Launch("mapped", ("resident", 1, 1), (*SCALARS, MAP_OF_A)),)),),
}


def test_a_launch_arrives_as_the_manifest_says(gpu):
    launch = gpu.op().bind(**gpu.problem(), stream=2**47 + 5)
    gc.collect()
    _litter = [ctypes.create_string_buffer(b"x" * 639) for _ in range(100)]
    launch()
    (found,) = gpu.calls("launch")
    assert vars(found) == {
        "device": "0",
        "symbol": "narrow",
        "grid": "4,132,1",
        "block": "256,1,1",
        "shared": "1024",
        "stream": str(2**47 + 5),
        "attribute": "0,0",
        "map": "",
        "a": str(A),
        "pitch": "32",
        "out": str(OUT),
        "m": "4",
    }


def test_a_packed_launch_configuration_is_the_structure():
    attribute, leading = CUlaunchAttribute(), (*range(1, 8), 2**47 + 5)
    wanted = CUlaunchConfig(*leading, ctypes.pointer(attribute), 9)
    assert _pack_config(*leading, ctypes.addressof(attribute), 9) == bytes(wanted)


def test_residency_is_that_of_each_device(gpu):
    op = gpu.op()
    for device in (0, 1):
        op(**gpu.problem(device, m=200))
    assert [launch.grid for launch in gpu.calls("launch")] == ["264,1,1", "156,1,1"]


@cuda_only
def test_clusters_tensor_maps_and_early_starts(gpu):
    gpu.op(**MAPPED)(**gpu.problem())
    (setting,), (launch,) = gpu.calls("set"), gpu.calls("launch")
    assert (setting.attribute, setting.value) == ("8", "200000")
    assert (launch.grid, launch.shared, launch.attribute) == ("120,1,1", "200000", "6,1")
    assert launch.map == f"1;{A};16,4;32;64,128;1,1;0;3;3;0"


@cuda_only
@pytest.mark.parametrize(("size", "allowed"), [(8, []), (16, ["1"])])
def test_only_a_large_cluster_is_declared_non_portable(gpu, size, allowed):
    gpu.op(**{**MAPPED, "kernels": (kernel("mapped", cluster_size=size),)})(**gpu.problem())
    assert [each.value for each in gpu.calls("set") if each.attribute == "14"] == allowed


@cuda_only
def test_a_tensor_map_of_4_bit_values(gpu):
    launch = Launch("mapped", (2, 1, 1), (*SCALARS, replace(MAP_OF_A, element_bytes=0)))
    gpu.op(**{**MAPPED, "routes": (Route((), 0, (launch,)),)})(**gpu.problem())
    assert gpu.calls("launch")[0].map.startswith(f"14;{A};16,4;")


@cuda_only
@pytest.mark.parametrize(("line_bytes", "promotion"), [(32, "3"), (128, "2")])
def test_a_tensor_map_fetches_ahead_only_where_it_says(gpu, line_bytes, promotion):
    fetches_ahead = ("eq", ("mod", "a.stride0", line_bytes), 0)
    launch = Launch("mapped", (2, 1, 1), (*SCALARS, replace(MAP_OF_A, fetches_ahead=fetches_ahead)))
    gpu.op(**{**MAPPED, "routes": (Route((), 0, (launch,)),)})(**gpu.problem())
    assert gpu.calls("launch")[0].map.split(";")[-2] == promotion


@cuda_only
def test_a_tensor_map_moves_with_its_tensor(gpu):
    op = gpu.op(**MAPPED)
    launches = [op.bind(**gpu.problem(a=gpu.torch.Tensor(at, (4, 16)))) for at in (A, 2**47)]
    for launch in launches:
        launch()
    assert [each.map.split(";")[1] for each in gpu.calls("launch")] == [str(A), str(2**47)]


@cuda_only
def test_a_first_call_is_prepared_once(gpu, monkeypatch):
    prepared, prepare = [], CudaFunction.prepare
    monkeypatch.setattr(CudaFunction, "prepare", lambda *it: prepared.append(it) or prepare(*it))
    op = gpu.op()
    for _ in range(2):
        op(**gpu.problem())
    assert (len(prepared), len(gpu.calls("launch"))) == (1, 2)


@pytest.mark.parametrize("gpu", ["hip"], indirect=True)
def test_hip_has_no_tensor_maps(gpu):
    with pytest.raises(LaunchError, match="gfx942 has no tensor maps"):
        gpu.op(**MAPPED)(**gpu.problem())


@pytest.mark.parametrize("current", [0, 1])
def test_several_devices_and_a_new_thread(gpu, current):
    op = gpu.op()
    gpu.library.test_set_current(current)
    for device in (0, 1, 0):
        op(**gpu.problem(device))
        assert gpu.library.test_current() == current

    def in_new_thread():
        op(**gpu.problem(1))
        gpu.op()(**gpu.problem(0, m=5))
        return gpu.library.test_current()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_new_thread).result() == {"CUDA": -1, "ROCm": 0}[gpu.driver.platform]
    assert [launch.device for launch in gpu.calls("launch")] == ["0", "1", "0", "1", "0"]
    assert [load.device for load in gpu.calls("load")] == ["0", "1"]
    assert gpu.library.test_capture_mode() == 0


def test_threads_that_start_together_load_once(gpu):
    op = gpu.op()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: op(**gpu.problem(m=m)), range(1, 9)))
    assert (len(gpu.calls("load")), len(gpu.calls("launch"))) == (1, 8)


def test_threads_launch_one_binding_on_their_own_streams(gpu):
    function = gpu.driver.device(0).load(gpu.op().artifact)["narrow"]
    run = function.prepare((1, 1, 1), [bytes(8)] * 4, {})
    batches = [[100 * thread + turn % 50 for turn in range(1000)] for thread in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda streams: list(map(run, streams)), batches))
    found = [int(launch.stream) for launch in gpu.calls("launch")]
    assert [[each for each in found if each // 100 == thread] for thread in range(1, 5)] == batches


def test_another_target_is_named_and_nothing_is_loaded(gpu):
    with pytest.raises(LaunchError, match=f"is {gpu.other_target}; .* compiled for {gpu.target}"):
        gpu.op()(**gpu.problem(2))
    assert not gpu.calls("load")


def test_a_refusal_names_the_function_and_restores_the_thread(gpu):
    gpu.library.test_set_current(1)
    with pytest.raises(LaunchError, match=r"Launch\w+ failed with \w+(STAND_IN|StandIn) \(400\)"):
        gpu.op()(**gpu.problem(), stream=13)
    with pytest.raises(LaunchError, match="ModuleLoadData failed"):
        gpu.driver.device(0).load(replace(gpu.op().artifact, image=b"junk"))
    assert (gpu.library.test_current(), gpu.library.test_capture_mode()) == (1, 0)


def test_an_old_library_is_refused(gpu):
    with pytest.raises(LaunchError, match=r"is too old: it has no \w+Init"):
        type(gpu.driver)(ctypes.CDLL("libm.so.6"))
