"""What a spec with `shape.batch` may not say."""

import pytest

import kcc
from kcc.frontend import revise_spec

BASE = {"target": "h100", "a": {"dtype": "bf16"}, "b": {"dtype": "bf16"}}
OWN_ROWS = "shape.batch gives each matrix of B its own rows"
SCALED = "epilogue.program=out = acc * v"


@pytest.mark.parametrize(
    ("changes", "key", "reason"),
    [
        (["shape.batch=0"], "shape.batch", "from 1 to 65535"),
        (["shape.batch=65536"], "shape.batch", "from 1 to 65535"),
        (["shape.batch=[1,4]"], "shape.batch", "from 1 to 65535"),
        (["shape.batch=4", "shape.groups=4"], "shape.groups", OWN_ROWS),
        (["shape.batch=4", "a.gather=true"], "a.gather", OWN_ROWS),
        (["shape.batch=4", "out.scatter=true"], "out.scatter", OWN_ROWS),
        (
            ["shape.batch=4", "experts.count=4", "experts.choices=2", "experts.width=64"],
            "shape.batch",
            "routes its tokens itself",
        ),
        ([SCALED, 'inputs.v.shape=["batch"]'], "inputs.v.shape", "shape.batch is not given"),
        (
            ["shape.groups=4", SCALED, 'inputs.v.shape=["batch","n"]'],
            "inputs.v.shape",
            'shape.batch is not given; try ["groups", "n"]',
        ),
        (
            ["shape.batch=4", SCALED, 'inputs.v.shape=["groups","n"]'],
            "inputs.v.shape",
            'shape.groups is not given; try ["batch", "n"]',
        ),
        (
            ["shape.batch=4", SCALED, 'inputs.v.shape=["m","batch"]'],
            "inputs.v.shape",
            '"batch" may come first',
        ),
    ],
)
def test_a_refusal_names_the_key_and_the_reason(changes, key, reason):
    with pytest.raises(kcc.SpecError) as caught:
        revise_spec(BASE, settings=changes)
    (message,) = str(caught.value).split("\n")
    assert message.startswith(key) and reason in message


def test_no_input_may_be_named_counts():
    changes = "shape.batch=4", "epilogue.program=out = acc * counts", "inputs.counts.shape=[]"
    with pytest.raises(kcc.SpecError, match=r"inputs\.counts"):
        revise_spec(BASE, settings=changes)


def test_a_layer_with_more_slots_than_can_be_counted_is_refused():
    settings = "experts.count=4", "experts.choices=2", "experts.width=64", f"shape.m={2**30}"
    with pytest.raises(kcc.SpecError, match=r"shape.m starts at 1073741824.*at most \d+ tokens"):
        kcc.compile(revise_spec(BASE, settings=settings))
