"""`kcc verify` over many cases: workers, remembered passes, and cases that cannot be run."""

import json
import shutil

import pytest

import kcc
from kcc.cli import main
from kcc.runtime.artifact import read_artifact
from kcc.verification.batch import _lost
from kcc.verification.trial import Trial
from tests.support.specs import dense, formatted

SHAPE, HUGE = ("--shape", "40x27x72"), ("--shape", "99999x99999x8")


@pytest.fixture
def path(tmp_path, monkeypatch):
    """An artifact, and a cache that is empty."""
    built = kcc.compile(dense("gfx950", tile=[32, 32, 64], load="dma"))
    monkeypatch.setenv("KCC_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copy(built, tmp_path / "op.hsaco")


@pytest.fixture
def verify(path, capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["verify", str(path), "-j", "1", *map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def racy(path, tmp_path):
    (tmp_path / "racy.s").write_text(read_artifact(path).assembly.replace("s_barrier", ""))
    return "--asm", tmp_path / "racy.s"


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def test_the_report_does_not_depend_on_the_number_of_workers(verify, racy):
    arguments = "--shape", "70x70x520", *HUGE, *SHAPE, "--shape", "1x1x8", *racy
    status, report = verify(*arguments)
    assert status == 1 and len(report["cases"]) == 4
    assert verify(*arguments, "-j", "2") == (status, report)


def test_a_pass_is_remembered_whole_and_says_so(verify, path, capsys, monkeypatch):
    _, first = verify(*SHAPE)
    monkeypatch.setattr(Trial, "run", raising(AssertionError("it ran again")))
    status, second = verify(*SHAPE)
    assert (status, first["remembered"], second["remembered"]) == (0, False, True)
    assert second["cases"] == first["cases"]
    assert main(["verify", str(path), *SHAPE]) == 0
    assert "remembered" in capsys.readouterr().out


def test_whatever_decides_a_result_is_in_its_key(verify, racy, monkeypatch):
    assert verify(*SHAPE)[0] == 0
    assert verify(*SHAPE, *racy)[0] == 1
    assert not verify("--shape", "1x1x8")[1]["remembered"]
    for name, value in ("numpy.__version__", "99"), ("kcc.cache.keys.source_hash", lambda: "new"):
        monkeypatch.setattr(name, value)
        assert [verify(*SHAPE)[1]["remembered"] for _ in range(2)] == [False, True]


def test_no_cache_neither_reads_nor_writes(verify):
    options = ["--no-cache"], [], ["--no-cache"], []
    found = [verify(*SHAPE, *each)[1]["remembered"] for each in options]
    assert found == [False, False, False, True]


def test_only_a_pass_is_remembered(verify, racy, tmp_path):
    assert [verify(*SHAPE, *each)[0] for each in (racy, HUGE)] == [1, 3]
    assert not (tmp_path / "cache").exists()


def test_the_cache_checks_and_evicts_passes_like_its_other_files(verify, tmp_path, monkeypatch):
    monkeypatch.setattr("kcc.cache.eviction.GRACE_SECONDS", 0)
    verify(*SHAPE)
    assert main(["cache", "verify"]) == 0
    (stored,) = tmp_path.glob("cache/objects/*/" + "?" * 64)
    stored.write_bytes(stored.read_bytes().replace(b"0.0", b"1.0"))
    assert main(["cache", "verify"]) == 1
    assert [verify(*SHAPE)[1]["remembered"] for _ in range(2)] == [False, True]
    assert main(["cache", "gc", "--max-size", "0"]) == 0
    assert not verify(*SHAPE)[1]["remembered"]


def test_an_unwritable_cache_is_no_error(verify, path, monkeypatch):
    monkeypatch.setenv("KCC_CACHE_DIR", str(path / "below a file"))
    assert verify(*SHAPE)[0] == 0


def test_a_case_that_is_too_large_is_not_run_and_the_others_are(verify, path, capsys):
    status, report = verify(*HUGE, *SHAPE)
    huge, small = report["cases"]
    assert (status, report["ok"], small["ok"], small["not_run"]) == (3, False, True, None)
    assert (huge["ok"], huge["hazards"], huge["faults"]) == (False, [], [])
    assert "GiB of tensors" in huge["not_run"]
    assert main(["verify", str(path), *HUGE]) == 3
    said = capsys.readouterr().out
    assert "could not run 1 of 1 cases. Nothing was run." in said
    assert "FAILED" not in said and "WRONG" not in said


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("kcc.verification.runner.Trial.run", raising(MemoryError()), "memory ran out"),
        ("kcc.sim.driver.MAX_CLUSTERS", 1, "at most 1 clusters"),
        ("kcc.verification.batch._perform", lambda task: _lost(task, "Killed"), "died (Killed)"),
    ],
)
def test_a_want_of_resources_is_not_held_against_the_kernel(
    verify, monkeypatch, name, value, reason
):
    monkeypatch.setattr(name, value)
    status, report = verify(*SHAPE)
    (case,) = report["cases"]
    assert (status, case["faults"]) == (3, []) and reason in case["not_run"]


def test_a_case_that_was_moved_to_whole_words_is_remembered_as_it_ran(verify, path):
    shutil.copy(kcc.compile(formatted("gfx950", "mxfp4", tile=[32, 32, 256])), path)
    (status, first), (_, again) = verify(), verify()
    assert status == 0 and again["remembered"] and again["cases"] == first["cases"]
