"""An expert layer's two matmuls, each as an ordinary spec with groups.

Their rows are *slots*: one for each choice of each token. The first gathers the tokens, runs the
epilogue and writes the *middle* in A's type. The second reads that as its own A.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kcc.dtypes import DTYPES, MAX_SIZE
from kcc.errors import SpecError, naming
from kcc.frontend.document import Document
from kcc.frontend.program.parser import BLOCK_RUNS
from kcc.frontend.sections import Experts, OperandA
from kcc.frontend.spec import Spec

MOST_SLOTS = MAX_SIZE // 2
"""So that a loop over them can step past the last."""
_MIDDLE_BLOCK = 128


def experts_of(spec: Spec) -> Experts:
    assert spec.experts, "the spec is of one matmul"
    return spec.experts


def token_range(spec: Spec) -> tuple[int, int]:
    most = MOST_SLOTS // experts_of(spec).choices
    low, high = spec.shape.m or (0, most)
    if low > most:
        raise SpecError(f"shape.m starts at {low}, and this layer takes at most {most} tokens")
    return low, min(high, most)


def matmuls_of(spec: Spec, tokens: tuple[int, int] | None = None) -> tuple[Spec, Spec]:
    """For this range of tokens, or else the spec's."""
    experts, keys, middle = experts_of(spec), spec.canonical(), _middle(spec.a)
    del keys["experts"]
    slots = [each * experts.choices for each in tokens or token_range(spec)]
    rows, sizes = {"m": slots, "groups": experts.count}, keys.get("shape", {})
    columns = experts.width << spec.program().widths.of_results[0].halvings
    first = keys | {"a": keys["a"] | {"gather": True}, "out": middle}
    first["shape"] = sizes | rows | {"n": columns}
    second = keys | {"a": middle, **_second_epilogue(spec, middle)}
    second["shape"] = sizes | rows | {"k": experts.width}
    with speaking_of(spec, 1):  # Its faults can be put in the layer's own terms, so they go first.
        down = Spec.model_validate(second)
    with speaking_of(spec, 0):
        return Spec.model_validate(first), down


@contextmanager
def speaking_of(spec: Spec, matmul: int) -> Iterator[None]:
    """Say which matmul an error is about, since its keys are not quite the layer's."""
    names = "the first matmul, whose out is the middle", "the second matmul, whose A is the middle"
    with naming(names[matmul]):
        try:
            yield
        except SpecError as error:
            text, scale = str(error), _middle(spec.a).get("scale")
            if matmul:
                text = text.replace("shape.k", "experts.width")
            elif scale and "has no schedule" in text:
                run = scale["block"][1]
                text += f". A tile must hold whole blocks of {run} columns of the middle; "
                text += f"try a.scale = {{ block = [1, {run // 2}] }}"
            raise SpecError(text) from None


def _middle(a: OperandA) -> Document:
    """No tile sees a whole row, so where A has no blocks of its own, the middle gets some."""
    if DTYPES[a.dtype].bits == 16:
        return {"dtype": a.dtype}
    columns, dtype = (a.scale.block[1], a.scale.dtype) if a.scale else (0, "f32")
    scale = {
        "block": [1, columns if columns in BLOCK_RUNS else _MIDDLE_BLOCK],
        "dtype": dtype if DTYPES[dtype].bits == 8 else "f32",
    }
    # Packed scales are for matrix instructions that apply them, which take those of 8 bits.
    return {"dtype": a.dtype, "scale": scale, "preshuffle": DTYPES[dtype].bits == 8}


def _second_epilogue(spec: Spec, middle: Document) -> Document:
    has_bias = experts_of(spec).bias2
    if middle.get("scale", {}).get("dtype") != "fp8_e4m3":
        return {"inputs": {}, "epilogue": {"bias": has_bias}}
    # NVFP4's elements were multiplied by the middle's global scale.
    inputs: Document = {"divisor": {"shape": []}}
    inputs |= {"bias": {"shape": ["groups", "n"], "dtype": spec.out.dtype}} if has_bias else {}
    program = "out = acc * (1 / divisor)" + " + bias" * has_bias
    return {"inputs": inputs, "epilogue": {"program": program}}
