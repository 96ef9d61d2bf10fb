"""A case is one spec at one shape. One artifact for each (spec, N, K, groups) serves every M."""

import csv
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
H100_BYTES_PER_US = 3026e3
"""What a copy was measured to reach on an H100 SXM."""
LARGEST_M = 16384
LARGEST_GROUPED_M = 32768
"""Each token makes a row for several experts."""
GROUPED_BLOCKWISE = "grouped_blockwise"
GROUPED = {GROUPED_BLOCKWISE: "fp8_blockwise", "grouped_bf16": "bf16", "grouped_int4": "w4a16_int4"}
"""These have no file in specs/: each is another, with groups."""
_MORE_WEIGHTS = {
    "w4a16_mxfp4": {"b": {"dtype": "fp4_e2m1", "scale": "mx", "preshuffle": True}},
    "w4a16_nvfp4": {"b": {"dtype": "fp4_e2m1", "scale": "nvfp4", "preshuffle": True}},
    "w4a8_int4": {"a": {"dtype": "fp8_e4m3", "scale": "row"}},
}
"""Nor have these: each is w4a16_int4, with another operand."""
LOW_BIT = "w4a16_zero", *_MORE_WEIGHTS, "w8a8_int8"
"""Humming is their one peer."""


class Case(NamedTuple):
    spec: str
    m: int
    n: int
    k: int
    groups: int = 1

    @classmethod
    def from_row(cls, row: dict[str, str]) -> "Case":
        return cls(row["spec"], *(int(row[size]) for size in cls._fields[1:]))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def layer(self) -> "Case":
        """The same for all cases that share an artifact."""
        return self._replace(m=0)

    def __str__(self) -> str:
        groups = f" in {self.groups} groups" if self.groups > 1 else ""
        return f"{self.spec} {self.m}×{self.n}×{self.k}{groups}"


def read_rows(path: Path) -> list[dict[str, str]]:
    """Of a CSV file, in which a line that starts with # is a comment."""
    lines = path.read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


SUITE = [Case.from_row(row) for row in read_rows(ROOT / "bench/suite.csv")]


def spec_of(case: Case) -> dict[str, Any]:
    name, largest_m = case.spec, LARGEST_M
    if name in GROUPED:
        name, largest_m = GROUPED[name], LARGEST_GROUPED_M
    changes = _MORE_WEIGHTS.get(name, {})
    if name == "w4a16_int4":  # As every peer does.
        changes = {"math": {"round_weights": True}}
    if changes or name == "w4a16_exact":
        name = "w4a16_int4"
    groups = case.groups if case.groups > 1 else None
    shape = {"m": [1, largest_m], "n": case.n, "k": case.k, "groups": groups}
    spec = tomllib.loads((ROOT / "specs" / f"{name}.toml").read_text())
    return spec | changes | {"target": "h100", "shape": shape}
