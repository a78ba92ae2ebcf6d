"""What would make a step slow or too large on a GPU, as far as the CPU can show it."""

import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raytrain.spec import cost, load_spec
from raytrain.spec.families import FAMILIES
from raytrain.training import validation
from raytrain.training.building import build_learner
from raytrain.training.fast import attention, graphs
from raytrain.training.objectives import fused_loss, token_metrics
from raytrain.training.process_group import ProcessGroup
from tests.support.graph_stand_in import WAITS_FOR_THE_DEVICE
from tests.support.samples import tiny_spec

CPU = torch.device("cpu")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        self.counts[operation.overloadpacket.__name__] += not operation.is_view
        return operation(*arguments, **(named or {}))


def calls_of_a_step(spec, logged=False):
    learner = build_learner(spec, 256, CPU, ProcessGroup())
    batch = np.random.default_rng(0).integers(0, 257, (spec.train.batch_size, spec.train.seq_len + 1))
    learner.step(1, batch, 1e-3)
    with Calls() as calls:
        learner.step(2, batch, 1e-3, logged=logged)
    return +calls.counts


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        *([f"model.family={name}", "model.config.pad_token_id=0"] for name in FAMILIES),
        ["model.config.rope_scaling={rope_type: dynamic, factor: 2.0}"],
        ["train.precision=fp16", "train.fused_loss=true", "train.micro_batch_size=3"],
        ["recipe=tuned"],
        ["optimizer.name=muon", "train.activation_checkpointing=true", "train.mask_end_tokens=true"],
    ],
    ids=" ".join,
)
def test_no_step_record_or_pass_of_a_validation_waits_for_the_device(changes, packed):
    learner = build_learner(tiny_spec("unread", overrides=changes), 256, CPU, ProcessGroup(), packed=packed)
    learner.step(1, rows(4), 1e-3)
    calls, reads = costs_of(
        lambda: learner.numbers(learner.step(2, rows(4), 1e-3, logged=True), with_metrics=True)
    )
    assert calls > 50
    assert reads == 0
    calls, reads = costs_of(lambda: learner.validator.sums([rows(8)], list))
    assert calls > 50
    assert reads == 1


def test_a_nano_step_keeps_to_its_budget_of_calls(monkeypatch):
    monkeypatch.setattr(attention, "MAX_HEAD_FOR_FP32", 0)  # as on a GPU
    changes = "model={preset: nano}", "train.precision=bf16", "train.fused_loss=true", "optimizer.name=adamw"
    spec = tiny_spec("unread", overrides=changes)
    usual, logged = calls_of_a_step(spec).total(), calls_of_a_step(spec, logged=True).total()
    assert 300 < usual <= 740 and logged <= usual + 10


class Reads(TorchFunctionMode):
    """On the CPU these reach no operator, and on a GPU each would wait for the device."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), named=None):
        self.count += function.__name__ in (
            "tolist",
            "item",
            "numpy",
            "cpu",
            "__bool__",
            "__float__",
            "__int__",
        )
        return function(*arguments, **(named or {}))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(attention, "MAX_HEAD_FOR_FP32", 0)
    for sizes in (validation.MICRO_BATCHES_IN_A_PASS, fused_loss.CHUNK_LOGITS, token_metrics.CHUNK_LOGITS):
        monkeypatch.setitem(sizes, "cpu", sizes["cuda"])


def nano_learner():
    changes = "model={preset: nano}", "train.precision=bf16", "train.fused_loss=true", "optimizer.name=adamw"
    return build_learner(tiny_spec("unread", overrides=changes), 256, CPU, ProcessGroup())


def rows(count):
    return np.random.default_rng(count).integers(0, 257, (count, 33))


def costs_of(work):
    with Reads() as reads, Calls() as calls:
        work()
    assert not (+calls.counts).keys() & {*WAITS_FOR_THE_DEVICE}
    return calls.counts.total(), reads.count


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_validation_keeps_to_its_budget_of_calls_and_reads_the_device_once():
    """Three sources, in six passes of twice the micro-batch."""
    learner = nano_learner()
    calls, reads = costs_of(lambda: learner.validator.sums([rows(24), rows(13), rows(1)], list))
    assert 6 * 100 < calls <= 6 * 290
    assert reads == 1


@pytest.mark.usefixtures("as_on_a_gpu")
def test_under_a_graph_a_pass_of_a_validation_and_a_record_are_one_replay_each(monkeypatch):
    replays = []
    graph = SimpleNamespace(replay=lambda: replays.append(1), pool=lambda: None)
    monkeypatch.setattr(graphs, "record", lambda work, _: (graph, work()))
    learner = nano_learner()
    learner.capture(rows(4))
    calls, reads = costs_of(lambda: learner.validator.sums([rows(24), rows(13), rows(1)], list))
    assert (len(replays), reads) == (6, 1)
    assert calls <= 6 * 2 + 2
    calls, reads = costs_of(lambda: learner.numbers(learner.step(1, rows(4), 1e-3), with_metrics=True))
    assert (len(replays), reads) == (8, 0)
    assert calls <= 5


def test_no_record_waits_for_the_device_before_it_is_read():
    learner = nano_learner()
    loss_and_norm = learner.step(1, rows(4), 1e-3, logged=True)
    calls, reads = costs_of(lambda: learner.numbers(loss_and_norm, with_metrics=True))
    assert calls <= 30
    assert reads == 0


class Memory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def note(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self.held:
            self.held[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.held.pop, id(storage))

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result = operation(*arguments, **(named or {}))
        if made := [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]:
            list(map(self.note, made))
            self.peak = max(self.peak, sum(self.held.values()))
        return result


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        ["model.preset=micro"],
        ["model.preset=micro", "model.vocab=50304"],
        ["model.preset=micro", "model.vocab=50304", "train.fused_loss=true"],
        ["model.preset=micro", "train.activation_checkpointing=true"],
        ["model.preset=micro", "model.family=gpt2"],
        ["model.preset=micro", "model.kv_heads=2", "train.precision=fp32"],
        ["model.preset=micro", "model.family=gemma3_text"],
    ],
    ids=" ".join,
)
def test_traced_memory_is_within_the_estimate(changes, monkeypatch):
    """On fake tensors, which have sizes and no values."""
    monkeypatch.setattr(
        "raytrain.training.objectives.fused_loss.CHUNK_LOGITS", {"cpu": cost.GPU_CHUNK_LOGITS}
    )
    monkeypatch.setattr(attention, "_may_lack_flash", lambda value: value.dtype != torch.bfloat16)
    values = {"data": {"sources": ["x"]}, "train": {"steps": 2, "precision": "bf16", "micro_batch_size": 16}}
    spec = load_spec(values, changes).spec
    learner = build_learner(spec, 0, CPU, ProcessGroup())
    with FakeTensorMode(allow_non_fake_inputs=True), Memory() as memory:
        weights = sum(weight.nbytes for weight in learner.model.parameters())
        with learner.autocast():
            loss = learner.objective(torch.zeros(16, spec.train.seq_len + 1, dtype=torch.long))
        loss.backward()
    monkeypatch.setitem(validation.MICRO_BATCHES_IN_A_PASS, "cpu", validation.MICRO_BATCHES_IN_A_PASS["cuda"])
    validator = validation.Validator(learner.objective.eval(), learner.plan, learner.autocast)
    with FakeTensorMode(allow_non_fake_inputs=True), Memory() as in_a_validation:
        validator._sums_of(torch.zeros(validator._pass_size, spec.train.seq_len + 1, dtype=torch.long))
    assert in_a_validation.peak <= memory.peak
    traced = memory.peak + 3 * weights  # with Adam's moments
    assert 0.55 < traced / (cost.gpu_bytes(spec, 16) - cost.CUDA_CONTEXT_BYTES) <= 1
