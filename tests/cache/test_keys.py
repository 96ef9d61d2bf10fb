"""Whatever decides an artifact's bytes changes its key, and nothing else does."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import llvmlite
import pytest

import kcc
from kcc.build import Job
from kcc.emit import toolchain
from kcc.frontend.document import merged
from tests.support.cache.stand_in import run_kcc
from tests.support.spec_texts import EXAMPLES, leaves

HEAVY = {"pydantic", "rich", "numpy", "llvmlite", "tomllib", "subprocess", "kcc.manifest"}


def test_a_second_build_hits(spec):
    first, second = Job(spec).build(), Job(spec).build()
    assert (first.cached, second.cached) == (False, True)
    assert (first.entry, first.image) == (second.entry, second.image)


def test_a_comment_or_another_spelling_hits(spec):
    entry = Job(spec).build().entry
    spec.write_text("# Tuned.\n" + spec.read_text().replace("bf16", "BFloat16"))
    for source in (spec, tomllib.loads(spec.read_text()), Job(spec).spec):
        built = Job(source, target="mi355x").build()
        assert (built.cached, built.entry) == (True, entry)


def test_each_key_of_the_spec_misses(spec):
    base = tomllib.loads(spec.read_text()) | {"epilogue": {}}
    changes = dict(pair for text in EXAMPLES.values() for pair in leaves(tomllib.loads(text)))
    changes |= {"name": "other", "target": "gfx942", "a.dtype": "f16", "b.dtype": "f16"}
    spec.write_text(json.dumps(base))
    Job(spec).build()
    for key, value in changes.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        spec.write_text(json.dumps(merged(base, value)))
        with suppress(kcc.SpecError):  # Some keys cannot stand alone. Only a miss finds that out.
            assert not Job(spec).build().cached, key


def test_each_override_misses(spec):
    Job(spec).build()
    assert not Job(spec, target="gfx942").build().cached
    assert not Job(spec, settings=["shape.n=8", "shape.n=16"]).build().cached
    assert not Job(spec, settings=["shape.n=16", "shape.n=8"]).build().cached


def test_a_file_name_that_names_the_kernel_misses(spec):
    spec.write_text(spec.read_text().replace('name = "qkv"', ""))
    assert Job(spec).build().entry.name == "spec"
    assert Job(spec.rename("down.toml")).build().entry.name == "down"


def test_another_assembler_misses(spec, tmp_path, monkeypatch):
    ptxas = tmp_path / "ptxas"
    monkeypatch.setattr(toolchain, "find_tool", lambda name: ptxas)

    def hits_with(banner):
        ptxas.write_text(f"#!/bin/sh\necho {banner}\n")
        ptxas.chmod(0o755)
        return Job(spec, target="h100").build().cached

    assert [hits_with("V13.0.88"), hits_with("V13.1.100")] == [False, False]
    assert hits_with("reinstalled V13.0.88")


def test_another_llvm_misses(spec, monkeypatch):
    Job(spec).build()
    monkeypatch.setattr(toolchain, "stamp", lambda: ["another install"])
    monkeypatch.setattr(llvmlite, "__version__", "0.50.99")
    assert not Job(spec).build().cached


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("emit/toolchain.py", "", ""),
        ("emit/toolchain.py", "(12, 9)", "(12, 8)"),
        ("emit/assemble.py", '"-v"', '"-g"'),
        ("lower/search/h100_trees.json", "rows", "tiles"),
    ],
    ids=["nothing", "code", "a flag of ptxas", "the cost model's data"],
)
def test_a_copy_of_kcc_hits_unless_its_code_differs(spec, tmp_path, module, old, new):
    copy = tmp_path / "install" / "kcc"
    shutil.copytree(Path(kcc.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))

    def cached(install):
        environment = os.environ | {"PYTHONPATH": str(install)}
        return json.loads(run_kcc("compile", spec, "--json", env=environment).stdout)["cached"]

    assert not cached(copy.parent)
    source = copy / module
    source.write_text(source.read_text().replace(old, new))
    (copy / "emit" / ".#toolchain.py").symlink_to("an editor's lock")
    assert cached(copy.parent.rename(tmp_path / "elsewhere")) == (old == new)


def test_a_hit_imports_nothing_heavy(spec):
    script = "import sys, kcc.cli; kcc.cli.main(); print(*sys.modules)"
    arguments = ["compile", spec, "-o", "out.hsaco"]
    assert run_kcc(*arguments).returncode == 0
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert done.stderr == b""
    assert HEAVY & set(done.stdout.decode().split()) == set()
