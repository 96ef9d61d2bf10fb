"""The file of times, and the tables that summarise it."""

import re

import pytest

from bench import results
from bench.cases import LOW_BIT, ROOT, Case
from bench.layers import SPECS, draw
from bench.report import report
from bench.results import AFTER_ORDINARY, BACK_TO_BACK, Timing

PUBLISHED = dict.fromkeys(SPECS, 12) | dict.fromkeys(LOW_BIT, 4)
"""How many layers were asked of each spec."""


def timed(spec, m, times):
    """Each rival has microseconds or a failure. An ordinary kernel adds 10 to kcc's alone."""
    case = Case(spec, m, 256, 512)
    return [
        Timing(case, rival, {}, us)
        if isinstance(us, str)
        else Timing(case, rival, {BACK_TO_BACK: us, AFTER_ORDINARY: us + 10 * (rival == "kcc")})
        for rival, us in times.items()
    ]


def rows(timings, title):
    """Their cells after the peers: back to back, and then after an ordinary kernel."""
    lines = (line for line in report(timings).splitlines() if line.startswith(f"| {title} |"))
    return [[cell.strip() for cell in line.split("|")[3:-1]] for line in lines]


def test_a_row_has_the_mean_the_share_and_the_worst_against_the_fastest_peer():
    timings = [
        *timed("bf16", 1, {"kcc": 10, "torch": 90, "triton/a": 80, "triton/b": 85}),
        *timed("bf16", 2, {"kcc": 10, "torch": 5, "triton/a": 6}),
        *timed("bf16", 3, {"kcc": 100, "torch": 97, "triton/a": 99}),
    ]
    assert rows(timings, "bf16") == [
        ["3", "1.57", "66%", "0.50", "2×256×512"],
        ["3", "0.96", "33%", "0.25", "2×256×512"],
    ]
    assert report(timings).endswith("Every rival ran in every case, and matched the reference.")


def test_a_row_takes_only_its_own_sizes_and_peers():
    timings = [
        timing
        for m in (128, 129, 511, 512)
        for timing in timed("fp8_blockwise", m, {"kcc": 100, "torch": 1, "deepgemm/pdl": m})
    ]
    assert rows(timings, "fp8_blockwise, M ≤ 128")[0][:2] == ["1", "1.28"]
    assert rows(timings, "fp8_blockwise, M ≥ 512")[0][:2] == ["1", "5.12"]
    assert rows(timings, "bf16") == []


@pytest.mark.parametrize("rival", ["kcc", "humming/pdl"])
def test_a_case_that_lacks_a_library_is_left_out_and_named(rival):
    times = {"kcc": 10, "torch/bf16": 30, "humming/pdl": 20}
    timings = timed("w4a16_int4", 1, times)
    for m in 2, 3:
        timings += timed("w4a16_int4", m, times | {rival: "it broke"})
    assert rows(timings, "w4a16_int4")[0][:2] == ["1 of 3", "2.00"]
    assert report(timings).endswith(
        f"{rival} has no time for w4a16_int4 2×256×512 and 1 more: it broke"
    )


def test_a_library_that_ran_in_one_of_its_ways_counts():
    timings = timed("bf16", 1, {"kcc": 10, "torch": 30, "triton/a": "too big", "triton/b": 20})
    assert rows(timings, "bf16")[0][:2] == ["1", "2.00"]
    assert "triton/a has no time" in report(timings)


def test_a_run_that_is_cut_short_keeps_its_times_and_failures(tmp_path):
    timings = timed("bf16", 1, {"kcc": 1.25, "torch": 'a "reason", with a comma'})

    def interrupted():
        yield from timings
        raise RuntimeError

    with pytest.raises(RuntimeError):
        results.write(tmp_path / "new/times.csv", "a heading", interrupted())
    assert results.read(tmp_path / "new/times.csv") == timings


def test_the_published_tables_are_those_of_a_whole_draw():
    path = ROOT / "bench/results/held_out.csv"
    timings, page = results.read(path), (ROOT / "docs/performance.md").read_text()
    tables, _failures = report(timings).rsplit("\n\n", 1)
    assert tables in page
    seed = int(re.search(r"seed (\d+)", path.read_text())[1])
    assert f"seed {seed}" in page
    draws = (draw(seed, [spec], count, held_out=True) for spec, count in PUBLISHED.items())
    assert list(results.by_case(timings)) == [case for each in draws for case in each]
