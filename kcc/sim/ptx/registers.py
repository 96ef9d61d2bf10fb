"""A warp's registers, and the types that their bits may be read as.

A register is known by its index; constants and special registers have one too. It holds the bytes
of its 32 lanes, and each write replaces them. Bytes can be a cache's key, so whatever follows from
a value (a sum, a set of lanes, the places of an access) need be worked out only once.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

WARP_SIZE = 32

TYPES: dict[str, np.dtype[Any]] = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
    for kind, code in (("b", "u"), ("u", "u"), ("s", "i"))
    for bits in (8, 16, 32, 64)
} | {
    "pred": np.dtype(np.bool_),
    "b128": np.dtype("V16"),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "ue8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
STORAGE = {1: TYPES["pred"]} | {bits: TYPES[f"b{bits}"] for bits in (8, 16, 32, 64, 128)}


@cache
def bits_of(kind: str) -> int:
    if kind.endswith("x2"):
        return 2 * bits_of(kind.removesuffix("x2"))
    return 1 if kind == "pred" else TYPES[kind].itemsize * 8


@cache
def splitter(count: int, bits: int) -> struct.Struct:
    """Its `unpack` cuts the bytes of `count` registers apart."""
    return struct.Struct(f"{WARP_SIZE * STORAGE[bits].itemsize}s" * count)


def reader(registers: Sequence[int]) -> Callable[[dict[int, bytes]], tuple[bytes, ...]]:
    """It picks the bytes of these. With fewer than two, `itemgetter` would give no tuple."""
    if len(registers) > 1:
        return itemgetter(*registers)
    return (lambda raw: (raw[registers[0]],)) if registers else lambda raw: ()


class Registers:
    """Indexing gives a register as an unsigned or boolean array."""

    def __init__(self, raw: dict[int, bytes], bits: Sequence[int]) -> None:
        self.raw, self.bits = raw, bits

    def __getitem__(self, register: int) -> Values:
        return np.frombuffer(self.raw[register], STORAGE[self.bits[register]])

    def __setitem__(self, register: int, lanes: Values) -> None:
        self.raw[register] = lanes.astype(STORAGE[self.bits[register]], copy=False).tobytes()

    def stack(self, registers: Sequence[int]) -> Values:
        """A row for each of some registers of one width."""
        joined = b"".join(map(self.raw.__getitem__, registers))
        return np.frombuffer(joined, STORAGE[self.bits[registers[0]]]).reshape(-1, WARP_SIZE)

    def unstack(self, registers: Sequence[int], rows: Values) -> None:
        """The reverse. `rows` may have any type of the registers' width."""
        if len(registers) == 1:
            self.raw[registers[0]] = rows.tobytes()
            return
        parts = splitter(len(registers), self.bits[registers[0]]).unpack(rows.tobytes())
        self.raw.update(zip(registers, parts, strict=True))
