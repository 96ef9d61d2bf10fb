"""Judge each mutant of a kernel: the simulator must catch it, or an argument must excuse it.

Each side checks the other, so the simulator must also pass the mutants that are excused.
"""

from collections import Counter
from dataclasses import replace

from kcc.runtime.artifact import steals_tiles
from kcc.verification import run_cases
from kcc.verification.cases import Tiling
from tests.support.checks import quick_cases
from tests.support.mutation import needless_amdgcn, needless_ptx
from tests.support.mutation.mutants import lines_of, mutants
from tests.support.mutation.needless_amdgcn import DEAD_READ


def why_needless(lines, mutant):
    arguments = needless_amdgcn if mutant.before.startswith("s_") else needless_ptx
    return arguments.why_needless(lines, mutant)


def _cases(artifact):
    """Those of `kcc verify` that a schedule bears on, with the likeliest to show a hazard first."""
    cases = {case.purpose: case for case in quick_cases(artifact)}
    first = cases["several tiles"]
    if first.tiles_each == 3:  # One column of tiles is enough, and takes half the time.
        (m, _, k), tiling = first.shape, Tiling.of(artifact.manifest, *artifact.manifest.routes)
        first = replace(first, shape=(m, tiling.span[1], k))
    # As in "order of tiles". Over a long K, the ring of tiles also orders the ring of responses.
    # With four tiles, a kernel also ends in its second buffer of sums.
    # And only if K is short does one span of scales start straight after another.
    (m, n, _), (_, _, k) = first.shape, cases["smallest"].shape
    short = replace(first, shape=(m + m // 2, n, k), tiles_each=4, offsets=None)
    likely = [short] * steals_tiles(artifact, artifact.manifest.kernels[0].symbol)
    return list(dict.fromkeys([first, *likely, cases["K wraps the ring"], *cases.values(), short]))


def _first_failure(artifact, lines, cases):
    edited = replace(artifact, assembly="\n".join(lines))
    for case in cases:
        (outcome,) = run_cases(edited, [case]).outcomes
        if not outcome.ok:  # A wrong number would be luck, and a refusal a broken mutant.
            assert outcome.hazards and "cannot simulate" not in outcome.hazards[0], outcome
            return outcome
    return None


def _combined(lines, excused):
    """Texts that between them hold all those mutants, and that the arguments still call safe.

    A pass takes every case, so it costs far more than a catch. Two waits that imply each other
    end up in different texts.
    """
    while excused:
        text, later = excused[0].applied_to(lines), []
        for mutant in excused[1:]:
            is_untouched = text[mutant.index] == mutant.before
            if is_untouched and why_needless(text, mutant) not in (None, DEAD_READ):
                text = mutant.applied_to(text)
            else:
                later.append(mutant)
        yield text
        excused = later


def judge_mutants(artifact):
    """How many were caught or excused by each argument, and the mutants that were neither."""
    lines, cases = lines_of(artifact), _cases(artifact)
    tally, excused, survivors, telling_cases = Counter(), [], [], {cases[0]}
    for mutant in mutants(lines):
        if reason := why_needless(lines, mutant):
            tally[reason] += 1
            # The simulator forgives no race for being idle, so it may well catch a dead read.
            excused += [mutant] * (reason != DEAD_READ)
        elif failure := _first_failure(artifact, mutant.applied_to(lines), cases):
            tally["caught"] += 1
            telling_cases.add(failure.case)
            cases.sort(key=lambda case: case != failure.case)  # Neighbours tend to fail alike.
        else:
            survivors.append(mutant)
    # This also shows that those cases do not fail whatever the text.
    for text in list(_combined(lines, excused)) or [lines]:
        failure = _first_failure(artifact, text, [case for case in cases if case in telling_cases])
        assert not failure, f"only excused mutants are applied, and yet {failure.hazards[0]}"
    assert tally["caught"] > tally.total() / 3
    return tally, survivors
