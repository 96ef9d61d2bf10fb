"""NVIDIA's driver API, through ctypes. Names, layouts and values are those of `cuda.h`.

Kernels live in each device's primary context, which PyTorch and CuPy use too, and which its green
contexts share. That context is nearly always current, so frequent calls do not ask: they try, and
if that fails, make it current and try again. They also bypass the prototypes, and pass values that
are already converted.

Clusters, early starts and tensor maps came with compute capability 9.0. The driver is asked for
each only where a manifest has it, and those of earlier targets have none.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import POINTER, Structure, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

from kcc.errors import LaunchError
from kcc.manifest import Kernel
from kcc.runtime import green_contexts
from kcc.runtime.artifact import Artifact
from kcc.runtime.cuda_versions import explain_failed_load
from kcc.runtime.driver import Function, Run, Tensor, TiledView
from kcc.runtime.gpu import SLOT_BYTES, GpuDevice, GpuDriver, kernel_parameters
from kcc.runtime.memo import remember
from kcc.runtime.partitions import MisfitError

CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CUDA_ERROR_INVALID_CLUSTER_SIZE = 912
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CU_TENSOR_MAP_INTERLEAVE_NONE = 0
CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2
CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3
CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0  # Fills with zeros; the alternative is NaN.
DATA_TYPE_OF_BYTES = {0: 14, 1: 0, 2: 1, 4: 2, 8: 4}  # ..._DATA_TYPE_16U4_ALIGN16B, _UINT8, ...
SWIZZLE_OF_BYTES = {0: 0, 32: 1, 64: 2, 128: 3}  # CU_TENSOR_MAP_SWIZZLE_NONE, _32B, ...
PORTABLE_CLUSTER_SIZE = 8

# On Blackwell the driver may set bit 85 of a small view's tensor map, and the card then makes stray
# accesses. Clearing it is NVIDIA's remedy, for Blackwell's layout only (the known issues of driver
# 595.71.05). Later drivers have the fault too (triton-lang/triton, pull request 11011).
_BLACKWELL_MAJORS = (10, 11, 12)
_SMALL_VIEW_BYTES = 128 * 1024
_FAULTY_BYTE, _FAULTY_BIT = divmod(85, 8)

_STREAMS_REMEMBERED, _TILINGS_REMEMBERED = 32, 4096

_MapStorage = c_char * (2 * SLOT_BYTES)
_UNIT_STEPS = array("I", [1] * 5).tobytes()
"""`elementStrides`, up to the greatest rank."""


class CUlaunchAttribute(Structure):
    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class CUlaunchConfig(Structure):
    _fields_ = (
        *((f"{kind}Dim{axis}", c_uint) for kind in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", POINTER(CUlaunchAttribute)),
        ("numAttrs", c_uint),
    )


_pack_config = struct.Struct("7IPPI0P").pack
"""Gives the bytes of a `CUlaunchConfig`, in a fraction of the time that ctypes takes."""
_STARTS_EARLY = CUlaunchAttribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value=(1,))

PROTOTYPES: Mapping[str, Sequence[Any]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (POINTER(c_int), c_void_p, c_int, c_size_t),
    "cuOccupancyMaxActiveClusters": (POINTER(c_int), c_void_p, POINTER(CUlaunchConfig)),
    "cuMemAllocAsync": (POINTER(c_uint64), c_size_t, c_void_p),
    "cuMemFreeAsync": (c_uint64, c_void_p),
    "cuLaunchKernelEx": (c_void_p, c_void_p, c_void_p, c_void_p),
    "cuTensorMapEncodeTiled": (
        *(c_void_p, c_int, c_uint, c_void_p),
        *(c_void_p, c_void_p, c_void_p, c_void_p),
        *(c_int, c_int, c_int, c_int),
    ),
    **green_contexts.PROTOTYPES,
}


class CudaDriver(GpuDriver):
    platform = "CUDA"
    prefix = "cu"
    allocator = ("cuMemAllocAsync", "cuMemFreeAsync")
    prototypes = PROTOTYPES
    optional = green_contexts.PROTOTYPES
    errors: ClassVar = {CUDA_ERROR_INVALID_CLUSTER_SIZE: MisfitError}

    @property
    def version(self) -> int:
        """The latest CUDA that it supports, as in 12020 for 12.2. Asking does not start it."""
        return self.get("cuDriverGetVersion")

    def open_device(self, ordinal: int) -> "CudaDevice":
        return CudaDevice(self, self.get("cuDeviceGet", ordinal))

    def error_name(self, status: int) -> str:
        name = c_char_p()
        self.library.cuGetErrorName(status, ctypes.byref(name))
        return (name.value or b"an unknown error").decode()


class CudaDevice(GpuDevice):
    driver: CudaDriver

    def __init__(self, driver: CudaDriver, handle: int) -> None:
        major, minor, units = (
            driver.get("cuDeviceGetAttribute", attribute, handle)
            for attribute in (
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        # Architecture-specific targets, which run on that one capability, begin with sm_90a.
        super().__init__(driver, f"sm_{major}{minor}{'a' if major >= 9 else ''}", units)
        self._handle, self._is_blackwell = handle, major in _BLACKWELL_MAJORS
        self._encode_tiled = driver.library.cuTensorMapEncodeTiled
        self.partitions = green_contexts.GreenContexts(self, handle)

    @cached_property
    def shared_bytes(self) -> int:
        attribute = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        return self.driver.get("cuDeviceGetAttribute", attribute, self._handle)

    @cached_property
    def _context(self) -> int:
        """Not before it is needed: it takes hundreds of megabytes of the device's memory."""
        return self.driver.get("cuDevicePrimaryCtxRetain", self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.driver.call("cuCtxPopCurrent_v2", c_void_p())

    def serving(self, stream: int) -> AbstractContextManager[None]:
        """In the primary context, a default stream would be another, with all the SMs."""
        return nullcontext() if self.partitions.follows_current(stream) else self.current()

    def load(self, artifact: Artifact) -> dict[str, Function]:
        try:
            return super().load(artifact)
        except LaunchError as error:
            reason = explain_failed_load(artifact.manifest, self.driver.version)
            raise LaunchError(f"{error}{reason}") from None

    def function(self, handle: int, kernel: Kernel) -> "CudaFunction":
        return CudaFunction(self, handle, kernel)

    def tensor_map_encoder(self, view: TiledView) -> Callable[[int], bytes]:
        element_bytes, _, extents, strides_bytes, box, swizzle_bytes, fetches_ahead = view
        try:  # ctypes passes bytes by address, and its own arrays take much longer to make.
            packed = array("Q", extents).tobytes()
            tiling = _tiling(strides_bytes, box, swizzle_bytes, fetches_ahead)
        except OverflowError:
            sizes = f"{list(extents)} by strides of {list(strides_bytes)} in boxes of {list(box)}"
            raise LaunchError(f"a tensor map cannot hold {sizes}") from None
        encode = partial(self._encode, DATA_TYPE_OF_BYTES[element_bytes], len(box), packed, tiling)
        if self._is_blackwell and view.span_bytes < _SMALL_VIEW_BYTES:
            return partial(_encode_and_mend, encode)
        return encode

    def _encode(
        self, data_type: int, rank: int, extents: bytes, tiling: Sequence[object], address: int
    ) -> bytes:
        storage = _MapStorage()
        start = -ctypes.addressof(storage) % SLOT_BYTES
        result = ctypes.byref(storage, start)
        arguments = (result, data_type, rank, c_void_p(address), extents, *tiling)
        if self._encode_tiled(*arguments):
            with self.current():
                self.driver.call("cuTensorMapEncodeTiled", *arguments)
        return storage.raw[start : start + SLOT_BYTES]


def _encode_and_mend(encode: Callable[[int], bytes], address: int) -> bytes:
    encoded = bytearray(encode(address))
    encoded[_FAULTY_BYTE] &= ~(1 << _FAULTY_BIT)
    return bytes(encoded)


@lru_cache(_TILINGS_REMEMBERED)
def _tiling(
    strides_bytes: tuple[int, ...], box: tuple[int, ...], swizzle_bytes: int, fetches_ahead: bool
) -> tuple[object, ...]:
    """The last seven arguments of `cuTensorMapEncodeTiled`, which seldom change with M."""
    return (
        array("Q", strides_bytes).tobytes(),
        array("I", box).tobytes(),
        _UNIT_STEPS,
        CU_TENSOR_MAP_INTERLEAVE_NONE,
        SWIZZLE_OF_BYTES[swizzle_bytes],
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B if fetches_ahead else CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


class CudaFunction:
    def __init__(self, device: CudaDevice, handle: int, kernel: Kernel) -> None:
        self._device, self._handle, self._kernel = device, handle, kernel
        driver, shared_bytes = device.driver, kernel.dynamic_shared_bytes
        opt_in = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuFuncSetAttribute", handle, opt_in, shared_bytes)
        if kernel.cluster_size > PORTABLE_CLUSTER_SIZE:
            opt_in = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            driver.call("cuFuncSetAttribute", handle, opt_in, 1)
        self._parameter = c_void_p.from_param(handle)
        self._block = (c_uint * 4)(kernel.threads, 1, 1, shared_bytes)[:]
        """Its part of a `CUlaunchConfig`, after the grid."""
        self.resident_workgroups = self._count_resident(0, device.units)
        # A launch need not give the cluster's size, since the kernel's code requires one.
        self._attributes = (ctypes.addressof(_STARTS_EARLY), 1) if kernel.starts_early else (0, 0)
        self._launch_kernel = driver.library.cuLaunchKernelEx

    def resident_on(self, stream: int, units: int) -> int:
        """As `resident_workgroups`, for a stream that has only so many SMs."""
        with self._device.serving(stream):
            return self._count_resident(stream, units)

    def prepare(
        self, grid: Sequence[int], arguments: Sequence[bytes], tensors: Mapping[str, Tensor]
    ) -> Run:
        launch_kernel, handle = self._launch_kernel, self._parameter
        parameters = kernel_parameters(arguments)
        configs: dict[int, bytes] = {}  # One for each stream, so threads can launch at once.

        def launch(stream: int) -> None:
            config = configs.get(stream)
            if config is None:
                config = _pack_config(*grid, *self._block, stream, *self._attributes)
                remember(configs, stream, config, _STREAMS_REMEMBERED)
            # The driver refuses to launch in a context that is not the kernel's.
            if launch_kernel(config, handle, parameters, None):
                with self._device.serving(stream):
                    self._device.driver.call("cuLaunchKernelEx", config, handle, parameters, None)

        return launch

    def _count_resident(self, stream: int, units: int) -> int:
        driver, handle, kernel = self._device.driver, self._handle, self._kernel
        if kernel.cluster_size == 1:
            name = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            return units * driver.get(name, handle, kernel.threads, kernel.dynamic_shared_bytes)
        # Only the driver knows which SMs can form a cluster. It counts those of the stream's green
        # context (CUDA's programming guide, "Green Contexts").
        cluster = (kernel.cluster_size, 1, 1)
        attribute = CUlaunchAttribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value=cluster)
        config = CUlaunchConfig(*cluster, *self._block, stream, ctypes.pointer(attribute), 1)
        try:
            return kernel.cluster_size * driver.get("cuOccupancyMaxActiveClusters", handle, config)
        except MisfitError:
            return 0
