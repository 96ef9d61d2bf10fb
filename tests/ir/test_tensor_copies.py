"""Each rule for TMA operations passes on the right IR, and fires alone on one change to it."""

import pytest

from kcc.errors import ToolError
from kcc.ir import Builder, verify
from kcc.ir.nodes import Box, Buffer
from kcc.ir.types import I32, I64, TENSOR_MAP

ALL = "tensor.load", "tensor.load_3d", "tensor.gather", "tensor.store", "tensor.scatter"
LOAD, LOAD_3D, GATHER, STORE, SCATTER = ALL
LOADS, TILED, INDEXED = (LOAD, LOAD_3D, GATHER), (LOAD, LOAD_3D, STORE), (GATHER, SCATTER)
BY_ROWS, BY_COLUMNS, COPIED = ((32, 0),), ((0, 64),), ((0, 0),)


def broken_rules(
    name, box=(), buffer=(), address=1024, column=64, row=None, other_box=None, **attributes
):
    """Of one operation on 32 rows of 64 halves, split by rows between two workgroups.

    `box` and `buffer` change fields. An operand may be a function of the builder. With
    `other_box`, it selects between its map and one with those further changes.
    """
    build, indexed = Builder(), name in INDEXED
    box = None if box is None else Box(1 if indexed else 32, 128, 128, 16)._replace(**dict(box))
    buffer = Buffer(32, 128, 128, BY_ROWS)._replace(**dict(buffer))
    operands = [build.parameter("map", TENSOR_MAP, box)]
    if other_box is not None:
        other = build.parameter("other", TENSOR_MAP, box._replace(**other_box))
        operands = [build.select(unknown(build) < 1, *operands, other)]
    for operand in address, column, *[0] * (3 if indexed else name == LOAD_3D), row or 0:
        operands.append(operand(build) if callable(operand) else operand)
    defaults = {"buffer": buffer}
    if indexed:
        defaults["indices"] = tuple(down for down, _ in buffer.cluster)
    if name in LOADS:
        operands += [0, 3]
        defaults |= {"multicast": 0, "pair": 0}
    build.emit(name, *operands, **defaults | attributes)
    try:
        verify(build.finish("example", threads=32, shared_bytes=8192, cluster_size=2))
    except ToolError as error:
        return [line.strip() for line in str(error).splitlines() if line.startswith("    ")]
    return []


def unknown(build):
    return build.value("thread")


def bounded_by(bound):
    return lambda build: build.value("umin", unknown(build), bound(build))


def either(first, second):
    return lambda build: build.branch(unknown(build) < 1, lambda: first, lambda: second)


def for_each(table):
    return [(name, *rest) for names, *rest in table for name in names]


@pytest.mark.parametrize(
    ("name", "change"),
    for_each(
        [
            (ALL, {}),
            (ALL, {"buffer": {"cluster": ()}}),
            (ALL, {"buffer": {"cluster": BY_COLUMNS}}),
            (ALL, {"buffer": {"cluster": COPIED}}),
            (ALL, {"address": lambda build: unknown(build) * 4096 + 1024}),
            (ALL, {"address": lambda build: build.select(unknown(build) < 1, 0, 2048)}),
            (ALL, {"column": lambda build: 64 - unknown(build) * 8}),
            (ALL, {"column": either(64, 8)}),
            (ALL, {"other_box": {}}),
            (TILED, {"box": {"swizzle_bytes": 0}, "buffer": {"swizzle_bytes": 0}, "address": 128}),
            ([LOAD], {"box": {"rows": 16}, "buffer": {"cluster": COPIED}, "multicast": 1}),
            ([GATHER], {"buffer": {"cluster": COPIED}, "multicast": 1}),
            ([GATHER], {"row": -1}),
            (INDEXED, {"address": 512}),
            (INDEXED, {"box": {"row_bytes": 32}, "buffer": {"rows": 8, "row_bytes": 32}}),
            ([SCATTER], {"row": bounded_by(lambda build: build.parameter("rows", I32))}),
            ([SCATTER], {"row": bounded_by(lambda _: 2**31 - 1)}),
        ]
    ),
)
def test_the_right_operation_passes(name, change):
    assert broken_rules(name, **change) == []


@pytest.mark.parametrize(
    ("name", "change", "rule"),
    for_each(
        [
            (ALL, {"box": None}, "a tensor map parameter with a box"),
            (ALL, {"other_box": {"rows": 16}}, "a tensor map parameter with a box"),
            (ALL, {"other_box": {"swizzle_bytes": 64}}, "a tensor map parameter with a box"),
            (ALL, {"box": {"swizzle_bytes": 64}}, "its map swizzles by 64, its buffer by 128"),
            (ALL, {"buffer": {"cluster": BY_ROWS + COPIED}}, "not laid out for a cluster of 2"),
            (ALL, {"box": {"row_bytes": 64}}, "a whole buffer"),
            (TILED, {"box": {"rows": 16}}, "a whole buffer, not 16 rows"),
            ([LOAD], {"buffer": {"cluster": COPIED}, "multicast": 1}, "buffer, not 64 rows"),
            (LOADS, {"multicast": 1}, "only a tile that the cluster replicates"),
            (LOADS, {"buffer": {"cluster": BY_COLUMNS}, "multicast": 1}, "cluster replicates"),
            (TILED, {"address": 512}, "address must be a known multiple of 1024"),
            (INDEXED, {"address": 64}, "address must be a known multiple of 128"),
            (ALL, {"address": unknown}, "address must be a known multiple"),
            (ALL, {"address": lambda build: unknown(build) * 1024 + 16}, "address must be"),
            (ALL, {"column": 4}, "column must be a known multiple of 16 bytes"),
            (ALL, {"column": either(64, 4)}, "column must be"),
            (ALL, {"column": either(4, 64)}, "column must be"),
            (ALL, {"column": lambda build: unknown(build) * 4}, "column must be"),
            (INDEXED, {"box": {"rows": 4}}, "one row, not 4"),
            (INDEXED, {"buffer": {"rows": 4}}, "8 rows of 32 bytes"),
            (INDEXED, {"box": {"row_bytes": 16}, "buffer": {"row_bytes": 16}}, "8 rows of 32"),
            (INDEXED, {"box": {"element_bits": 4}}, "8, 16 or 32 bits, not 4"),
            (INDEXED, {"box": {"element_bits": 64}}, "8, 16 or 32 bits, not 64"),
            (INDEXED, {"row": lambda build: build.constant(1, I64)}, "must be i32, not i64"),
            (INDEXED, {"indices": (0,)}, "spread over the cluster as the tile's rows"),
            (INDEXED, {"buffer": {"cluster": BY_COLUMNS}, "indices": (64,)}, "as the tile's rows"),
            ([SCATTER], {"row": -1}, "a negative row faults"),
            ([SCATTER], {"row": unknown}, "a negative row faults"),
            ([SCATTER], {"row": lambda build: build.parameter("row", I32)}, "a negative row"),
            ([SCATTER], {"row": lambda build: build.value("min", unknown(build), 9)}, "negative"),
            ([SCATTER], {"row": bounded_by(lambda _: -1)}, "a negative row faults"),
            ([SCATTER], {"row": bounded_by(unknown)}, "a negative row faults"),
        ]
    ),
)
def test_a_wrong_operation_breaks_its_rule(name, change, rule):
    (broken,) = broken_rules(name, **change)
    assert rule in broken
