"""The questions that the rest of kcc may ask about a GPU. It never asks for the name.

A "warp" is AMD's wave, a "workgroup" NVIDIA's CTA, a "unit" an SM or compute unit, and "shared
memory" AMD's LDS.
"""

from typing import Literal, NamedTuple

from kcc.dtypes import ROW_ALIGNMENT_BYTES

Isa = Literal["ptx", "amdgcn"]
Bases = tuple[tuple[int, int], ...]
"""For each bit of an index, lowest first, the (row, column) that it moves by."""


class Fragment(NamedTuple):
    """Which (row, column) of a matrix each element of each lane's registers holds."""

    element: Bases
    lane: Bases


class ScaleFormat(NamedTuple):
    """The scales that a matrix instruction applies itself."""

    depth: int
    """How many values along K share one."""
    dtype: str
    block: Bases
    """The order of scales in which a warp reads them fastest: (row, column) by byte offset."""
    lane: Bases
    """The first scale that each lane supplies."""


class MatrixInstruction(NamedTuple):
    """`result[rows, columns] += first[rows, depth] @ second[columns, depth].T`, for one warp.

    Where sums are in tensor memory, `rows`, `warps` and `result` say how warps read them back.
    """

    mnemonic: str
    unit: Literal["wgmma", "tcgen05", "fragments"]
    """Which matrix part of `kcc.lower` drives it. Only the table of parts asks."""
    dtypes: tuple[str, ...]
    """The types that either operand may have."""
    rows: int
    columns: int
    """Where an instruction has many widths, the step between them."""
    max_columns: int
    depth: int
    warps: int
    """How many warps issue it together, each taking the next `rows` rows."""
    operands: Literal["registers", "shared"]
    result: Fragment
    products_per_cycle: int
    """Multiply-adds that one unit completes in a cycle, on its widest type."""
    scales: ScaleFormat | None = None
    sums: Literal["f32", "i32"] = "f32"
    packs_weights: bool = False
    """Whether narrow weights and their scales have an order in which it is fed faster."""
    pads_to_bytes: bool = False
    """Whether a 4-bit value takes up a byte of shared memory."""
    lanes_in_quads: bool = False
    """Whether four neighbouring lanes hold two rows of an operand between them, as after an
    `ldmatrix`. Otherwise each lane has a part of one row."""
    exact_depth: int | None = None
    """How much of K its accumulator can be trusted with, if that has fewer bits than f32."""


class Registers(NamedTuple):
    """In 32-bit registers for each lane."""

    per_thread: int
    per_scheduler: int
    """Shared by the warps of one of a unit's four schedulers."""
    granule: int
    operand_limit: int
    """How many of a thread's registers ordinary arithmetic can use. The rest only accumulate."""


class Card(NamedTuple):
    """The card that the cost model has in mind. The loader supplies the real count of units."""

    units: int
    clock_mhz: int
    memory_gb_per_s: int
    cache_bytes_per_cycle: int
    """What L2 delivers to one unit."""
    cache_domains: int
    """Workgroups are dealt in turn to this many dies, each with an L2 of its own."""
    stranded_units: int = 0
    """Those that clusters of more than two cannot use, since groups of units are uneven."""
    unit_groups: tuple[int, ...] = ()
    """If known, the sizes of the groups that those clusters can use. Each lies within one."""
    is_timed: bool = False
    """Whether this project has fitted the cost model to its own kernels' times there."""
    fills_slowly: bool = False
    """Whether its copy engine is known to make a row of zeros more slowly than it loads one."""
    costs: tuple[tuple[str, int], ...] = ()
    """The cost model's constants, where they differ from the assumed ones. See `costs.py`."""

    def slots_for_clusters(self, size: int, resident: int = 1) -> int:
        """How many workgroups run at once in such clusters, if a unit holds `resident`."""
        if size <= 2:
            return self.units * resident
        by_group = sum(units * resident // size * size for units in self.unit_groups)
        return by_group or (self.units - self.stranded_units) * resident


class Target(NamedTuple):
    name: str
    cards: tuple[str, ...]
    isa: Isa
    generation: Literal["ampere", "hopper", "blackwell", "rtx blackwell", "gfx9", "gfx12"]
    """How its instructions are spelt. Only the emitter asks."""
    suffix: str
    evidence: str
    """How we know that its kernels are right."""
    warp_lanes: int
    max_threads: int
    """In a workgroup."""
    max_grid_threads: int | None
    """In a launch, if that is what the card limits, and not its workgroups."""
    warps_per_unit: int
    workgroups_per_unit: int
    registers: Registers
    shared_bytes: int
    """The most that one workgroup may use."""
    portable_shared_bytes: int | None
    """Likewise on the smallest card that runs its code, if that has less."""
    shared_bytes_per_unit: int
    shared_bytes_reserved: int
    """What the driver keeps of a unit's shared memory for each workgroup."""
    shared_granule_bytes: int
    shared_bytes_per_cycle: int
    matrix_stores: bool
    """Whether one instruction stores a 16×16 block of results to shared memory."""
    transposing_read: Bases
    """If lanes can read 16-bit values from shared memory and exchange them, so that each gets a run
    along K of its own row: the (place along K, row) that each of 16 lanes addresses."""
    max_cluster: int
    pipeline: Literal["specialised", "cooperative"]
    """Whether some warps only load while others multiply, or every warp does both."""
    copy_engine: Literal["tma", "tdm", "lanes", "async lanes"]
    """What one DMA moves: a swizzled box of a tensor, signalling a barrier (TMA); a padded tile,
    counted for the warp that asked (TDM); or a few bytes for each lane, through a buffer or from
    any address ("async"). Only the table of parts asks for this and `pipeline`."""
    row_copies: bool
    """Whether that engine can gather and scatter rows."""
    ragged_rows: bool
    """Whether its copies can end a row after any byte, and not only after a whole 16."""
    tensor_memory_columns: int
    lane_shuffles: bool
    """Whether lanes do well to load scales between them, and pass them round."""
    narrows: tuple[str, ...]
    """The types of 8 bits or fewer to which one instruction rounds and saturates two f32s."""
    widens: tuple[str, ...]
    """The 8-bit floats of which one instruction converts two to a wider type."""
    pair_arithmetic: tuple[str, ...]
    """The 16-bit types of which one instruction adds or multiplies two pairs."""
    dependent_launch: bool
    """Whether a kernel can start while the previous one in its stream ends."""
    split_barriers: bool
    """Whether a warp can arrive at a barrier, work on, and wait for it later."""
    atomic_bytes: int
    """The narrowest atomic add."""
    atomic_types: tuple[str, ...]
    lane_copy_bytes: tuple[int, ...]
    """What a lane's DMA through a buffer can move."""
    matrix: tuple[MatrixInstruction, ...]
    card: Card
    launch_control: bool = False
    """Whether a cluster can cancel one that has not started, and so take over its work."""

    @property
    def fp8_types(self) -> tuple[str, ...]:
        """Those that its weights may have. With no instruction for any, they are OCP's."""
        return self.widens or ("fp8_e4m3", "fp8_e5m2")

    def row_multiple(self, bits: int) -> int:
        """What the length of a row of A or B must be a multiple of, for values of that size."""
        return 1 if self.ragged_rows and bits >= 8 else ROW_ALIGNMENT_BYTES * 8 // bits


SCHEDULERS_PER_UNIT = 4
