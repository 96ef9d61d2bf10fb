"""The C loader and Python's, over the stand-in driver: the same launches, and the same refusals."""

import random
import re
from dataclasses import replace

import pytest

from kcc.expression import OPERATORS
from kcc.manifest import Launch, Requirement, Route, Scalar
from kcc.runtime.artifact import parse_artifact
from tests.support.export.building import ARGUMENT, OK, TARGET, WORKSPACE, Caller, hollow
from tests.support.export.calls import (
    PythonLoader,
    c_can_spell,
    comparable,
    compare,
    launch_command,
    parameter_sizes,
    seeded_calls,
    sound_call,
)
from tests.support.fused_specs import fused, most_tensors, packed_mx
from tests.support.paths import ROOT
from tests.support.runtime import samples
from tests.support.runtime.planned import planned
from tests.support.specs import changed, example, formatted

TILE = {"tile": [128, 128, 128]}
FUSED = {"bias": True, "residual": True, "activation": "silu", "gated": True}
SPECS = {
    "dense": [formatted(target, "bf16") for target in ("sm_90a", "gfx942")],
    "blockwise": [formatted(target, "fp8_blockwise", **TILE) for target in ("sm_90a", "gfx950")],
    "indexed": [
        formatted(target, "bf16", gather=True, scatter=True, tile=[128, 128, 64])
        for target in ("sm_100a", "gfx942")
    ],
    "grouped": [
        formatted(target, "fp8_ptpc", shape={"groups": 5}, epilogue={"bias": True}, **TILE)
        for target in ("sm_90a", "gfx950")
    ],
    "split": [
        formatted(target, "bf16", epilogue=FUSED, split_k=4, tile=[128, 128, 64])
        for target in ("sm_90a", "gfx1250")
    ],
    "optional": [formatted("sm_100a", "nvfp4", preshuffle=True, tile=[128, 128, 256])],
    "padded": [formatted("sm_100a", "mxfp8_mxfp4", shape={"m": [1, 300], "n": 512}, **TILE)],
    "layer": [formatted("sm_90a", "bf16", shape={"m": [1, 4096], "n": 1024, "k": 512})],
    "zero": [example("w4a16_zero", tile=[16, 128, 128])],
    "int8": [changed(example("w8a8_int8", **TILE), target="gfx942")],
    "fused": [fused("sm_90a")],
    "quantised": [packed_mx("gfx950", "bf16")],
    "most": [most_tensors("sm_100a", split_k=2, reduction="ordered")],
}


def made_up():
    """What no plan does: each operator on numbers of both signs, narrow scalars, and failures."""
    left, right = ("sub", "m", 40), ("sub", ("mul", 2, ("mod", "n", 7)), 5)
    values = [Scalar(8, (operator, left, right)) for operator in OPERATORS if operator != "blend"]
    # It takes no negative number, and shows its arithmetic only if both are large and near.
    near = (("add", 10**6, ("mul", ("mod", size, 997), 1009)) for size in "mn")
    values += Scalar(8, ("blend", *near)), Scalar(8, ("blend", "m", ("mod", "n", 2)))
    values += Scalar(1, ("sub", ("mod", "k", 440), 150)), Scalar(2, ("mul", "m", 16))
    launch = Launch("narrow", (("mod", "n", 11), "units", "resident"), tuple(values))
    few, odd = Requirement(("le", "m", 2000), "m must be small"), Requirement(("mod", "n", 2), "?")
    routes = (
        Route((few,), "m", (launch,)),
        Route((few, odd), 16, (replace(launch, symbol="wide"),)),
        Route((), 0, (replace(launch, symbol="huge"),)),
    )
    kernels = (
        samples.kernel("narrow"),
        samples.kernel("wide", cluster_size=16),
        samples.kernel("huge", threads=2048),
    )
    return samples.manifest(routes=routes, kernels=kernels)


FOR_ONE_DEVICE = "layer", "zero", "int8", "fused", "quantised", "most"
"""On 132 units, Python looks up a layer's route, and C weighs them all."""
FORMAT_1 = {"sm_90a": "linear.cubin", "gfx950": "linear.hsaco"}
CASES = [("made_up", "sm_90a")] + [(name, it.target) for name in SPECS for it in SPECS[name]]
CASES += [("format_1", target) for target in FORMAT_1]


@pytest.fixture(scope="module")
def caller(tmp_path_factory, drivers):
    images = {name: {it.target: hollow(planned(it)) for it in SPECS[name]} for name in SPECS}
    images["made_up"] = {"sm_90a": hollow(made_up())}
    stored = ROOT / "tests/stored/1"
    images["format_1"] = {target: (stored / file).read_bytes() for target, file in FORMAT_1.items()}
    return Caller(tmp_path_factory.mktemp("caller"), images, drivers)


@pytest.fixture(scope="module")
def python(tmp_path_factory, drivers):
    return PythonLoader(tmp_path_factory.mktemp("python"))


def artifact_of(caller, name, target):
    return parse_artifact(caller.images[name][target], name)


def test_both_loaders_answer_alike(caller, python):
    messages = set()
    for name, target in CASES:
        answers = [
            answer
            for units in ((132,) if name in FOR_ONE_DEVICE else (1, 78, 132))
            for answer in compare(caller, python, name, target, units, count=70)
        ]
        launches = [line for _, _, journal in answers for line in journal]
        symbols = {re.search(r"symbol=(\w+)", line)[1] for line in launches}
        assert len(launches) > (15 if name in FOR_ONE_DEVICE else 40), (name, target)
        assert len(symbols) >= {"dense": 4, "layer": 3, "split": 2, "made_up": 2}.get(name, 1)
        messages |= {message for _, message, _ in answers}
    for refusal in (
        *("must have rank", "must be from", "must be a multiple of", "n must be 512", "for m ="),
        *("as op.pack", "none may be negative", "rows must start on", "rows must not overlap"),
        *("null address", "must start on a", "so it must not", "must be the same view"),
        *("must lie within 2 GiB", "m must be small; or the kernel must fit on the device"),
        *("needs a grid of", "must fit 1 bytes", "workspace has 100 bytes", "workspace starts at"),
        *("bias has dtype 4; it must be 0 or KCC_DTYPE_BF16 or", "on a 8-byte", "overlaps b_scale"),
        *("out overlaps workspace", "cuLaunchKernelEx failed", "hipModuleLaunchKernel failed"),
        *("out overlaps coarse_scale", "the last two axes of out_scale must be contiguous"),
    ):
        assert any(refusal in message for message in messages), refusal


def test_the_comparison_fires(caller, python, monkeypatch):
    monkeypatch.setitem(OPERATORS, "div", lambda left, right: int(left / right))
    with pytest.raises(AssertionError):
        compare(caller, python, "made_up", "sm_90a", 132, count=70)


@pytest.mark.parametrize("target", ["sm_90a", "gfx1250"])
def test_both_loaders_size_a_workspace_alike(caller, python, target):
    python.open(artifact_of(caller, "split", target), 132)
    shapes = [(4, 384, 7168), (1, 2, 8), (1000, 4098, 72), (0, 384, 64), (2**30, 2**12, 2**12)]
    asked = [f"size split {m} {n} {k}" for m, n, k in (*shapes, (4, 384, 2**31), (-1, 2, 8))]
    *sizes, deep, negative = caller(f"device {target} 132", "open 0", *asked)[2:]
    assert sizes == [(OK, str(python.op.workspace_bytes(*shape)), []) for shape in shapes]
    assert sizes[0][1] == str(4 * 4 * 384 * 4)
    least = 1 if target == "sm_90a" else 8
    assert deep == (ARGUMENT, f"k = 2147483648; k must be from {least} to 2147418112", [])
    assert negative[0] == ARGUMENT


def test_a_workspace_is_the_callers_to_give(caller):
    manifest = artifact_of(caller, "split", "sm_90a").manifest
    tensors = sound_call(manifest, random.Random(0))
    del tensors["workspace"]
    status, message, journal = caller("open 0", launch_command("split", manifest, tensors))[1]
    assert (status, journal) == (WORKSPACE, [])
    assert message.startswith("workspace has 0 bytes, and this call needs ")


def test_an_entry_without_the_devices_target(caller):
    assert caller("open 0", "size padded 1 512 128")[1] == (
        *(TARGET, "device 0 is sm_90a; padded was compiled for sm_100a"),
        [],
    )


def test_wild_numbers_are_refused_or_served_as_python_would(caller, python):
    """UBSan ends the program at any signed overflow or division by zero."""
    wild = [2**63 - 1, 2**63 - 16, 2**62, 2**61, 2**40, 2**31 - 2**16, 1, 0]
    draw, outcomes = random.Random(0), set()
    for name, target in CASES:
        artifact = artifact_of(caller, name, target)
        manifest = replace(artifact.manifest, name=name)
        calls = [tensors for tensors, _ in seeded_calls(manifest, name, 40)]
        for tensors in calls:
            victim = draw.choice([each for each in tensors.values() if each.shape])
            old, new = draw.choice(victim.shape + victim.strides_bytes[:-1]), draw.choice(wild)
            for each, tensor in tensors.items():  # Wherever it occurs, so that shapes still agree.
                strides = [new if it == old else it for it in tensor.strides_bytes[:-1]]
                tensors[each] = replace(
                    tensor,
                    address=draw.choice([tensor.address] * 30 + [2**64 - 256, 2**63 - 256]),
                    shape=tuple(new if it == old else it for it in tensor.shape),
                    strides_bytes=(*strides, *tensor.strides_bytes[-1:]),
                )
        calls = [tensors for tensors in calls if c_can_spell(manifest, tensors)]
        setup = f"device {target} 132", "open 0", f"parameters {parameter_sizes(manifest)}"
        answers = caller(*setup, *(launch_command(name, manifest, each) for each in calls))[3:]
        python.open(replace(artifact, manifest=manifest), 132)
        for tensors, answer in zip(calls, answers, strict=True):
            too_large = answer == (ARGUMENT, "this call is too large for 64-bit arithmetic", [])
            outcomes.add("too large" if too_large else answer[0])
            assert too_large or comparable(answer) == comparable(python.launch(tensors)), tensors
    assert {"too large", OK, ARGUMENT} <= outcomes


def test_a_negative_extent_is_refused(caller):
    tensors = samples.problem(m=-4)
    answer = caller("open 0", launch_command("made_up", made_up(), tensors))[1]
    assert answer == (ARGUMENT, "a has shape [-4, 16]; no extent may be negative", [])
