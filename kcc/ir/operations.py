"""The one table of operations. The builder, the verifier and the wait pass all read it.

A signature lists `name:type` for each operand, then the results, then the attributes:

    "address:i32 -> * | count"

`T` is any type, the same throughout the signature. `*` is any type at all, and for a result the
caller says which. A last operand ending in `...` repeats. An operand marked `!` must be the same in
every lane of a warp.
"""

from typing import NamedTuple


class Operand(NamedTuple):
    name: str
    type: str
    uniform: bool


class Signature(NamedTuple):
    operands: tuple[Operand, ...]
    variadic: bool
    results: tuple[str, ...]
    attributes: tuple[str, ...]
    lanes: str
    """Whether lanes agree on its result: "always", "never", or "if operands do"."""
    queue: str
    """The counter that it adds one to, if it is asynchronous. Each queue completes in order."""

    def operand(self, position: int) -> Operand:
        return self.operands[min(position, len(self.operands) - 1)]


def _row(text: str, lanes: str = "if operands do", queue: str = "") -> Signature:
    text, _, attributes = text.partition("|")
    inputs, _, results = text.partition("->")
    pairs = (word.removesuffix("...").split(":") for word in inputs.split())
    operands = tuple(Operand(name.lstrip("!"), type, name[0] == "!") for name, type in pairs)
    return Signature(
        operands, "..." in inputs, tuple(results.split()), tuple(attributes.split()), lanes, queue
    )


ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "div",
    "mod",
    "and",
    "or",
    "xor",
    "shl",
    "shr",
    "min",
    "max",
    "umin",
)
COMPARISONS = ("lt", "le", "eq")

_BOX = "map:tensor_map address:i32 column:i32"
_ROWS = "row0:i32 row1:i32 row2:i32 row3:i32"
_MATRICES = "first:i32 second:i32 third:i32 fourth:i32"
_WGMMA_FORM = "depth first_dtype second_dtype first_transposed second_transposed"
_TMEM_MMA = "sum:i32 first:i64 second:i64 description:i32 accumulate:i1"

OPERATIONS: dict[str, Signature] = {
    # Values.
    **dict.fromkeys(ARITHMETIC, _row("left:T right:T -> T")),
    **dict.fromkeys(COMPARISONS, _row("left:T right:T -> i1")),
    # Those that round do so to nearest even. `fmin` and `fmax` give NaN if either operand is.
    **dict.fromkeys(("fmul", "fadd", "fsub", "fdiv", "fmin", "fmax"), _row("left:T right:T -> T")),
    **dict.fromkeys(("flt", "fle", "feq"), _row("left:T right:T -> i1")),
    **dict.fromkeys(("fabs", "fneg"), _row("value:f32 -> f32")),
    # The hardware's approximations, which take subnormals for zero.
    **dict.fromkeys(("exp2", "log2", "reciprocal", "sqrt", "rsqrt"), _row("value:f32 -> f32")),
    # The codes of two values of 8 or 4 bits, saturated, in the lowest bits.
    "narrow": _row("low:f32 high:f32 -> i32 | dtype"),
    # The reverse, exactly: from the codes of two 8-bit floats to a pair of f16 or f32.
    "widen": _row("codes:i16 -> * | dtype"),
    "from_integer": _row("signed:i32 -> f32"),
    # Each of the selectors' four lowest nibbles, from 0 to 7, picks a byte of the two words.
    "permute": _row("low:i32 high:i32 byte_selectors:i32 -> i32"),
    "mask_or": _row("value:i32 mask:i32 others:i32 -> i32"),
    "fma": _row("left:T right:T addend:T -> T"),
    "undefined": _row("-> *"),
    "opaque": _row("value:i32 -> i32", lanes="never"),
    "select": _row("condition:i1 chosen:T otherwise:T -> T"),
    "convert": _row("value:* -> *"),
    "bitcast": _row("value:* -> *"),
    "vector": _row("elements:T... -> *"),
    "extract": _row("vector:* -> * | at"),
    "offset": _row("base:pointer bytes:i64 -> pointer"),
    "address": _row("pointer:pointer -> i64"),
    # Who am I?
    "thread": _row("-> i32", lanes="never"),
    "workgroup": _row("-> i32"),
    "workgroup.y": _row("-> i32"),
    "workgroups": _row("-> i32"),
    "first_lane": _row("value:i32 -> i32", lanes="always"),
    "shuffle": _row("value:f32 from_lane:i32 -> f32"),
    "elect": _row("-> i1", lanes="never"),
    # Memory. An access is aligned to its size.
    "global.load": _row("address:pointer -> *"),
    "global.store": _row("address:pointer value:*"),
    "global.add": _row("address:pointer value:*"),
    "shared.base": _row("-> i32"),
    "shared.load": _row("address:i32 -> *"),
    "shared.load_matrices": _row("row_address:i32 -> *", lanes="never"),
    "shared.load_transposed": _row("address:i32 -> *", lanes="never"),
    "shared.store": _row("address:i32 value:*"),
    "shared.store_matrices": _row(f"row_address:i32 {_MATRICES}"),
    "shared.store_transposed": _row(f"row_address:i32 {_MATRICES}"),
    # Order. `pin` stops the assembler's scheduler from moving anything across it.
    "pin": _row(""),
    "pin.value": _row("value:f32 -> f32"),
    "warp.sync": _row(""),
    "workgroup.sync": _row(""),
    # Some whole warps meet, and then see what each has stored to shared memory. On a target that
    # has only one barrier, they must be all of the workgroup's.
    "warps.sync": _row("!barrier:i32 | threads"),
    "workgroup.arrive": _row(""),
    "workgroup.wait": _row(""),
    "cluster.sync": _row(""),
    "cluster.sync.ordered": _row(""),
    "proxy.fence": _row(""),
    "grid.wait_for_previous": _row(""),
    "grid.allow_next": _row(""),
    "registers.grow": _row("| count"),
    "registers.shrink": _row("| count"),
    # Lowering writes `wait`. The wait pass turns it into "until at most `count` are in flight".
    "wait": _row("tokens:*..."),
    "wait.loads": _row("| count"),
    "wait.tiles": _row("| count"),
    "wait.matrix": _row("| count"),
    "wait.stores": _row("| count"),
    "wait.stores.read": _row("| count"),
    "wait.shared": _row(""),
    # Barriers in shared memory, which count arrivals and bytes.
    "mbarrier.init": _row("barrier:i32 | arrivals"),
    "mbarrier.publish": _row(""),
    "mbarrier.expect": _row("barrier:i32 bytes:i32"),
    "mbarrier.arrive": _row("barrier:i32"),
    "mbarrier.arrive_at": _row("barrier:i32 rank:i32"),
    "mbarrier.arrive_after_copies": _row("barrier:i32"),
    "mbarrier.wait": _row("barrier:i32 parity:i32 | hint scope"),
    # Cancel a cluster that has not started. The response lands later, and adds to a barrier.
    "launch.cancel": _row("response:i32 barrier:i32"),
    "launch.cancel_for_cluster": _row("response:i32 barrier:i32"),
    "launch.was_cancelled": _row("response:i32x4 -> i1"),
    "launch.cancelled_workgroup": _row("response:i32x4 -> i32"),
    # Another workgroup's shared memory. A store adds its bytes to a barrier there when it lands.
    "peer.address": _row("address:i32 rank:i32 -> i32"),
    "peer.store": _row("address:i32 barrier:i32 first:f32 second:f32 third:f32 fourth:f32"),
    # Copies of a whole box of a tensor.
    "tensor.prefetch_map": _row("map:tensor_map"),
    "tensor.prefetch": _row("map:tensor_map column:i32 row:i32"),
    # With `pair`, a load signals the barrier of the pair's even workgroup.
    "tensor.load": _row(f"{_BOX} row:i32 barrier:i32 ranks:i16 | buffer multicast pair"),
    "tensor.load_3d": _row(
        f"{_BOX} row:i32 group:i32 barrier:i32 ranks:i16 | buffer multicast pair"
    ),
    "tensor.gather": _row(f"{_BOX} {_ROWS} barrier:i32 ranks:i16 | buffer indices multicast pair"),
    "tensor.store": _row(f"{_BOX} row:i32 | buffer"),
    "tensor.store_3d": _row(f"{_BOX} row:i32 group:i32 | buffer"),
    "tensor.scatter": _row(f"{_BOX} {_ROWS} | buffer indices"),
    "tensor.commit": _row("-> source_read written", queue="stores"),
    "tile.copy": _row("!addresses:i32x4 !shape:i32x8 -> tile_loaded", queue="tiles"),
    # Copies of a few bytes for each lane. Lane l of a `copy` lands at destination + l * bytes.
    "buffer": _row("!base:pointer !bytes:i32 -> buffer"),
    "buffer.load": _row("!buffer:buffer offset:i32 !common_offset:i32 -> *", queue="loads"),
    "buffer.copy": _row(
        "!buffer:buffer offset:i32 !common_offset:i32 !destination:i32 -> loaded | bytes",
        queue="loads",
    ),
    # 16 bytes for each lane, of which `bytes` are read and the rest are zeros.
    "chunk.copy": _row("destination:i32 source:pointer bytes:i32"),
    "chunk.commit": _row("-> loaded", queue="loads"),
    "chunk.drain": _row(""),
    # Tensor memory, and matrix instructions that sum there. `group` is 2 in a pair.
    "tmem.allocate": _row("slot:i32 | columns group"),
    "tmem.free": _row("address:i32 | columns group"),
    "tmem.release": _row(""),
    "tmem.acquire": _row(""),
    "tmem.copy_scales": _row("address:i32 source:i64 | group"),
    "tmem.mma": _row(f"{_TMEM_MMA} | kind group"),
    "tmem.mma.scaled": _row(f"{_TMEM_MMA} first_scales:i32 second_scales:i32 | kind block group"),
    "tmem.commit": _row("barrier:i32 | group"),
    "tmem.commit_to": _row("barrier:i32 ranks:i16 | group"),
    "tmem.load": _row("address:i32 -> *", lanes="never"),
    # Matrix instructions that read shared memory and finish later.
    "wgmma.fence": _row(""),
    "wgmma": _row(f"sum:T first:* !second:i64 !accumulate:i1 -> T | {_WGMMA_FORM}", "never"),
    "wgmma.commit": _row("-> multiplied", queue="matrix"),
    "wgmma.result": _row("sum:T -> T", lanes="never"),
    # Matrix instructions that read registers. A sum from `mma.zero` lives in accumulator registers
    # until `mma.result`. A scale operand is a word, of which the instruction takes a byte or all.
    "mma.zero": _row("-> *"),
    "mma.result": _row("sum:T -> T"),
    "mma": _row("sum:T first:* second:* -> T | instruction first_dtype second_dtype", "never"),
    "mma.scaled": _row(
        "sum:T first:* second:* first_scale:i32 second_scale:i32 -> T"
        "| instruction first_dtype second_dtype first_byte second_byte scale_depth",
        lanes="never",
    ),
}
