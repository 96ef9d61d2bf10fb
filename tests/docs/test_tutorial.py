"""Follow the tutorial as a new user would: in an empty folder, with an empty cache.

Its last step needs a card, and is in tests/gpu/test_tutorial.py.
"""

import os
import re
import subprocess
import sys
from doctest import ELLIPSIS, NORMALIZE_WHITESPACE, OutputChecker
from pathlib import Path

import pytest

from tests.support.manual import TUTORIAL, code_blocks


def without_choices(text):
    """Which kernels there are, their figures and their ranges of M all move with the planner."""
    text = re.sub(r"kcc_\w+", "kcc_", re.sub(r"\d+ (kernels|workgroups)", r"0 \1", text))
    text = re.sub(r"(?m)^(kcc_ .*iB +\d+) .*(\n +\d.*)*", r"\1", text)
    text = re.sub(r"(?m)^kcc_ .*", lambda row: re.sub(r" +\d+", " 0", row[0]), text)
    return re.sub(r"(?m)^(kcc_ .*\n)\1+", r"\1", text)


def shows(shown, printed):
    """`...` stands for any text."""
    flags = ELLIPSIS | NORMALIZE_WHITESPACE
    return OutputChecker().check_output(without_choices(shown), without_choices(printed), flags)


def test_it_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("KCC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)
    commands, left_out = [], []
    for block in code_blocks(TUTORIAL):
        if block.file_name:
            Path(block.file_name).write_text(block.text, encoding="utf-8")
        elif block.language == "console":
            command, shown = block.text.removeprefix("$ ").split("\n", 1)
            done = subprocess.run(
                command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            assert shows(shown, done.stdout), f"$ {command}\n{done.stdout}"
            assert done.returncode == (2 if shown.startswith("Error:") else 0), command
            commands.append(command)
        else:
            left_out.append(block.text)
    assert "python call.py" in commands
    assert ['device="cuda"' in text for text in left_out] == [True]


@pytest.mark.parametrize(
    ("printed", "matches"),
    [
        ("kcc_8x64   30 KiB\nmore\npassed 1 of 1\n", True),
        ("kcc_16x64 128 KiB\nmore\npassed 1 of 1\n", True),
        ("kcc_8x64   30 KiB\nkcc_8x64_split2 9 KiB\nmore\npassed 1 of 1\n", True),
        ("more\npassed 1 of 1\n", False),
        ("kcc_8x64   30 MiB\nmore\npassed 1 of 1\n", False),
        ("kcc_8x64   30 KiB\nmore\npassed 0 of 1\n", False),
        ("kcc_8x64   30 KiB\nmore\npassed 1 of 1\nWarning: more\n", False),
    ],
)
def test_only_the_planners_choices_may_differ(printed, matches):
    assert shows("kcc_8x64   30 KiB\n...\npassed 1 of 1\n", printed) == matches
