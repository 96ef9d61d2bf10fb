"""The replay notices a change in a kernel, a route or a message, and names it."""

import json

import pytest
from click.testing import CliRunner

from bench.replay import __main__ as command
from bench.replay.compare import differences
from bench.replay.corpus import corpus
from bench.replay.probe import Probe
from kcc import Spec
from kcc.lower.output import functions
from kcc.lower.plan import rules
from kcc.lower.search import fitted
from tests.support.specs import dense

CASES = {
    "built": dense(
        "sm_90a", tile=[64, 16, 16], cluster=[1, 1], epilogue={"activation": "gelu_tanh"}
    ),
    "refused": dense("sm_90a", tile=[64, 16, 16], split_k=65),
}


def record():
    probe = Probe(assembles=False)
    return {name: probe.record({"spec": spec.canonical()}) for name, spec in CASES.items()}


@pytest.mark.parametrize(
    ("module", "name", "value", "expected"),
    [
        (functions, "_GELU_CUBIC", 0.04, "built: kernel kcc_bf16_64x16x16 differs at line "),
        (fitted, "_SECTOR_BYTES", 64, "built: route to kcc_bf16_64x16x16 differs at line "),
        (rules, "MAX_SPLIT_K", 32, "refused: message differs at line 1\n    - "),
    ],
)
def test_a_change_is_named(monkeypatch, module, name, value, expected):
    before = record()
    assert list(differences(before, record())) == []
    monkeypatch.setattr(module, name, value)
    (line,) = differences(before, record())
    assert line.startswith(expected)


def test_a_case_that_becomes_a_refusal_shows_the_message():
    found = differences({"case": {"kernel k": "text"}}, {"case": {"message": "no"}})
    assert list(found) == ["case: kernel k is gone", "case: message is new: no"]


def test_the_corpus_is_fixed_and_has_every_key():
    specs = [case["spec"] for case in corpus().values()]
    assert json.dumps(corpus()) == json.dumps(corpus())
    for table, field in Spec.model_fields.items():
        keys = getattr(field.annotation, "model_fields", {}).keys()
        assert not keys or keys == {key for spec in specs for key in spec.get(table, ())}


@pytest.mark.parametrize(("new", "status"), [("old text", 0), ("new text", 1)])
def test_the_command_fails_on_a_difference(monkeypatch, new, status):
    def recorded(commit, *_):
        text = "old text" if commit == "OLD" else new
        return {"cases": {"case": {"kernel k": text}}, "planning_seconds": 1}

    monkeypatch.setattr(command, "_record", recorded)
    result = CliRunner().invoke(command.main, ["OLD"])
    assert (result.exit_code, f"{status} differences" in result.output) == (status, True)
