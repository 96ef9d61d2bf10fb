"""Narrow weights as `wgmma`'s first operand, which may be in registers: what each lane reads.

A lane holds two of a band's 16 rows. A step's values of a row make eight registers, of which it
needs numbers q and q + 4, where q is the lane's place in its quad.

Usually a register's codes are two bytes, which the lane reads by themselves. For 4-bit weights
beside 16-bit activations they are one byte. With those as stored, it reads whole chunks for a
quarter of their bytes. Once they are packed, its bytes of 8 steps make up one chunk, and the two
nibbles of each byte lie 16 bits apart, as the halves of a register do.
"""

from functools import cache

from kcc.ir import Index, Type, Value
from kcc.ir.types import F32, I16, I32, words
from kcc.lower.kernel import Context, Place, Ring
from kcc.lower.kernel.trip_scales import TripScales
from kcc.lower.layouts import CHUNK_BYTES
from kcc.lower.layouts.packing import PACKED_RUN_BYTES, QUAD
from kcc.lower.matrix.widening import Widener


class Weights:
    """Those of one stage."""

    def __init__(self, context: Context, ring: Ring, place: Place, first_row: Index) -> None:
        self._build, self._stream = context.build, context.plan.streams[1]
        self._start = place.stage * self._stream.stage_bytes + self._stream.start_bytes
        self._row, self._quad_lane = context.lane // QUAD + first_row, context.lane % QUAD
        self._read, self._shifted = cache(self._read_now), cache(lambda word: word >> 4)
        self._widener = Widener(context)
        scales = TripScales(context, "by widening", context.tiling.footprint)
        self._group = self._widener.groups(scales, scales.read(ring, place))

    def fragment(self, row: int, depth: int) -> Value:
        """The operand for the band that starts at `row`, and the step that starts at `depth`."""
        places = ((row + down, depth, register) for register in (0, QUAD) for down in (0, 8))
        # Pinned, since these registers must be written before the fence that precedes their use.
        registers = (self._register(*place).view(F32) for place in places)
        return self._build.vector(
            [self._build.value("pin.value", each).view(I32) for each in registers]
        )

    def _register(self, row: int, depth: int, register: int) -> Value:
        """This lane's, of the four from that one on."""
        operand, group = self._stream.operand, self._group(row, depth)
        first_byte = operand.bytes_of(depth)
        if operand.multiplied.dtype.bits == 4 * operand.dtype.bits:
            return self._widener.pair(self._nibbles(row, first_byte + register), 0, 16, group)
        return self._widener.words(self._read(row, first_byte + 2 * register, I16, 2), group)[0]

    def _nibbles(self, row: int, byte: int) -> Value:
        """This lane's byte of the four from `byte` on, with a nibble at the bottom of each half."""
        chunk = words(CHUNK_BYTES)
        if self._stream.operand.packed:
            run, within = divmod(byte, PACKED_RUN_BYTES)
            word, position = divmod(within // QUAD, 4)
            return self._read(row, run * PACKED_RUN_BYTES, chunk, CHUNK_BYTES)[word] >> 4 * position
        source = self._read(row, byte - byte % CHUNK_BYTES, chunk, 0)[byte % CHUNK_BYTES // 4]
        # Byte 0 comes from the word, and byte 2 from the word shifted by a nibble.
        selector = self._quad_lane * 0x101 + 0x400
        return self._build.value("permute", source, self._shifted(source), selector)

    def _read_now(self, row: int, byte: int, type: Type, lane_step_bytes: int) -> Value:
        tile = self._stream.tile
        panel, within = divmod(byte, tile.panel_width_bytes)
        own = self._quad_lane * lane_step_bytes if lane_step_bytes else 0
        if type == I16 and tile.swizzle_bytes:  # Many small reads, so one swizzle serves them all.
            inside = within % CHUNK_BYTES
            address = self._start + (tile.offset(self._row, own) ^ within - inside) + inside
        else:
            address = self._start + tile.offset(self._row, own + within)
        address += panel * tile.panel_bytes + row * tile.pitch_bytes
        return self._build.value("shared.load", address, result=type)
