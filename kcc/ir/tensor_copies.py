"""The rules that a TMA operation must keep.

The hardware checks almost none of these: a broken one gives wrong numbers, a hang or a fault.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from math import gcd

from kcc.ir.nodes import Box, Buffer, Kernel, Operation
from kcc.ir.values import Value

ROWS_PER_MESSAGE = 4
"""Of a gather or scatter."""
MIN_INDEXED_ROWS, MIN_INDEXED_ROW_BYTES = 8, 32
_ADDRESS_ALIGNMENT_BYTES, _COLUMN_ALIGNMENT_BITS, _SWIZZLE_ROWS = 128, 128, 8

LOADS, STORES = (
    ("tensor.load", "tensor.load_3d", "tensor.gather"),
    ("tensor.store", "tensor.store_3d", "tensor.scatter"),
)
_INDEXED = ("tensor.gather", "tensor.scatter")
_INDEXED_ELEMENT_BITS = 8, 16, 32
"""What Triton's verifier admits. TMA pads 4-bit elements, and a gather of those is untried."""


class TensorCopyRules:
    def __init__(self, kernel: Kernel) -> None:
        self._boxes, self._parameters = kernel.boxes, set(kernel.body.arguments)
        self._cluster_size = kernel.cluster_size
        self._makers: Mapping[Value, Operation] = {
            result: operation for operation in kernel.body.walk() for result in operation.results
        }
        self._factor = cache(self._known_factor)

    def broken(self, operation: Operation) -> Iterator[str]:
        tensor_map, address, column, *rest = operation.operands
        box, buffer = self._box_of(tensor_map), operation.attributes["buffer"]
        if box is None or not isinstance(buffer, Buffer):
            yield "it needs a tensor map parameter with a box, and a buffer"
            return
        multicast = bool(operation.attributes.get("multicast"))
        indexed = operation.name in _INDEXED
        if box.swizzle_bytes != buffer.swizzle_bytes:
            yield f"its map swizzles by {box.swizzle_bytes}, its buffer by {buffer.swizzle_bytes}"
        if self._cluster_size % (1 << len(buffer.cluster)):
            yield f"its tile is not laid out for a cluster of {self._cluster_size}"
        if multicast and buffer.copies == 1:
            yield "only a tile that the cluster replicates can be multicast"
        # Workgroups that share a tile each load an equal share of its rows.
        rows = box.rows * (buffer.copies if multicast else 1)
        if box.row_bytes != buffer.row_bytes or (rows != buffer.rows and not indexed):
            yield f"it must move a whole buffer, not {rows} rows of {box.row_bytes} bytes"
        alignment = max(
            _ADDRESS_ALIGNMENT_BYTES, 0 if indexed else _SWIZZLE_ROWS * box.swizzle_bytes
        )
        if self._factor(address) % alignment:
            yield f"its shared address must be a known multiple of {alignment}"
        if self._factor(column) * box.element_bits % _COLUMN_ALIGNMENT_BITS:
            yield "its column must be a known multiple of 16 bytes"
        if indexed:
            yield from self._indexed(operation, box, buffer, rest[:ROWS_PER_MESSAGE])

    def _box_of(self, tensor_map: Value) -> Box | None:
        """A choice between two maps has one only if they agree on it."""
        maker = self._makers.get(tensor_map)
        if maker is None or maker.name != "select":
            return self._boxes.get(tensor_map)
        first, second = map(self._box_of, maker.operands[1:])
        return first if first == second else None

    def _indexed(
        self, operation: Operation, box: Box, buffer: Buffer, rows: list[Value]
    ) -> Iterator[str]:
        if box.rows != 1:
            yield f"its map's box must have one row, not {box.rows}"
        if buffer.rows < MIN_INDEXED_ROWS or buffer.row_bytes < MIN_INDEXED_ROW_BYTES:
            yield f"its tile needs {MIN_INDEXED_ROWS} rows of {MIN_INDEXED_ROW_BYTES} bytes or more"
        if box.element_bits not in _INDEXED_ELEMENT_BITS:
            yield f"its elements must have 8, 16 or 32 bits, not {box.element_bits}"
        if operation.attributes["indices"] != tuple(row for row, _ in buffer.cluster):
            yield "its indices must be spread over the cluster as the tile's rows are"
        if operation.name == "tensor.scatter" and not all(map(self._is_never_negative, rows)):
            yield "a negative row faults, so each must be a constant or bounded by umin"

    def _is_never_negative(self, row: Value) -> bool:
        """A parameter that serves as a bound is taken to be a count of rows."""
        if row.constant is not None:
            return row.constant >= 0
        maker = self._makers.get(row)
        if maker is None or maker.name != "umin":
            return False
        _, bound = maker.operands
        return bound in self._parameters or self._is_never_negative(bound)

    def _known_factor(self, value: Value) -> int:
        """A number that surely divides it. 0, which all numbers divide, if it is 0."""
        if value.constant is not None:
            return abs(int(value.constant))
        maker = self._makers.get(value)
        match maker and maker.name:
            case "add" | "sub" | "mod" | "select" if maker:
                return gcd(*map(self._factor, maker.operands[-2:]))
            case "if" if maker:
                place = maker.results.index(value)
                return gcd(*(self._factor(block.yields[place]) for block in maker.blocks))
            case "mul" if maker:
                return self._factor(maker.operands[0]) * self._factor(maker.operands[1])
        return 1
