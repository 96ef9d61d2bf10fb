"""What tests/gpu asks of expert layers and batches, written so that the simulator can be asked too.

PyTorch is imported late, since the tests that use this are collected without it.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import kcc
from tests.support.specs import changed, formatted

GATE = {"activation": "silu", "gated": True}
CLAMPED_GATE = """
gate, up = split(acc + bias, 1)
limited = min(gate, 7)
out = limited * sigmoid(1.702 * limited) * (clamp(up, -7, 7) + 1)
"""


class Machine(NamedTuple):
    device: str
    load: Callable
    capture: Callable
    """From a call to one that replays it."""


def _simulated(spec):
    """As much of an op as the benchmark uses."""
    from kcc.torch.simulated import on_cpu_tensors

    op = kcc.load(kcc.compile(spec), device="sim")
    bind = partial(partial, on_cpu_tensors(op))
    return SimpleNamespace(artifact=op.artifact, pack=op.pack, bind=bind)


def _captured(call):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return lambda keeps_packed_tensors=call: graph.replay()


CARD = Machine("cuda", lambda spec: kcc.load(kcc.compile(spec)), _captured)
SIMULATOR = Machine("cpu", _simulated, lambda call: call)


def layer_spec(format, count, choices, width, shape=None, target="sm_90a", **schedule):
    """With a SiLU gate. A narrow A is quantised from bf16."""
    spec = formatted(target, format, shape=shape, epilogue=GATE, **schedule)
    experts = {"count": count, "choices": choices, "width": width}
    source = {} if spec.a.dtype in ("bf16", "f16") else {"source": "bf16"}
    return changed(spec, experts=experts, a=source)


def as_in_gpt_oss(spec):
    """With both biases, and the clamped gate."""
    keys = spec.canonical() | {"epilogue": {"program": CLAMPED_GATE}}
    keys["inputs"] = {"bias": {"shape": ["groups", "n"], "dtype": "bf16"}}
    keys["experts"]["bias2"] = True
    return kcc.Spec(**keys)


def drawn(machine, op, shape, **options):
    from kcc.bench.batch import random_batch
    from kcc.bench.experts import random_layer

    spec = op.artifact.manifest.spec
    draw = random_layer if "experts" in spec else random_batch
    return draw(spec, *shape, device=machine.device, **options)


def assert_matches_torch_and_repeats(machine, op, shape, **options):
    """Both must match the product in f64, and a second call must give the first's bits."""
    from kcc.bench.measure import bound, check
    from kcc.bench.vendor import vendor

    tensors = drawn(machine, op, shape, **options)
    check("torch", vendor(tensors), tensors)
    check("kcc", call := bound(op, tensors), tensors)
    first = tensors.out.clone()
    tensors.out.fill_(1)
    call()
    assert tensors.out.equal(first) and first.any()


def assert_a_replay_follows_new_ids(machine, op, shape):
    import torch

    from kcc.bench.measure import bound, check

    layer, other = (drawn(machine, op, shape, seed=seed) for seed in (0, 1))
    replay, last = machine.capture(bound(op, layer)), layer.count - 1
    strays = torch.tensor([-1, layer.count, -(2**31), 2**31 - 1]).to(layer.ids)
    nowhere = strays[torch.arange(layer.ids.numel()).view(layer.ids.shape) % len(strays)]
    routings = {
        "other experts": other.ids,
        "one expert, repeated": torch.full_like(layer.ids, last),
        "half are not held": torch.where(other.ids % 2 == 0, other.ids, nowhere),
        "none is held": nowhere,
    }
    for ids in routings.values():
        layer.ids.copy_(ids)
        check("kcc", replay, layer, rows=len(ids))
    assert not layer.out.any()


def assert_a_replay_follows_new_counts(machine, op, shape):
    """The spec must have no packed tensor."""
    import torch

    from kcc.bench.measure import check

    batch, m = drawn(machine, op, shape), shape[0]
    counts = torch.full([len(batch.out)], m, dtype=torch.int32, device=machine.device)
    replay = machine.capture(op.bind(**batch.named(), counts=counts))
    check("kcc", replay, batch, rows=m)
    whole, rows = batch.out.clone(), torch.arange(m, device=machine.device)
    for pattern in [0, m, 1, m - 1, m // 2], [0], [m + 1, -1, 2**31 - 1, -(2**31), 2]:
        counts.copy_(torch.tensor((pattern * len(counts))[: len(counts)]))
        untouched = batch.out.fill_(12288).clone()
        replay()
        is_live = rows < counts[:, None]
        assert batch.out.equal(torch.where(is_live[..., None], whole, untouched)), pattern
