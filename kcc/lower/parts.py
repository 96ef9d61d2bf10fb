"""The table of parts. It is the only place that asks which mechanisms a target has."""

from collections.abc import Mapping
from functools import cache, lru_cache

from kcc.errors import SpecError
from kcc.lower.copies.async_lanes import AsyncLanes
from kcc.lower.copies.cp_async import CpAsyncGather
from kcc.lower.copies.lanes import Lanes
from kcc.lower.copies.scale_warps import ScaleWarps
from kcc.lower.copies.scale_words import ScaleWords
from kcc.lower.copies.tdm import Tdm
from kcc.lower.copies.tma import Tma, tma_for
from kcc.lower.interfaces import (
    Part,
    Parts,
    Prologue,
    RingMatrix,
    Split,
    StepCopy,
    StepMatrix,
    Store,
)
from kcc.lower.matrix.fragments import Fragments
from kcc.lower.matrix.ring_fragments import RingFragments
from kcc.lower.matrix.tcgen05 import Tcgen05, WideningTcgen05
from kcc.lower.matrix.wgmma import Wgmma
from kcc.lower.output.buffers import StoreThroughBuffers, StoreThroughRing
from kcc.lower.output.in_registers import StoreFromRegisters, fits_registers
from kcc.lower.output.rows import StoreByRows
from kcc.lower.pipelines.cooperative import Cooperative
from kcc.lower.pipelines.ping_pong import PingPong
from kcc.lower.pipelines.specialised import Specialised
from kcc.lower.plan import Pins, Plan, Rules, Schedule
from kcc.lower.problem import Epilogue, Problem
from kcc.lower.prologue import PrepareA
from kcc.lower.split_k.atomic import AtomicSplit
from kcc.lower.split_k.cluster import ClusterSplit
from kcc.lower.split_k.none import NoSplit
from kcc.lower.split_k.ordered import OrderedSplit

_RING_MATRICES: Mapping[str, RingMatrix] = {
    "wgmma": Wgmma(),
    "tcgen05": Tcgen05(),
    "fragments": RingFragments(),
}
_WIDENING_MATRICES: Mapping[str, RingMatrix] = {"tcgen05": WideningTcgen05()}
"""Those that need another form to widen B."""
_STEP_MATRICES: Mapping[str, StepMatrix] = {"fragments": Fragments()}
_STEP_COPIES: Mapping[str, StepCopy] = {"lanes": Lanes(), "tdm": Tdm(), "async lanes": AsyncLanes()}
_SPLITS: Mapping[str, Split] = {
    "cluster": ClusterSplit(),
    "ordered": OrderedSplit(),
    "atomic": AtomicSplit(),
}


class _NoClusterSplit(NoSplit):
    def key_rules(self, problem: Problem, schedule: Schedule) -> Rules:
        yield False, "reduction", f"{problem.target.name} cannot sum within a cluster"


_NO_SPLIT, _NO_CLUSTER_SPLIT = NoSplit(), _NoClusterSplit()
_BY_ROWS, _FROM_REGISTERS = StoreByRows(), StoreFromRegisters()
_NO_PROLOGUE, _PREPARE_A = Prologue(), PrepareA()


def parts_for(problem: Problem, keys: Pins) -> Parts:
    """`keys` need not be a whole schedule. Those left out get the plainest parts."""
    target, split = problem.target, _split(problem, keys)
    mechanisms = target.pipeline, problem.instruction.unit, target.copy_engine
    gathers_by_lanes = problem.operands[0].gathered and not target.row_copies
    store = None if stored_by(split, problem).is_copy else _finishing_store(problem, keys)
    prologue = _PREPARE_A if problem.preparation else _NO_PROLOGUE
    variants = gathers_by_lanes, problem.operands[1].widened, bool(keys.get("ping_pong"))
    tma = tma_for(problem, keys, runs_program=store is not None)
    if parts := _combine(*mechanisms, split, store, prologue, *variants, tma):
        return parts
    raise SpecError(
        "{} needs a {} pipeline that feeds {} by {}, which kcc lacks".format(
            target.name, *mechanisms
        )
    )


def parts_of(plan: Plan) -> Parts:
    return parts_for(plan.problem, vars(plan.schedule))


@lru_cache(maxsize=16)
def stored_by(split: Split, problem: Problem) -> Epilogue:
    """Kept, since an epilogue remembers its phases, and a search asks thousands of times."""
    return split.epilogue(problem)


def splits_for(problem: Problem) -> list[Split]:
    """Those that the target has, the best first."""
    return [each for name, each in _SPLITS.items() if _has_split(problem, name)]


def _finishing_store(problem: Problem, keys: Pins) -> Store:
    is_at_hand = problem.instruction.unit == "wgmma" and fits_registers(problem, keys)
    return _FROM_REGISTERS if is_at_hand else _BY_ROWS


def _has_split(problem: Problem, reduction: str) -> bool:
    return reduction != "cluster" or problem.instruction.unit == "wgmma"


def _split(problem: Problem, keys: Pins) -> Split:
    reduction = keys.get("reduction", "ordered")
    if not _has_split(problem, reduction):
        return _NO_CLUSTER_SPLIT
    # An atomic reduction adds to `out` even if there is only one chunk.
    return _SPLITS[reduction] if keys.get("split_k", 1) > 1 or reduction == "atomic" else _NO_SPLIT


@cache
def _combine(
    pipeline: str,
    unit: str,
    engine: str,
    split: Split,
    store: Store | None,
    prologue: Prologue,
    gathers_by_lanes: bool,
    widens: bool,
    ping_pong: bool,
    tma_kind: type[Tma],
) -> Parts | None:
    """With no `store`, the pipeline's usual one serves."""
    words = Part() if unit == "wgmma" else ScaleWords()  # Its scales become f32, one for a lane.
    if pipeline == "specialised" and unit in _RING_MATRICES and engine == "tma":
        matrix, tma, scales = _RING_MATRICES[unit], tma_kind(), ScaleWarps()
        matrix = _WIDENING_MATRICES.get(unit, matrix) if widens else matrix
        gather = [CpAsyncGather()] * gathers_by_lanes
        specialised = (PingPong if ping_pong else Specialised)(matrix, (tma, *gather, scales))
        return Parts(
            specialised,
            matrix,
            (*gather, tma, scales),
            store or StoreThroughBuffers(),
            split,
            prologue,
            words,
        )
    if pipeline == "cooperative" and unit in _STEP_MATRICES and engine in _STEP_COPIES:
        steps, copy = _STEP_MATRICES[unit], _STEP_COPIES[engine]
        store = store or StoreThroughRing()
        return Parts(Cooperative(steps, copy), steps, (copy,), store, split, prologue, words)
    return None
