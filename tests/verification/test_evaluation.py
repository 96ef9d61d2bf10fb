"""The reference reads and evaluates programs as the manual says."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

import kcc
from kcc.verification.evaluation import evaluate, remembering
from kcc.verification.inputs import Input
from kcc.verification.intervals import Interval, exactly
from kcc.verification.program import parse, program_of

NAN, INF = math.nan, math.inf


def run(text, acc, columns=None, **inputs):
    """One row. `acc` and each input is a list, or an interval."""
    given = {
        name: it if isinstance(it, Interval) else exactly([it])
        for name, it in (inputs | {"acc": acc}).items()
    }
    program, n = parse(text, tuple(inputs)), given["acc"].low.shape[1]
    sources = {name: lambda at, it=it: it.part(np.s_[:, at]) for name, it in given.items()}
    columns = np.arange(int(n * program.width("out"))) if columns is None else np.array(columns)
    return evaluate(program, "out", n, columns, sources).part(0)


def between(low, high):
    return Interval(np.float32([[low]]), np.float32([[high]]))


@pytest.mark.parametrize(
    ("text", "acc", "expected"),
    [
        ("out = -acc * 2 + 1", [1, -3], [-1, 7]),
        ("out = acc + 1", [2**24, 2**24 + 2], [2**24, 2**24 + 4]),
        ("out = acc / 3", [1], [11184811 * 2.0**-25]),
        ("out = acc * acc - 1", [1 + 2**-12], [2**-11]),  # Fused, it would keep 2^-24 more.
        ("out = (acc < 1) + 2 * (acc <= 1) + 4 * (acc == 1)", [0, 1, 2, NAN], [3, 6, 0, 0]),
        ("out = (acc > 1) + 2 * (acc >= 1) + 4 * (acc != 1)", [0, 1, 2, NAN], [4, 2, 7, 4]),
        ("out = 0 < acc <= 2", [0, 1, 2, 3], [0, 1, 1, 0]),
        ("out = where(acc, column, 9)", [0, -0.0, 5, NAN], [9, 9, 2, 3]),
        ("out = clamp(acc, -1, 2)", [-INF, 0.5, 3, NAN], [-1, 0.5, 2, NAN]),
        ("out = min(acc, 2, column) + max(acc, 0)", [-1, 5, 5, 5], [-1, 6, 7, 7]),
        ("out = relu(acc) + abs(acc)", [-2, 3, NAN], [2, 6, NAN]),
        ("out = acc / acc", [0, 3, INF], [NAN, 1, NAN]),
        ("out = acc - acc", [INF], [NAN]),
        ("out = round(acc, 'bf16')", [257, 259, 261], [256, 260, 260]),
        ("out = round(acc, 'f16')", [2049, 65520], [2048, INF]),
        ("out, _ = split(acc)", range(8), [0, 1, 2, 3]),
        ("_, out = split(acc, 2)", range(8), [2, 3, 6, 7]),
        ("x, y = split(acc, 1)\nout = join(y, x)", range(6), [1, 3, 5, 0, 2, 4]),
        ("x, y = split(acc)\nout = join(x, y, 2)", range(8), [0, 1, 4, 5, 2, 3, 6, 7]),
        ("_, y = split(acc + column)\nout = y + 10 * column", [0] * 4, [2, 13]),
        ("x, _ = split(acc)\nout = join(x, column, 1)", [7] * 4, [7, 0, 7, 1]),
        ("out = block_max(acc, 2)", [1, 2, -3, -4, 5, NAN], [2, 2, -3, -3, NAN, NAN]),
        ("out = block_sum(acc, 4)", [2**24, 0, 1, 1], [2**24 + 2] * 4),  # Not from the left.
        ("out = block_sum(acc, 4)", [2**24, 1, 0, 1], [2**24] * 4),  # Nor by halves.
    ],
)
def test_what_ieee_defines_is_exact(text, acc, expected):
    for end in run(text, list(acc)):
        np.testing.assert_array_equal(end, expected)


@pytest.mark.parametrize(
    ("name", "x", "value", "error"),
    [
        ("sqrt", 2, 1.4142135624, 2**-22),
        ("rsqrt", 2, 0.7071067812, 2**-22),
        ("exp", -3, 0.0497870684, 21 * 2**-24),
        ("log", 10, 2.3025850930, 2**-21),
        ("tanh", 0.5, 0.4621171573, 2**-18),
        ("sigmoid", 1, 0.7310585786, 13 * 2**-24),
        ("silu", -1, -0.2689414214, 13 * 2**-24),
        ("gelu", 1, 0.8413447461, 1e-6),
        ("gelu_tanh", 1, 0.8411919906, 16 * 2**-24),
    ],
)
def test_an_approximation_has_no_more_room_than_the_manual_gives(name, x, value, error):
    ((low,), (high,)) = run(f"out = {name}(acc)", [x])
    room = abs(value) * (error + 2**-24)
    assert value - room <= float(low) < value < float(high) <= value + room


@pytest.mark.parametrize(
    ("text", "acc", "expected"),
    [
        ("out = acc * -2", (1, 3), (-6, -2)),
        ("out = abs(acc)", (-1, 3), (0, 3)),
        ("out = acc > 2", (1, 3), (0, 1)),
        ("out = acc > 0.5", (1, 3), (1, 1)),
        ("out = where(acc > 2, 5, -7)", (1, 3), (-7, 5)),
        ("out = round(acc, 'bf16')", (255.9, 256.9), (256, 256)),
        ("out = 6 / acc", (2, 3), (2, 3)),
        ("out = 6 / acc", (-1, 3), (-INF, INF)),
        ("out = clamp(sqrt(acc), 0, 1)", (-1, 3), (-INF, INF)),  # It may be NaN.
        ("out = sqrt(acc)", (-3, -1), (NAN, NAN)),
        ("out = where(acc > 0, acc, 1 / 0)", (1, 3), (1, 3)),
    ],
)
def test_intervals_are_tight(text, acc, expected):
    np.testing.assert_array_equal(np.ravel(run(text, between(*acc))), expected)


@pytest.mark.parametrize(
    "expression",
    [
        *(f"acc {sign} y" for sign in ("+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=")),
        *(f"{name}(acc)" for name in ("abs", "exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid")),
        *(f"{name}(acc)" for name in ("silu", "gelu", "gelu_tanh")),
        "min(acc, y)",
        "where(acc, y, 3)",
        "max(acc / y, 1)",
        "acc - y <= 3e38 * 2",
        "where(acc > 0, sqrt(y), log(y))",
    ],
)
def test_an_interval_holds_the_result_of_any_point_within_its_operands(expression):
    points = [-INF, -3e38, -90, -2, -1.25, -0.75, -1e-40, 0, 1e-40, 0.5, 1, 90, 3e38, INF]
    random, text = np.random.default_rng(0), f"out = {expression}"
    triples = np.sort(random.choice(np.float32(points), (2, 3, 1, 20_000)), axis=1)
    triples[:, :, :, ::50] = np.where(random.random((2, 1, 1, 400)) < 0.5, NAN, 1)
    acc, y = (Interval(low, high) for low, _, high in triples)
    wide = run(text, acc, y=y)
    for first, second in product(*triples):
        for end in run(text, exactly(first), y=exactly(second)):
            assert wide.holds(end).all()
    assert wide.unknown.mean() < 0.9


def test_some_columns_need_only_their_own_sums():
    text = "x, y = split(acc + column)\np, q = split(block_sum(x * y, 4), 2)\nout = join(q, p, 1)"
    acc = np.arange(32.0)
    whole = run(text, acc).low
    acc[np.r_[:8, 12:24, 28:32]] = NAN
    assert list(run(text, acc, [9, 10]).low) == list(whole[9:11])


def test_an_input_follows_its_axes():
    values, groups, rows = np.arange(24).reshape(2, 4, 3), np.array([0, 1]), np.array([3, 0])
    found = Input(("groups", "m", 3), values).at(groups, rows, np.array([2, 3, 7]))
    assert found.low.tolist() == [[11, 9, 10], [14, 12, 13]]


def test_the_four_keys_are_the_manual_s_program():
    keys = {"bias": True, "activation": "relu", "gated": True, "residual": True}
    program = program_of({"epilogue": keys})
    assert program.input_widths == {"bias": 1, "residual": Fraction(1, 2)}
    given = {"acc": [1, -5, 3, 4], "bias": [1, 1, 2, 2], "residual": [10, 20]}
    sources = {name: lambda at, it=it: exactly([np.take(it, at)]) for name, it in given.items()}
    assert evaluate(program, "out", 4, np.arange(2), sources).low.tolist() == [[20, 20]]


@pytest.mark.parametrize(
    ("text", "multiple", "stretches"),
    [
        ("out = acc", 1, 1),
        ("out, _ = split(acc, 64)", 128, 1),
        ("x, _ = split(acc)\nout = block_sum(x, 16)", 32, 2),
        ("x, y = split(acc, 4)\nout = join(x, y)", 8, 1),
    ],
)
def test_what_a_program_asks_of_n_and_of_a_tile(text, multiple, stretches):
    assert (parse(text).multiple, parse(text).tile_stretches) == (multiple, stretches)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("out = __import__('os').getcwd()", "line 1: this kcc has no reference for `__import__"),
        ("x = acc\nout = tan(x)", "line 2: this kcc has no reference for `tan"),
        ("import os", "no assignment"),
        ("out = (acc", "cannot be read"),
        ("out = acc\0", "cannot be read"),
        ("out = 1" + "0" * 400, "cannot be read"),
        ("out = " + "-" * 5000 + "acc", "cannot be read"),
        ("out = acc" + " + 1" * 200, "form a chain"),
        ("out = acc" + " " * 20_000, "at most 16,384 characters"),
        (7, "must be a text"),
        ("out = bias", "bias has no value"),
        ("out = acc\nout = acc", "out has a value already"),
        ("x = acc", "never assigns out"),
        ("x, _ = split(acc)\nout = x + acc", "line 2: the widths"),
        ("out = join(acc, acc)", "2 times as wide"),
        ("out = block_sum(acc, 24)", "a power of two"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_text_in_an_artifact_is_a_clear_error(text, message):
    with pytest.raises(kcc.Error, match=message):
        program_of({"epilogue": {"program": text}})


@pytest.mark.parametrize("width", [0, 1])
def test_a_source_that_is_remembered_gives_each_column_once(width):
    asked = []

    def source(columns):
        asked.extend(columns.tolist())
        low = exactly([columns, -columns])
        return Interval(low.low, low.low + width) if width else low

    remembered = remembering(source)
    for columns in [4, 5], [0, 1, 9], [1, 2, 5, 9], [0, 4]:
        found, low = remembered(np.array(columns)), np.array([columns, np.negative(columns)])
        np.testing.assert_array_equal(found, [low, low + width])
        assert found.is_exact == (not width)
    assert asked == [4, 5, 0, 1, 9, 2]
