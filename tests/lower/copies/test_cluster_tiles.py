"""Hand-built kernels that copy a tile through a cluster, in layouts that no matmul has.

A matmul never splits an operand by columns, nor holds two copies of a tile of `out`.
"""

import numpy as np
import pytest

import kcc
from kcc.emit.assemble import assembly_text
from kcc.ir import Builder, verify
from kcc.ir.nodes import Box
from kcc.ir.tensor_copies import ROWS_PER_MESSAGE
from kcc.ir.types import I32, I64, POINTER, TENSOR_MAP
from kcc.ir.waits import count_waits
from kcc.lower.copies.cluster_tile import ClusterTile
from kcc.lower.layouts import ClusterLayout, SharedTile
from kcc.sim import Configuration, SimulatedDriver, Tiled
from kcc.targets import TARGETS
from tests.support.arrays import UNTOUCHED
from tests.support.indexed_rows import hard_indices, through

ROWS, COLUMNS, ROW_BYTES = 32, 32, 128
TILE = SharedTile(ROWS, ROW_BYTES, ROW_BYTES, swizzled=True)
BARRIER, SHARED_BYTES = TILE.size_bytes, TILE.size_bytes + 8
DOWN, ACROSS, COPY = (ROWS, 0), (0, COLUMNS), (0, 0)

both_ways = pytest.mark.parametrize("indexed", [False, True], ids=["tiled", "indexed"])


def copy_kernel(layout, box_rows, row_count, indexed):
    build, size = Builder(), 1 << len(layout.bases)
    lane, rank = build.value("thread"), build.value("workgroup")

    def side(name, rows):
        tensor_map = build.parameter(name, TENSOR_MAP, Box(rows, ROW_BYTES, ROW_BYTES, 32))
        tile = ClusterTile(build, rank, tensor_map, TILE, layout)
        return tile, build.parameter(f"{name}_rows", POINTER)

    source, source_rows = side("source", box_rows[0])
    destination, destination_rows = side("destination", box_rows[1])

    def indices(vector, first):
        start = (lane * ROWS_PER_MESSAGE + first).to(I64) * 4
        places = (build.value("offset", vector, start + 4 * n) for n in range(ROWS_PER_MESSAGE))
        return [build.value("global.load", each, result=I32) for each in places]

    def senders(rows):
        return build.when(lane < (rows // ROWS_PER_MESSAGE if indexed else 1))

    with build.when(lane.equals(0)):
        build.emit("mbarrier.init", BARRIER, arrivals=1)
        build.emit("mbarrier.expect", BARRIER, TILE.size_bytes)
        build.emit("mbarrier.publish")
    build.emit("cluster.sync.ordered")
    with senders(source.share_rows):
        if indexed:
            rows = indices(source_rows, source.first_loaded_row(0))
            source.gather(rows, lane, 0, 0, BARRIER, pair=False)
        else:
            source.load(0, 0, 0, BARRIER, pair=False)
    build.emit("mbarrier.wait", BARRIER, 0, hint=0, scope="cta")
    with senders(ROWS):
        if indexed:
            rows = indices(destination_rows, layout.origin(rank)[0])
            destination.scatter(rows, build.constant(row_count), lane, 0, 0)
        else:
            destination.store(0, 0, 0)
    build.emit("wait", build.emit("tensor.commit")[0])
    build.emit("cluster.sync.ordered")
    return build.finish("copy", 32, SHARED_BYTES, size)


def copy(bases, indexed):
    """What the kernel leaves in its destination, and what it should."""
    layout, (down, across) = ClusterLayout(bases), map(sum, zip(*bases, strict=True))
    height = down + ROWS
    source = np.arange((height + 5) * (across + COLUMNS), dtype=np.int32).reshape(height + 5, -1)
    destination = np.full_like(source, UNTOUCHED)
    rows = hard_indices(height, len(source)) if indexed else [np.arange(height, dtype=np.int32)] * 2
    expected = through(source, *rows, destination)
    box_rows = (1, 1) if indexed else (ROWS // layout.copies, ROWS)
    kernel = copy_kernel(layout, box_rows, len(destination), indexed)
    verify(kernel)
    text = assembly_text([count_waits(kernel)], TARGETS["sm_100a"])
    arguments = []
    for array, box, indices in zip((source, destination), box_rows, rows, strict=True):
        arguments += [Tiled(array, (box, COLUMNS), ROW_BYTES), indices]
    size = kernel.cluster_size
    configuration = Configuration(32, cluster_size=size, dynamic_shared_bytes=SHARED_BYTES)
    SimulatedDriver("sm_100a").run(text, arguments, configuration, (size, 1, 1))
    return destination, expected


@both_ways
@pytest.mark.parametrize(
    "bases",
    [(COPY,), (ACROSS,), (COPY, DOWN), (DOWN, (2 * ROWS, 0)), (COPY, ACROSS, DOWN, COPY)],
    ids=str,
)
def test_each_part_is_loaded_for_all_its_holders_and_stored_once(bases, indexed):
    """Once, because the simulator lets no two workgroups write the same bytes: see below."""
    assert np.array_equal(*copy(bases, indexed))


@both_ways
def test_it_is_a_race_for_every_holder_to_store(monkeypatch, indexed):
    monkeypatch.setattr(ClusterTile, "_once", lambda _, store: store())
    with pytest.raises(kcc.HazardError, match="two writes may land in either order"):
        copy((DOWN, COPY), indexed)


@both_ways
def test_a_missing_column_origin_is_caught(monkeypatch, indexed):
    origin = ClusterLayout.origin
    monkeypatch.setattr(ClusterLayout, "origin", lambda *given: (origin(*given)[0], 0))
    with pytest.raises(kcc.HazardError, match="two writes may land in either order"):
        copy((ACROSS,), indexed)
