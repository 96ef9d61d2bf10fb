"""NVIDIA's GPUs whose matrix instructions read shared memory.

Limits: CUDA C++ Programming Guide, "Technical Specifications per Compute Capability".
Fragments: PTX ISA, "Register Fragments" of `wgmma.mma_async`; "Data Movement Shape" and "Block
Scaling" of tcgen05.
"""

from kcc.targets import costs
from kcc.targets.facts import Card, Fragment, MatrixInstruction, Registers, ScaleFormat, Target

_WGMMA = MatrixInstruction(
    mnemonic="wgmma",
    unit="wgmma",
    dtypes=(),
    rows=16,
    columns=8,
    max_columns=256,
    depth=16,
    warps=4,
    operands="shared",
    result=Fragment(element=((0, 1), (8, 0)), lane=((0, 2), (0, 4), (1, 0), (2, 0), (4, 0))),
    products_per_cycle=2048,
    packs_weights=True,
)
_FP8 = ("fp8_e4m3", "fp8_e5m2")

SM_90A = Target(
    name="sm_90a",
    cards=("h100", "h200", "h800", "h20", "gh200"),
    isa="ptx",
    generation="hopper",
    suffix=".cubin",
    evidence="run on an H100",
    warp_lanes=32,
    max_threads=1024,
    max_grid_threads=None,
    warps_per_unit=64,
    workgroups_per_unit=32,
    registers=Registers(per_thread=255, per_scheduler=512, granule=8, operand_limit=255),
    shared_bytes=227 * 1024,
    portable_shared_bytes=None,
    shared_bytes_per_unit=228 * 1024,
    shared_bytes_reserved=1024,
    shared_granule_bytes=128,  # cuda_occupancy.h
    shared_bytes_per_cycle=128,
    matrix_stores=True,
    transposing_read=(),
    max_cluster=8,
    pipeline="specialised",
    copy_engine="tma",
    row_copies=False,
    ragged_rows=True,
    tensor_memory_columns=0,
    lane_shuffles=True,
    narrows=_FP8,
    widens=_FP8,
    pair_arithmetic=("bf16", "f16"),
    dependent_launch=True,
    split_barriers=False,
    atomic_bytes=2,
    atomic_types=("bf16", "f16", "f32"),
    lane_copy_bytes=(),
    matrix=(
        _WGMMA._replace(dtypes=("bf16",)),
        _WGMMA._replace(dtypes=("f16",)),
        # About 14 bits of each sum survive (DeepSeek-V3 Technical Report, section 3.3.2).
        _WGMMA._replace(dtypes=_FP8, depth=32, products_per_cycle=4096, exact_depth=128),
        _WGMMA._replace(dtypes=("int8",), depth=32, products_per_cycle=4096, sums="i32"),
    ),
    # An H100 SXM: the clock is what it holds under a matmul, and the bandwidths are measured.
    # The groups explain what cuOccupancyMaxActiveClusters gave for each size from 3 to 8.
    card=Card(
        units=132,
        clock_mhz=1650,
        memory_gb_per_s=3026,
        cache_bytes_per_cycle=56,
        cache_domains=1,
        unit_groups=(18, 18, 16, 16, 16, 16, 16, 8),
        is_timed=True,
        fills_slowly=True,
    ),
)

_ROWS_OF_LANES = ((1, 0), (2, 0), (4, 0), (8, 0), (16, 0))
SCALE_BLOCK = ((0, 1), (0, 2), (32, 0), (64, 0), *_ROWS_OF_LANES)
_MX = ScaleFormat(depth=32, dtype="e8m0", block=SCALE_BLOCK, lane=())
_NARROW = (*_FP8, "fp4_e2m1")


def _tcgen05(
    kind: str, dtypes: tuple[str, ...], depth: int, scales: ScaleFormat | None = None
) -> MatrixInstruction:
    """Every kind takes 32 bytes of each row, in the same time."""
    return _WGMMA._replace(
        mnemonic=f"tcgen05.mma.{kind}",
        unit="tcgen05",
        dtypes=dtypes,
        rows=32,
        depth=depth,
        result=Fragment(element=((0, 1), (0, 2), (0, 4)), lane=_ROWS_OF_LANES),
        products_per_cycle=256 * depth,
        scales=scales,
        packs_weights=False,
        pads_to_bytes=dtypes == _NARROW,
    )


SM_100A = SM_90A._replace(
    name="sm_100a",
    cards=("b200", "b100", "gb200"),
    generation="blackwell",
    evidence="simulated",
    matrix_stores=False,  # A lane reads a row of its own from tensor memory.
    max_cluster=16,
    narrows=_NARROW,
    row_copies=True,
    tensor_memory_columns=512,
    launch_control=True,
    matrix=(
        _tcgen05("f16", ("bf16",), 16),
        _tcgen05("f16", ("f16",), 16),
        _tcgen05("mxf4", ("fp4_e2m1",), 64, _MX),
        _tcgen05("mxf4nvf4", ("fp4_e2m1",), 64, _MX._replace(depth=16, dtype="fp8_e4m3")),
        _tcgen05("f8f6f4", _NARROW, 32),
        _tcgen05("mxf8f6f4", _NARROW, 32, _MX),
        _tcgen05("i8", ("int8",), 32)._replace(sums="i32"),
    ),
    # A B200, by its data sheet. This project has measured none of it.
    # ThunderKittens' authors report that clusters of four fill only 132 of its units.
    card=Card(
        units=148,
        clock_mhz=1800,
        memory_gb_per_s=7700,
        cache_bytes_per_cycle=56,
        cache_domains=1,
        stranded_units=16,
        costs=costs.B200,
    ),
)

# Code for a family runs on its later members too, which lack int8 (PTX ISA, `tcgen05.mma`).
SM_100F = SM_100A._replace(
    name="sm_100f",
    cards=("b300", "gb300"),
    matrix=tuple(each for each in SM_100A.matrix if each.sums != "i32"),
    # A B300 SXM6 has a B200's units and bandwidth.
    card=SM_100A.card._replace(costs=costs.B300),
)
