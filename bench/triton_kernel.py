"""Triton's matmuls: a persistent one through tensor descriptors, and one through pointers."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

BAND_TILES = tl.constexpr(16)


@triton.jit
def persistent_matmul(a, b, out, m, n, k):
    tile_m: tl.constexpr = a.block_shape[0]
    tile_n: tl.constexpr = b.block_shape[0]
    rows, columns = tl.cdiv(m, tile_m), tl.cdiv(n, tile_n)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        row, column = tl.swizzle2d(tile // columns, tile % columns, rows, columns, BAND_TILES)
        total = tl.zeros((tile_m, tile_n), tl.float32)
        for depth in range(0, k, a.block_shape[1]):
            left, right = a.load([row * tile_m, depth]), b.load([column * tile_n, depth])
            total = tl.dot(left, right.T, total)
        out.store([row * tile_m, column * tile_n], total.to(out.dtype))


@triton.jit
def pointer_matmul(
    a,
    b,
    out,
    m,
    n,
    k,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
    whole_steps: tl.constexpr,
):
    """Rows past the end wrap round, so that only a ragged K needs a mask on the loads."""
    down, across, number = tl.cdiv(m, height), tl.cdiv(n, width), tl.program_id(0)
    row, column = tl.swizzle2d(number // across, number % across, down, across, BAND_TILES)
    rows = row * height + tl.arange(0, height)[:, None]
    columns = column * width + tl.arange(0, width)[None, :]
    depths = tl.arange(0, step)
    k, n = (
        k // 8 * 8,
        n // 8 * 8,
    )  # They are multiples already. Told so, Triton moves 16 bytes at once.
    lefts, rights = a + rows % m * k + depths[None, :], b + columns % n * k + depths[:, None]
    total = tl.zeros((height, width), tl.float32)
    for start in range(0, k, step):
        if whole_steps:
            left, right = tl.load(lefts), tl.load(rights)
        else:
            left = tl.load(lefts, depths[None, :] < k - start, 0.0)
            right = tl.load(rights, depths[:, None] < k - start, 0.0)
        total = tl.dot(left, right, total)
        lefts, rights = lefts + step, rights + step
    tl.store(out + rows * n + columns, total.to(out.dtype.element_ty), (rows < m) & (columns < n))


def compile_for(*target):
    """Compile the persistent one with a 128×256×64 tile, which needs no GPU."""
    boxes = {"a": [128, 64], "b": [256, 64], "out": [128, 256]}
    signature = {name: f"tensordesc<bf16{box}>" for name, box in boxes.items()}
    source = ASTSource(persistent_matmul, signature | dict.fromkeys("mnk", "i32"))
    triton.compile(source, target=GPUTarget(*target), options={"num_warps": 8, "num_stages": 3})
