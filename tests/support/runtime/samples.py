"""A made-up artifact, a driver that records launches, and tensors that are only numbers."""

import struct
from dataclasses import replace
from math import prod
from types import SimpleNamespace

from kcc.manifest import (
    Kernel,
    Launch,
    Manifest,
    Requirement,
    Resources,
    Route,
    Scalar,
    Size,
    TensorMap,
    TensorRule,
)
from kcc.runtime import elf
from kcc.runtime.artifact import Artifact
from kcc.runtime.driver import Tensor
from kcc.runtime.op import Op

A, B, OUT = 0x1_0000_0000, 0x2_0000_0000, 0x3_0000_0000
GREEN_STREAM = 77
"""The stand-in driver's."""


def bare_elf():
    names = b"\0.shstrtab\0".ljust(16, b"\0")
    ident = (elf.MAGIC + b"\2\1\1").ljust(16, b"\0")
    header = elf.HEADER.pack(ident, elf.ET_DYN, elf.EM_AMDGPU, 1, 0, 0, 80, 0, 64, 0, 0, 64, 2, 1)
    table = elf.SECTION_HEADER.pack(1, elf.SHT_STRTAB, 0, 0, 64, len(names), 0, 0, 1, 0)
    return header + names + bytes(64) + table


def kernel(symbol, **changes):
    plain = Kernel(symbol, {"tile": [128, 128, 64]}, 256, 1, 1024, False, Resources(9, 0, 0, 0), ())
    return replace(plain, **changes)


def rule(name, shape, dtype="bf16", alignment_bytes=16, written=False, packing=(), **more):
    return TensorRule(name, dtype, shape, alignment_bytes, written, packing, **more)


SCALARS = (
    Scalar(8, "a.address"),
    Scalar(8, "a.stride0"),
    Scalar(8, "out.address"),
    Scalar(4, "m"),
)
MAP_OF_A = TensorMap(("le", 2, "m"), 2, "a.address", ("k", "m"), ("a.stride0",), (64, 128), 128)
TENSORS = (
    rule("a", ("m", "k")),
    rule("b", ("n", "k")),
    rule("out", ("m", "n"), alignment_bytes=2, written=True),
)
NARROW = Route((), "m", (Launch("narrow", ("m", "units", 1), SCALARS),))
WIDE = Route(
    (Requirement(("eq", ("mod", "out.address", 16), 0), "out must be aligned"),),
    100,
    (Launch("wide", ("resident", 1, 1), SCALARS),),
)


def manifest(**changes):
    """`narrow` is cheapest up to 100 rows. `wide` needs an aligned `out`."""
    plain = Manifest(
        name="qkv",
        target="sm_90a",
        spec={"a": {"dtype": "bf16"}, "shape": {"m": [1, 4096], "n": None}},
        toolchain={"llvmlite": "0.50.0"},
        sizes=(
            Size("m", "a.shape0", 1, 4096, 1),
            Size("n", "b.shape0", 1, 2**20, 1),
            Size("k", "a.shape1", 8, 2**20, 8),
        ),
        tensors=TENSORS,
        kernels=(kernel("narrow"), kernel("wide")),
        routes=(NARROW, WIDE),
    )
    return replace(plain, **changes)


def cluster_routes(*sizes):
    """For `manifest`: a kernel for each cluster size, the largest cheapest. Grids show the SMs."""
    launches = [Launch(f"cluster{size}", ("resident", "units", 1), SCALARS) for size in sizes]
    return {
        "kernels": tuple(kernel(f"cluster{size}", cluster_size=size) for size in sizes),
        "routes": tuple(Route((), -size, (it,)) for size, it in zip(sizes, launches, strict=True)),
    }


def layer_routes(*sizes):
    """For `manifest`: expert layers that differ only in their second matmul's cluster."""
    seconds = cluster_routes(*sizes)
    first, combine = (Launch(name, ("resident", "units", 1), SCALARS) for name in ("first", "sum"))
    routes = (
        replace(each, launches=(first, *each.launches, combine), second_matmul=1)
        for each in seconds["routes"]
    )
    kernels = kernel("first"), *seconds["kernels"], kernel("sum")
    return {"kernels": kernels, "routes": tuple(routes)}


def artifact(**changes):
    return Artifact(bare_elf(), manifest(**changes), "")


def tensor(address, shape, strides_bytes=None, dtype="bfloat16", device=0, writable=True):
    row_major = tuple(2 * prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Tensor(address, shape, strides_bytes or row_major, dtype, device, writable, None)


def problem(m=4, n=24, k=16, make=tensor, **changes):
    return {"a": make(A, (m, k)), "b": make(B, (n, k)), "out": make(OUT, (m, n)), **changes}


def scalars(arguments):
    return struct.unpack("<QQQi", b"".join(arguments[:4]))


class RecordingDriver:
    """Its arrays are `Tensor`s already. It is also its own device."""

    units = 7

    def __init__(self, target="sm_90a", resident=None):
        self.target = target
        self.resident = {"narrow": 14, "wide": 6, **(resident or {})}
        self.launches, self.views = [], []

    def describe(self, name, array):
        return array

    def device(self, ordinal):
        return self

    def load(self, artifact):
        return {each.symbol: self._function(each.symbol) for each in artifact.manifest.kernels}

    def tensor_map_encoder(self, view):
        return lambda address: self.views.append(view._replace(address=address)) or b"T" * 128

    def allocate(self, size_bytes, stream):
        return 2**40

    def free(self, address, stream):
        pass

    def _function(self, symbol):
        def prepare(grid, arguments, tensors):
            launch = {"symbol": symbol, "grid": [*grid], "arguments": arguments, "tensors": tensors}
            return lambda stream: self.launches.append(SimpleNamespace(stream=stream, **launch))

        return SimpleNamespace(resident_workgroups=self.resident.get(symbol, 1), prepare=prepare)


def launches_of(arguments, driver=None, **changes):
    driver = driver or RecordingDriver()
    Op(artifact(**changes), driver)(**arguments)
    return driver.launches
