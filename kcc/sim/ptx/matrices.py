"""Operands in shared memory, as wgmma and tcgen05 find them through a matrix descriptor.

Both take 32 bytes of each row, and their descriptors agree on all the fields that are read here.
"""

from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kcc.sim.arrays import Bytes
from kcc.sim.footprint import Footprint
from kcc.sim.order import Access, Integers
from kcc.sim.ptx.registers import TYPES
from kcc.sim.ptx.warp import RESERVED_SHARED_BYTES, Values, Warp, Workgroup
from kcc.sim.shared_memory import Origins
from kcc.sim.tensor_map import CHUNK_BYTES, swizzle

Floats = NDArray[np.float64]
"""In f32, BLAS would round a row of a product by where it lies in the matrix."""

INTEGER_WIDTHS = 8, 16, 24, *range(32, 257, 16)
"""The N of a product of integers, in the PTX ISA's tables of shapes for both instructions."""

_SWIZZLES_BYTES = 0, 128, 64, 32  # by a descriptor's top two bits
_BASE_OFFSET = 7 << 49
_PADDED_BYTES = 8  # sixteen values fill half of each chunk


def locate(warp: Warp, descriptor: int, rows: range, transposed: bool = False) -> Integers:
    """The chunks of these rows, in the order of a matrix [rows, k], or else [k, rows]."""
    return footprint(warp, descriptor, rows, transposed).addresses


def footprint(warp: Warp, descriptor: int, rows: range, transposed: bool) -> Footprint:
    if not is_simulated(descriptor):
        raise warp.hazard("cannot simulate a swizzled matrix descriptor that has a base offset")
    return chunks(descriptor, rows.start, len(rows), transposed)


def is_simulated(descriptor: int) -> bool:
    return not (descriptor & _BASE_OFFSET and descriptor >> 62)


@lru_cache(maxsize=4096)
def chunks(descriptor: int, first: int, rows: int, transposed: bool) -> Footprint:
    """The canonical layouts of CUTLASS's `make_gmma_desc` and `make_umma_desc`."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    swizzle_bytes = _SWIZZLES_BYTES[descriptor >> 62]
    pitch = swizzle_bytes or CHUNK_BYTES
    if transposed:
        k = np.arange(16)[:, None]
        across, within = divmod(np.arange(first, first + rows, 8) * 2, pitch)
        row_step, k_step = (leading, stride) if swizzle_bytes else (stride, leading)
        offsets = within + across * row_step + k % 8 * pitch + k // 8 * k_step
    else:
        row = np.arange(first, first + rows)[:, None]
        k_step = CHUNK_BYTES if swizzle_bytes else leading
        offsets = row % 8 * pitch + row // 8 * stride + np.arange(2) * k_step
    addresses = swizzle(start + offsets.ravel(), swizzle_bytes) - RESERVED_SHARED_BYTES
    return Footprint(addresses, CHUNK_BYTES)


@cache
def _to_float(kind: str) -> Floats:
    if kind.endswith("e2m1"):  # two in a byte, the low one first
        values = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
        return np.stack([np.tile(values, 16), values.repeat(16)], axis=1)
    size = TYPES[kind].itemsize
    return np.arange(256**size, dtype=f"u{size}").view(TYPES[kind]).astype(np.float64)


def decode(data: Values, kind: str) -> Floats:
    table = _to_float(kind)
    codes: Values = data.view(np.uint8 if len(table) == 256 else np.uint16)
    return table.take(codes, axis=0, mode="clip")  # No code is out of range, so none is checked.


def multiply(a: Floats, b: Floats) -> Values:
    product: Values = a.dot(b.T)
    return product


def sum_type(kind: str) -> np.dtype[Any]:
    """For operands of that kind. Sums of integers wrap round, since saturation is not simulated."""
    return TYPES["s32" if kind in ("s8", "u8") else "f32"]


def read(
    warp: Warp,
    owner: Workgroup,
    descriptor: int,
    rows: range,
    kind: str,
    transposed: bool,
    access: Access,
) -> tuple[Floats, Origins | None]:
    """A matrix [rows, k], and where any undefined data in each row came from."""
    data, origins = owner.shared.read(footprint(warp, descriptor, rows, transposed), access)
    values = _decode_once(data.tobytes(), kind, len(rows), transposed)
    if origins is None:
        return values, None
    origins = origins[:, :_PADDED_BYTES] if kind == "padded e2m1" else origins
    return values, origins_of_rows(origins, len(rows), transposed)


def origins_of_rows(origins: Origins, rows: int, transposed: bool) -> Origins:
    """Given that of each byte, in the order of `chunks`."""
    shape = (16, rows, 2) if transposed else (1, rows, -1)
    return np.asarray(origins.reshape(shape).max(axis=(0, 2)))


@lru_cache(maxsize=256)
def _decode_once(data: bytes, kind: str, rows: int, transposed: bool) -> Floats:
    """All of a workgroup's warps read the same B, hence the cache."""
    return from_chunks(
        np.frombuffer(data, np.uint8).reshape(-1, CHUNK_BYTES), kind, rows, transposed
    )


def from_chunks(data: Bytes, kind: str, rows: int, transposed: bool) -> Floats:
    values = decode(data[:, :_PADDED_BYTES] if kind == "padded e2m1" else data, kind)
    return values.reshape(16, -1).T if transposed else values.reshape(rows, -1)
