"""The libraries that kcc is timed against. docs/performance.md says how to install them.

Each is given its operands in the layout that it likes best, and converting them is not timed.
Where a library has several ways to do a case, each is a rival, and its fastest counts. Humming and
DeepGEMM are imported late, so that a run without one reports it as missing and goes on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch.nn.functional import ScalingType, pad
from triton.tools.tensor_descriptor import TensorDescriptor

from bench.cases import GROUPED_BLOCKWISE, LOW_BIT, Case, spec_of
from bench.triton_kernel import persistent_matmul
from kcc.bench.tensors import Operand, Tensors, torch_dtype
from kcc.bench.vendor import Call, vendor
from kcc.dtypes import scale_of

# (m, n, k), warps and stages, by the largest M that they are worth trying on.
_TRITON_CONFIGURATIONS = {
    64: [((16, 32, 256), 4, 6), ((16, 64, 256), 4, 5)],
    1024: [((64, 64, 128), 4, 6), ((128, 128, 64), 8, 5), ((128, 256, 64), 8, 3)],
    2**31: [((128, 256, 64), 8, 3)],
}
_LARGEST_INT4PACK_M = 128
"""From M = 16 or so it is slower than a bf16 matmul, and its time goes on rising with M."""
_DEEPGEMM_ALIGNMENT = 128
"""Of a group's first row, in its contiguous layout."""
_HUMMING_TYPES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "fp8_e4m3": "float8e4m3",
    "e8m0": "float8e8m0",
    "fp4_e2m1": "float4e2m1",
    "int8": "int8",
    "int4": "int4",
}


def _unchanged(b: Operand) -> Operand:
    return b


class Rival(NamedTuple):
    bind: Callable[[Tensors], Call]
    convert: Callable[[Operand], Any] = _unchanged
    """It is run once for each B of a layer, and `bind` finds its result in B's place."""
    compiles: bool = False
    """Whether a first call at a shape may run a compiler, which is worth doing in parallel."""


@dataclass(frozen=True)
class Padded:
    """A call whose result has extra rows. Picking out the real ones is not timed."""

    call: Call
    out: Any
    real_rows: Any

    def __call__(self) -> None:
        self.call()

    def result(self) -> Any:
        self.out.fill_(float("nan"))
        self.call()
        return self.out.flatten(0, -2)[self.real_rows]


def peers_for(case: Case) -> dict[str, Rival]:
    """PDL is programmatic dependent launch: a kernel may start before the one ahead of it ends."""

    def compiled(name: str, bind: Any, convert: Any = _unchanged) -> dict[str, Rival]:
        return {
            name + suffix: Rival(partial(bind, pdl=pdl), convert, compiles=True)
            for suffix, pdl in (("plain", False), ("pdl", True))
        }

    if case.spec == "bf16":
        configurations = next(it for most, it in _TRITON_CONFIGURATIONS.items() if case.m <= most)
        return {"torch": Rival(vendor)} | {
            f"triton/{tile[0]}x{tile[1]}": Rival(partial(_triton, tile, *rest), compiles=True)
            for tile, *rest in configurations
        }
    if case.spec == "fp8_blockwise":
        return {"torch": Rival(_torch_blockwise), **compiled("deepgemm/", _deepgemm)}
    if case.spec == GROUPED_BLOCKWISE:  # PyTorch has no such matmul for this card.
        contiguous = compiled("deepgemm/contiguous_", _deepgemm_contiguous)
        return contiguous | compiled("deepgemm/masked_", _deepgemm_masked)
    humming = compiled("humming/", _humming, HummingWeights(case.layer))
    if case.spec in LOW_BIT:
        return humming
    if case.spec in ("w4a16_int4", "w4a16_exact"):
        peers = {"torch/bf16": Rival(vendor, _dequantised)}
        if case.m <= _LARGEST_INT4PACK_M:
            peers["torch/int4"] = Rival(_torch_int4, _int4pack)
        return peers | humming
    return {"torch": Rival(vendor)}


def _triton(tile: tuple[int, int, int], warps: int, stages: int, tensors: Tensors) -> Call:
    a, b, out = tensors.a.values, tensors.b.values, tensors.out
    (m, n), (tile_m, tile_n, tile_k) = out.shape, tile
    boxes = [tile_m, tile_k], [tile_n, tile_k], [tile_m, tile_n]
    descriptors = list(map(TensorDescriptor.from_tensor, (a, b, out), boxes))
    units = torch.cuda.get_device_properties().multi_processor_count
    grid = min(units, triton.cdiv(m, tile_m) * triton.cdiv(n, tile_n))

    def call() -> None:
        sizes = m, n, a.shape[1]
        persistent_matmul[(grid,)](*descriptors, *sizes, num_warps=warps, num_stages=stages)

    return call


def _torch_blockwise(tensors: Tensors) -> Call:
    """cuBLAS wants M, and the number of B's scales along K, to be multiples of four."""
    (a, a_scales, *_), (b, b_scales, *_), m = tensors.a, tensors.b, len(tensors.out)
    extra_rows = 0, 0, 0, -m % 4
    a = pad(a.view(torch.uint8), extra_rows).view(a.dtype)
    a_scales = pad(a_scales, extra_rows).T.contiguous().T
    b_scales = pad(b_scales, (0, -b_scales.shape[1] % 4)).T
    out = tensors.out.new_empty(len(a), len(b))
    # For each operand: its scales, their blocks, and no swizzle. This form takes an `out`.
    of_a = [a_scales], [ScalingType.BlockWise1x128.value], []
    of_b = [b_scales], [ScalingType.BlockWise128x128.value], []
    call = partial(torch._scaled_mm_v2, a, b.T, *of_a, *of_b, None, out.dtype, out=out)
    return Padded(call, out, slice(m))


def _dequantised(b: Operand) -> Operand:
    return Operand(b.exact().bfloat16(), None, (0, 0))


def _int4pack(b: Operand) -> Operand:
    """It takes the high nibble first, and a zero point beside each scale."""
    values = torch._convert_weight_to_int4pack(b.values << 4 | b.values >> 4, 8)
    scales = torch.stack([b.scales.T, torch.zeros_like(b.scales.T)], -1).contiguous()
    return b._replace(values=values, scales=scales)


def _torch_int4(tensors: Tensors) -> Call:
    values, scales, (_, group_size), *_ = tensors.b
    return partial(torch._weight_int4pack_mm, tensors.a.values, values, group_size, scales)


@dataclass(frozen=True)
class HummingWeights:
    """Converts B to a layer of Humming's, which is padded as vLLM pads it."""

    layer: Case

    def __call__(self, b: Operand) -> Any:
        from humming.layer import HummingLayer

        with torch.device("cuda"):
            layer = HummingLayer(
                self.layer.n, self.layer.k, pad_n_to_multiple=256, **self.options()
            )
        layer.load_from_tensors(self.tensors(b))
        layer.transform()
        return layer

    def options(self) -> dict[str, Any]:
        spec = spec_of(self.layer)
        (_, group_size), scale_type = scale_of(spec["b"]["scale"])
        weights = {"dtype": _HUMMING_TYPES[spec["b"]["dtype"]], "group_size": group_size}
        weights["has_zero_point"] = spec["b"].get("zero", False)
        if group_size:  # Its scales by row have the output's type.
            weights["scale_dtype"] = _HUMMING_TYPES[scale_type]
        if scale_type == "fp8_e4m3":
            weights["scale_2_type"] = "tensor"
        return {
            "weight_config": weights,
            "input_config": {"dtype": _HUMMING_TYPES[spec["a"]["dtype"]]},
            "torch_dtype": torch_dtype(spec["out"]["dtype"]),
        }

    @staticmethod
    def tensors(b: Operand) -> dict[str, Any]:
        """Its 4-bit codes and their order are kcc's. Its int8 has 128 added."""
        values = b.values if b.nibbles else b.values.view(torch.uint8) ^ 128
        tensors = {"weight": values.view(torch.int32), "weight_scale": b.scales}
        if b.zeros is not None:  # They are packed along N.
            pairs = b.zeros[0::2] | b.zeros[1::2] << 4
            tensors["zero_point"] = pairs.T.contiguous().view(torch.int32).T
        if b.scales.dtype == torch.float8_e4m3fn:
            tensors["weight_scale_2"] = torch.ones(1, device=values.device)
        return tensors


def _humming(tensors: Tensors, pdl: bool) -> Call:
    """Unless it is given this M's configuration, it compiles those of every M."""
    from humming.tune import get_heuristics_config

    layer, a = tensors.b, tensors.a.values
    tuning = get_heuristics_config(layer.humming_config, len(a)) | {"use_pdl": pdl}
    return partial(
        layer, a, outputs=tensors.out, input_scale=tensors.a.scales, tuning_config=tuning
    )


def _deepgemm(tensors: Tensors, pdl: bool) -> Call:
    return _deepgemm_call("fp8_gemm_nt", pdl, tensors.a, tensors.b, tensors.out)


def _deepgemm_contiguous(tensors: Tensors, pdl: bool) -> Call:
    """Its layout for prefill: each group's rows are padded, and each row names its group."""
    counts = _rows_per_group(tensors)
    heights = counts + -counts % _DEEPGEMM_ALIGNMENT
    a, out, rows, groups = _spread(tensors, heights)
    labels = torch.full([len(out)], -1, dtype=torch.int32, device="cuda")
    labels[rows] = groups.int()
    function = "m_grouped_fp8_gemm_nt_contiguous"
    return Padded(_deepgemm_call(function, pdl, a, tensors.b, out, labels), out, rows)


def _deepgemm_masked(tensors: Tensors, pdl: bool) -> Call:
    """Its layout for decoding: every group has room for the same number of rows."""
    counts = _rows_per_group(tensors)
    height = triton.cdiv(int(counts.max()), _DEEPGEMM_ALIGNMENT) * _DEEPGEMM_ALIGNMENT
    a, out, rows, _ = _spread(tensors, torch.full_like(counts, height))
    values, scales, out = (it.unflatten(0, (-1, height)) for it in (a.values, a.scales, out))
    a, mean_rows = a._replace(values=values, scales=scales), triton.cdiv(len(rows), len(counts))
    function = "m_grouped_fp8_gemm_nt_masked"
    return Padded(_deepgemm_call(function, pdl, a, tensors.b, out, counts, mean_rows), out, rows)


def _rows_per_group(tensors: Tensors) -> Any:
    return tensors.offsets.diff(prepend=tensors.offsets.new_zeros(1))


def _spread(tensors: Tensors, heights: Any) -> tuple[Operand, Any, Any, Any]:
    """A and out with those heights for the groups, and the place and group of each real row."""
    positions = torch.arange(len(tensors.out), device="cuda")
    groups, gaps = tensors.groups_of(positions), heights - _rows_per_group(tensors)
    rows, total = positions + (gaps.cumsum(0) - gaps)[groups], int(heights.sum())

    def padded(source: Any) -> Any:
        bits = source.view(torch.uint8)
        return bits.new_zeros(total, bits.shape[1]).index_copy_(0, rows, bits).view(source.dtype)

    a = tensors.a._replace(values=padded(tensors.a.values), scales=padded(tensors.a.scales))
    return a, tensors.out.new_empty(total, tensors.out.shape[1]), rows, groups


def _deepgemm_call(name: str, pdl: bool, a: Operand, b: Operand, *arguments: Any) -> Call:
    """Given A's scales by rows, it would transpose them in a kernel of their own."""
    import deep_gemm

    a_scales = deep_gemm.get_mn_major_tma_aligned_tensor(a.scales)

    def call() -> None:
        deep_gemm.set_pdl(pdl)
        getattr(deep_gemm, name)((a.values, a_scales), (b.values, b.scales), *arguments)

    return call
