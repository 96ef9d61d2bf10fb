"""Quantising, as more of the graph: from a value to its elements and its scales, still in f32.

Storing them then rounds each to its type, to nearest even, and saturates. The recipes are stated in
docs/reference/quantising.md, and must be followed to the bit.
"""

from math import frexp

from kcc.dtypes import MINIFLOATS, DType
from kcc.frontend import Scale
from kcc.frontend.program.nodes import Node, Reduce, apply
from kcc.frontend.sections import ScaleRounding

_LEAST_MAXIMUM = 1e-10
"""So that a block of zeros has a scale that can be divided by."""
_LARGEST_INT8, _LARGEST_F32 = 127, 2.0**128 - 2.0**104


def divided(value: Node, scale: Node) -> Node:
    """A scale serves many values, which then share its reciprocal."""
    return apply("quotient", value, scale, apply("divide", 1.0, scale))


def f32_scale(maximum: Node, dtype: DType) -> Node:
    return apply("divide", apply("max", maximum, _LEAST_MAXIMUM), _largest(dtype))


def in_blocks(
    value: Node,
    dtype: DType,
    scale: Scale,
    rounding: ScaleRounding,
    global_scale: Node | None,
    is_ragged: bool,
) -> tuple[Node, Node]:
    """The elements and the scales. Only NVFP4 has a `global_scale`."""
    maximum = Reduce((apply("abs", value),), "max", scale.block[1], is_ragged)
    if global_scale:
        wanted = apply("divide", apply("multiply", global_scale, maximum), _largest(dtype))
        scales = apply("round_to_fp8_e4m3", wanted)
        elements = divided(apply("multiply", value, global_scale), scales)
        return apply("where", apply("equal", scales, 0.0), 0.0, elements), scales
    if scale.dtype == "f32":
        scales = f32_scale(maximum, dtype)
        # No value exceeds the maximum. If that is infinite, a reciprocal of 0 decides the result.
        divisor, reciprocal = apply("min", scales, _LARGEST_F32), apply("divide", 1.0, scales)
        return apply("finite_quotient", value, divisor, reciprocal), scales
    half, exponent = frexp(_largest(dtype))
    # The least significand with which a block's maximum takes the next power of two.
    threshold = {"up": 2 * half + 2**-23, "ocp": 2.0, "aiter": 1.75}[rounding]
    scales = apply("power_of_two_scale", maximum, threshold, exponent - 1)
    return apply("multiply", value, apply("divide", 1.0, scales)), scales


def _largest(dtype: DType) -> float:
    return MINIFLOATS[dtype.name].largest if dtype.name in MINIFLOATS else _LARGEST_INT8
