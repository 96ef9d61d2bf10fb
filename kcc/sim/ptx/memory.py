"""Loads, stores, atomics, matrix moves and `cp.async`: all that lanes address one by one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from kcc.sim.arrays import Bytes, Integers, Windows, any_nonzero
from kcc.sim.footprint import Footprint, extra_cycles
from kcc.sim.order import ANY_LANE, Access
from kcc.sim.ptx import mbarrier
from kcc.sim.ptx.decoding import Address, Execute, Operands, Table
from kcc.sim.ptx.knowledge import ALL
from kcc.sim.ptx.registers import STORAGE, TYPES, bits_of
from kcc.sim.ptx.warp import (
    EVERY_LANE,
    RANK_SHIFT,
    RESERVED_SHARED_BYTES,
    WARP_SIZE,
    WINDOWS,
    Lanes,
    Undefined,
    Values,
    Warp,
    doubts_of,
    lane_values,
)
from kcc.sim.shared_memory import Origins

TABLE = Table()

# CUDA's programming guide, "Shared Memory": 32 banks of 4 bytes. A wider access is served a half or
# a quarter of the warp at a time.
_BANKS, _CYCLE_BYTES = 32, 128

_SPACE = r"(?:\.(global|shared|param)(?:(?<=shared)::cta)?)?"
_CACHING = r"(?:\.(?:ca|cg|cs|wb|wt|nc|L1::evict_\w+|L1::no_allocate|L2::(?:64|128|256)B))*"
_SHAPE = r"(?:\.v([248]))?\.([bus](?:8|16|32|64)|f32|f64)"


def _addresses(warp: Warp, lanes: Lanes, address: Address, width_bytes: int) -> Integers:
    base = warp.defined_bytes(address.base, lanes, "an address")
    addresses, astray = _check_alignment(base, address.offset, lanes.bits, width_bytes)
    if astray is not None:
        raise warp.hazard(f"an access of {width_bytes} bytes is misaligned: {astray:#x}")
    return addresses


@lru_cache(maxsize=8192)
def _check_alignment(
    base: bytes, offset: int, lanes: int, width_bytes: int
) -> tuple[Integers, int | None]:
    """The addresses, and the first that is misaligned."""
    addresses = lane_values(base, lanes).astype(np.int64) + offset
    excess = addresses & width_bytes - 1
    return addresses, addresses[excess != 0].item(0) if any_nonzero(excess) else None


def _space(warp: Warp, lanes: Lanes, address: Address) -> str:
    """That of a generic access. Lanes that stray into another are then out of bounds."""
    return "shared" if address.of(warp, lanes).item(0) & ~ALL == WINDOWS["shared"] else "global"


def _footprint(warp: Warp, lanes: Lanes, address: Address, width_bytes: int) -> Footprint:
    """Of an access to the warp's own shared memory, whose bank conflicts it counts."""
    base = warp.defined_bytes(address.base, lanes, "an address")
    start = warp.workgroup.rank << RANK_SHIFT | RESERVED_SHARED_BYTES
    footprint, conflicts = _place(base, address.offset, start, lanes.bits, width_bytes)
    if conflicts is None:
        _addresses(warp, lanes, address, width_bytes)  # it raises
    elif conflicts:
        warp.launch.bank_conflicts[warp.line] += conflicts
    return footprint


@lru_cache(maxsize=8192)
def _place(
    base: bytes, offset: int, start: int, lanes: int, width_bytes: int
) -> tuple[Footprint, int | None]:
    """Also return the bank conflicts, or None if an address is misaligned."""
    ids = EVERY_LANE.among(lanes).ids
    bases = lane_values(base, lanes).astype(np.int64)
    offsets = (bases + offset & ALL) - start
    groups = ids // (_CYCLE_BYTES // max(width_bytes, 4))
    is_aligned = not np.count_nonzero(offsets & width_bytes - 1)
    conflicts = extra_cycles(offsets, groups, width_bytes, _BANKS) if is_aligned else None
    return Footprint(offsets, width_bytes), conflicts


def _global_access(warp: Warp, lanes: Lanes) -> Access:
    access = warp.access(lanes)
    warp.require_previous_grid(access.clock)
    return access


def _gather(warp: Warp, lanes: Lanes, registers: Sequence[int], kind: str) -> Values:
    """A row of values for each active lane."""
    if len(set(map(warp.values.bits.__getitem__, registers))) == 1:
        columns = warp.values.stack(registers)
    else:
        columns = np.array([warp.values[register] for register in registers])
    rows = columns.T if lanes.bits == ALL else columns.T[lanes.ids]
    return np.ascontiguousarray(rows, STORAGE[bits_of(kind)])


def _origins(warp: Warp, lanes: Lanes, registers: Sequence[int]) -> Origins | None:
    """Like `_gather`, for where the undefined values came from."""
    if not warp.doubt(registers, lanes.bits):
        return None
    return _origins_in_lanes(lanes.bits, warp.line, *map(warp.undefined.get, registers))


@lru_cache(maxsize=1024)
def _origins_in_lanes(lanes: int, line: int, *doubts: Undefined | None) -> Origins:
    ids = EVERY_LANE.among(lanes).ids
    origins = np.zeros((ids.size, len(doubts)), np.int32)
    for column, doubt in enumerate(doubts):
        if doubt:
            origins[:, column] = (doubt.lanes >> ids & 1) * (doubt.origin or line)
    origins.flags.writeable = False
    return origins


def _scatter(
    warp: Warp, lanes: Lanes, registers: Sequence[int], rows: Values, origins: Origins | None
) -> None:
    """The reverse of `_gather`. `origins` may have several columns for each register."""
    columns = rows.T
    if lanes.bits != ALL:
        columns = np.zeros((len(registers), WARP_SIZE), warp.values[registers[0]].dtype)
        columns[:, lanes.ids] = rows.T
    doubts: Sequence[Undefined | None] = [None] * len(registers)
    if origins is not None:
        doubts = _doubts_in_lanes(origins.tobytes(), lanes.bits, len(registers))
    for register, column, doubt in zip(registers, columns, doubts, strict=True):
        warp.write(register, column, lanes, doubt)


@lru_cache(maxsize=1024)
def _doubts_in_lanes(origins: bytes, lanes: int, registers: int) -> Sequence[Undefined | None]:
    found = np.frombuffer(origins, np.int32).reshape(lanes.bit_count(), registers, -1)
    return doubts_of(found.max(axis=2).T, EVERY_LANE.among(lanes))


def _in_lanes(rows: Bytes, lanes: Lanes) -> bytes:
    """As a register, given a row of bytes for each active lane."""
    if lanes.bits == ALL:
        return rows.tobytes()
    whole = np.zeros((WARP_SIZE, rows.shape[1]), np.uint8)
    whole[lanes.ids] = rows
    return whole.tobytes()


@dataclass(frozen=True, eq=False, slots=True)
class Load:
    """The `Execute` of an `ld`."""

    space: str | None
    address: Address
    width_bytes: int
    registers: tuple[int, ...]
    dtype: np.dtype[Any]
    fills_registers: bool
    """Whether they are no wider than `dtype`."""

    def __call__(self, warp: Warp, lanes: Lanes) -> None:
        address, width_bytes, registers = self.address, self.width_bytes, self.registers
        if (named := self.space or _space(warp, lanes, address)) == "shared":
            footprint = _footprint(warp, lanes, address, width_bytes)
            data, origins = warp.workgroup.shared.read(footprint, warp.access(lanes))
        else:
            addresses, origins = _addresses(warp, lanes, address, width_bytes), None
            if named == "param":
                data = _parameters(warp, addresses, width_bytes)
            else:
                data = warp.launch.memory.load(addresses, width_bytes, _global_access(warp, lanes))
        if origins is not None or not self.fills_registers:
            _scatter(warp, lanes, registers, data.view(self.dtype), origins)
        elif len(registers) == 1:
            warp.write_bytes(registers[0], _in_lanes(data, lanes), lanes.bits)
        elif lanes.bits == ALL:
            warp.values.unstack(registers, data.view(self.dtype).T)
            warp.define(warp.undefined.keys() & registers, ALL)
        else:
            _scatter(warp, lanes, registers, data.view(self.dtype), None)


@TABLE.add(rf"ld(?:\.volatile|\.weak)?{_SPACE}{_CACHING}{_SHAPE}")
def _load(operands: Operands, space: str | None, count: str | None, kind: str) -> Execute:
    registers = operands.vector(kind, int(count or 1), written=True, wider=True)
    address, width_bytes = operands.address(), len(registers) * TYPES[kind].itemsize
    dtype = TYPES[kind if kind.startswith("s") else f"b{bits_of(kind)}"]
    fills_registers = {operands.file.bits[register] for register in registers} == {bits_of(kind)}
    return Load(space, address, width_bytes, registers, dtype, fills_registers)


def _parameters(warp: Warp, offsets: Integers, width_bytes: int) -> Bytes:
    parameters = warp.cluster.parameters
    if (data := _read_parameters(parameters, offsets.tobytes(), width_bytes)) is None:
        raise warp.hazard(
            f"an access is out of bounds: the parameters have {len(parameters)} bytes"
        )
    return data


@lru_cache(maxsize=256)
def _read_parameters(parameters: bytes, offsets: bytes, width_bytes: int) -> Bytes | None:
    places = np.frombuffer(offsets, np.int64)
    if places.min() < 0 or places.max() > len(parameters) - width_bytes:
        return None
    return Windows(np.frombuffer(parameters, np.uint8), width_bytes).read(places)


@TABLE.add(rf"st(?:\.volatile|\.weak)?(?!\.param){_SPACE}{_CACHING}{_SHAPE}")
def _store(operands: Operands, space: str | None, count: str | None, kind: str) -> Execute:
    address, registers = operands.address(), operands.vector(kind, int(count or 1), wider=True)
    item_bytes = TYPES[kind].itemsize
    width_bytes = len(registers) * item_bytes

    def execute(warp: Warp, lanes: Lanes) -> None:
        data = _gather(warp, lanes, registers, kind).view(np.uint8)
        origins = _origins(warp, lanes, registers)
        if (space or _space(warp, lanes, address)) == "shared":
            footprint = _footprint(warp, lanes, address, width_bytes)
            origins = None if origins is None else origins.repeat(item_bytes, axis=1)
            warp.workgroup.shared.write(footprint, data, warp.access(lanes), origins)
            return
        addresses = _addresses(warp, lanes, address, width_bytes)
        if origins is not None:
            raise warp.uninitialised("a global store", int(origins.max()))
        warp.launch.memory.store(addresses, data, _global_access(warp, lanes))

    return execute


@TABLE.add(
    r"st\.async(?:\.weak)?\.shared::cluster\.mbarrier::complete_tx::bytes"
    r"(?:\.v([24]))?\.([busf](?:32|64))"
)
def _store_to_peer(operands: Operands, count: str | None, kind: str) -> Execute:
    """In the generic proxy, but nobody, the issuer included, knows of it except by the barrier."""
    address, registers = operands.address(), operands.vector(kind, int(count or 1))
    signal, item_bytes = operands.address(), TYPES[kind].itemsize
    width_bytes = len(registers) * item_bytes

    def execute(warp: Warp, lanes: Lanes) -> None:
        signals = np.zeros(WARP_SIZE, np.int64)
        signals[lanes.ids] = signal.of(warp, lanes)
        for place in np.unique(signals[lanes.ids]).tolist():
            alike, (peer, offset) = lanes.where(signals == place), warp.locate(place, remote=True)
            addresses = _addresses(warp, alike, address, width_bytes) & ALL
            if np.count_nonzero(addresses >> RANK_SHIFT != peer.rank):
                raise warp.hazard(f"a store signals {peer.name}, but goes to another workgroup")
            barrier = mbarrier.find(warp, alike.bits, peer, offset)
            clock = warp.knowledge.common(alike.bits)
            access = Access(warp.stamp(barrier.timeline), clock, ANY_LANE)
            data = _gather(warp, alike, registers, kind).view(np.uint8)
            if (origins := _origins(warp, alike, registers)) is not None:
                origins = origins.repeat(item_bytes, axis=1)
            offsets = addresses - (peer.rank << RANK_SHIFT | RESERVED_SHARED_BYTES)
            peer.shared.store(offsets, data, access, origins)
            barrier.complete(warp, clock, access.stamp, data.size)

    return execute


@TABLE.add(
    r"(atom|red)(?:\.(?:global|relaxed|gpu|sys))*\.add(?:\.noftz)?(?:\.v([248]))?"
    r"\.([us]32|u64|f32|b?f16(?:x2)?)"
)
def _add_atomically(operands: Operands, name: str, count: str | None, kind: str) -> Execute:
    results = operands.vector(kind, int(count or 1), written=True) if name == "atom" else ()
    address, registers = operands.address(), operands.vector(kind, int(count or 1))
    dtype, storage = TYPES[kind.removesuffix("x2")], STORAGE[bits_of(kind)]

    def execute(warp: Warp, lanes: Lanes) -> None:
        addresses = _addresses(warp, lanes, address, len(registers) * storage.itemsize)
        if doubt := warp.doubt(registers, lanes.bits):
            raise warp.uninitialised("a global store", doubt.origin)
        values = _gather(warp, lanes, registers, kind).view(dtype)
        before = warp.launch.memory.atomic(addresses, values, _global_access(warp, lanes))
        if results:
            _scatter(warp, lanes, results, before.view(storage), None)

    return execute


@TABLE.add(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16")
def _move_matrices(operands: Operands, direction: str, count: str, transposed: str) -> Execute:
    """Lane 8i + r addresses row r of matrix i. Register i of lane 4r + c holds its pair c."""
    matrices = int(count)
    if direction == "ld":
        registers, address = operands.vector("b32", matrices, written=True), operands.address()
    else:
        address, registers = operands.address(), operands.vector("b32", matrices)
    addressing = EVERY_LANE.among((1 << 8 * matrices) - 1)
    # For each halfword of the registers, lane by lane, its place among the rows; and the reverse.
    rows = np.arange(64 * matrices).reshape(matrices, 8, 8)
    rows = rows.transpose(0, 2, 1) if transposed else rows
    places = rows.reshape(matrices, WARP_SIZE, 2).transpose(1, 0, 2).reshape(WARP_SIZE, -1)
    holders = np.argsort(places, axis=None).reshape(-1, 8)

    def execute(warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes)
        footprint = _footprint(warp, addressing, address, 16)
        shared, access = warp.workgroup.shared, warp.access(lanes).by(ANY_LANE)
        if direction == "ld":
            data, origins = shared.read(footprint, access)
            origins = None if origins is None else np.maximum(origins[:, ::2], origins[:, 1::2])
            halves, origins = (
                data.view(np.uint16),
                None if origins is None else origins.take(places),
            )
            _scatter(warp, EVERY_LANE, registers, halves.take(places).view(np.uint32), origins)
        else:
            halves = _gather(warp, EVERY_LANE, registers, "b32").view(np.uint16)
            if (origins := _origins(warp, EVERY_LANE, registers)) is not None:
                origins = origins.take(holders // 2).repeat(2, axis=1)
            shared.write(footprint, halves.take(holders).view(np.uint8), access, origins)

    return execute


@TABLE.add(r"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global(?:\.L2::(?:64|128|256)B)?")
def _copy(operands: Operands, level: str) -> Execute:
    destination, source = operands.address(), operands.address()
    width_bytes = operands.immediate((4, 8, 16) if level == "ca" else (16,))
    size = operands.optional("u32", width_bytes)

    def execute(warp: Warp, lanes: Lanes) -> None:
        clock = warp.knowledge.common(lanes.bits)
        access = Access(warp.issue(warp.copies), clock, ANY_LANE)
        warp.issued_copies.add(lanes.bits, access.stamp)
        sizes = warp.defined(size, lanes, "an operand")
        data = np.zeros((WARP_SIZE, width_bytes), np.uint8)
        for size_bytes in set(sizes[lanes.ids].tolist()) - {0}:
            if size_bytes > width_bytes:
                raise warp.hazard(f"a copy of {width_bytes} bytes cannot read {size_bytes}")
            warp.require_previous_grid(clock)
            alike = lanes.where(sizes == size_bytes)
            addresses = _addresses(warp, alike, source, width_bytes)
            data[alike.ids, :size_bytes] = warp.launch.memory.load(addresses, size_bytes, access)
        footprint = _footprint(warp, lanes, destination, width_bytes)
        warp.workgroup.shared.write(footprint, data[lanes.ids], access)

    return execute


@TABLE.add(r"cp\.async\.(commit_group|wait_group|wait_all)")
def _group_copies(operands: Operands, action: str) -> Execute:
    pending = operands.immediate(range(256)) if action == "wait_group" else 0

    def execute(warp: Warp, lanes: Lanes) -> None:
        warp.require_lanes(lanes)  # groups are followed by the warp, not by the lane
        if action != "wait_group":
            warp.copies.commit()
        if action != "commit_group" and (stamp := warp.copies.wait(pending)):
            warp.knowledge.copies.add(lanes.bits, stamp)

    return execute
