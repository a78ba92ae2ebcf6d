"""A student learns from its teacher, and is a run like any other."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from raytrain.data.tokenizers.store import bytes_tokenizer
from raytrain.errors import SpecError
from raytrain.spec import cost
from raytrain.training.fast import graphs
from raytrain.training.fast.trials import TrialInput, TrialRunner
from raytrain.training.objectives import fused_loss
from raytrain.training.objectives.next_token import inputs_of
from raytrain.types.fast_paths import StepPlan
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET, STARTS_EXAMPLE
from tests.support import graph_stand_in
from tests.support.bench import assert_same_gradients, loss_and_gradients
from tests.support.models import write_model
from tests.support.samples import chats, write_records

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its embedding has three rows more than the tokenizer, and its dropout must stay off."""
    folder = tmp_path_factory.mktemp("teacher")
    return write_model(
        folder, tokenizer=bytes_tokenizer(), max_position_embeddings=256, attention_dropout=0.5
    )


@pytest.fixture
def chat_data(tmp_path):
    return f"data.sources=[{write_records(tmp_path / 'chats.jsonl', chats(100))}]", "train.seq_len=200"


def plain_loss(student, teacher, batch, temperature, weight):
    """With whole logits, and with each example of a packed row alone."""
    total = 0
    count = 0
    for row in torch.from_numpy(batch):
        starts = [0, *(row & STARTS_EXAMPLE).nonzero().flatten().tolist()]
        for ids in (each for each in row.tensor_split(starts) if (each[1:] < NOT_A_TARGET).any()):
            has_loss = ids[1:] < NOT_A_TARGET
            inputs = (ids[:-1] & ID_BITS)[None]
            logits = student(inputs).logits[0][has_loss]
            shared = min(logits.shape[1], teacher.config.vocab_size)
            wanted = (teacher(inputs).logits[0][has_loss, :shared].detach() / temperature).softmax(1)
            found = (logits / temperature).log_softmax(1)[:, :shared]
            total += weight * temperature**2 * (wanted * (wanted.log() - found)).sum()
            total += (1 - weight) * functional.cross_entropy(logits, ids[1:][has_loss], reduction="sum")
            count += int(has_loss.sum())
    return total / count


@pytest.mark.parametrize(
    ("temperature", "weight", "vocab", "on_chats"),
    [(1, 0.5, 257, False), (2, 0.9, 320, True), (0.7, 1, 260, False)],
)
def test_its_loss_and_gradients_are_those_of_whole_logits(
    bench, teacher, chat_data, monkeypatch, temperature, weight, vocab, on_chats
):
    monkeypatch.setattr(fused_loss, "MIN_CHUNK_TOKENS", 24)
    monkeypatch.setitem(fused_loss.CHUNK_LOGITS, "cpu", 0)
    widths = []
    whole = fused_loss._log_probs
    monkeypatch.setattr(
        fused_loss, "_log_probs", lambda hidden, *more: widths.append(len(hidden)) or whole(hidden, *more)
    )
    section = f"distill={{teacher: {teacher}, temperature: {temperature}, weight: {weight}}}"
    run = bench(section, f"model.vocab={vocab}", "model.init=0.2", *chat_data * on_chats)
    learner, batch = run.learner("train.micro_batch_size=3")
    loss, gradients = loss_and_gradients(learner, batch)

    expected = plain_loss(
        learner.model, AutoModelForCausalLM.from_pretrained(teacher), batch, temperature, weight
    )
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients, learner.model)
    assert max(widths) <= 24


def test_a_model_of_its_own_code_has_the_same_loss(bench, teacher, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "own_code")
    factory = f"model.factory={EXAMPLES}/own_code/my_model.py:build"
    learner, batch = bench(f"distill={{teacher: {teacher}, temperature: 2}}", factory).learner()
    loss, _ = loss_and_gradients(learner, batch)
    expected = plain_loss(learner.model, AutoModelForCausalLM.from_pretrained(teacher), batch, 2, 0.5)
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_it_resumes_bit_for_bit_and_its_validation_is_the_cross_entropy(bench, teacher):
    changes = (f"distill.teacher={teacher}", "model.dropout=0.1")
    run = bench(*changes).train()
    assert bench(*changes).train(stop_at=7).train().result() == run.result()
    (held_out,) = run.cache.loader(run.pinned).validation()
    rows = torch.from_numpy(held_out.sequences)
    logits = AutoModelForCausalLM.from_pretrained(run.newest())(**inputs_of(rows, packed=False)).logits
    expected = functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
    assert run.records[-1]["val_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert (
        load_file(run.newest() / "model.safetensors").keys()
        == load_file(bench().train().newest() / "model.safetensors").keys()
    )


def test_a_new_student_takes_its_teachers_tokenizer_and_pays_for_it(bench, tmp_path):
    teacher = write_model(tmp_path / "teacher")
    student = bench(f"distill.teacher={teacher}", "data.tokenizer=").pinned
    plain = bench(f"data.tokenizer={teacher}", "model.vocab=403").pinned
    assert student.plan.tokenizer == plain.plan.tokenizer
    weights = sum(each.numel() for each in AutoModelForCausalLM.from_pretrained(teacher).parameters())
    assert cost.state_bytes(student.spec) - cost.state_bytes(plain.spec) == 4 * weights
    more_flops = (cost.flops_per_step(student.spec) - cost.flops_per_step(plain.spec)) / (4 * 32)
    assert more_flops == 2 * (weights - 403 * 64) + 4 * 2 * 64 * 32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.tokenizer={train: 300}", "its tokenizer is not the student's"),
        ("data.special_tokens=[<pause>]", 'only the student\'s has "<pause>"'),
        ("train.seq_len=257", "the teacher has only 256 positions"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(bench, teacher, change, message):
    with pytest.raises(SpecError, match=message):
        bench(f"distill.teacher={teacher}", change)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_a_student_starts_from_some_of_its_teachers_layers(bench, tmp_path, family):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    more = {"layer_types": kinds, "sliding_window": 8} if family == "gemma3_text" else {}
    teacher = write_model(tmp_path / "teacher", family, num_hidden_layers=3, **more)
    changes = (
        f"model={{from: {teacher}, keep_layers: [0, 2]}}",
        f"distill.teacher={teacher}",
        "data.tokenizer=",
    )
    run = bench(*changes, "checkpoint.at=[0]", "train.steps=4").train()
    theirs = load_file(teacher / "model.safetensors")
    ours = load_file(run.folder / "0/model.safetensors")
    assert len(ours) == sum(".1." not in name for name in theirs)
    for name, weight in ours.items():
        assert torch.equal(weight, theirs[name.replace(".1.", ".2.")])
    config = AutoModelForCausalLM.from_pretrained(run.newest()).config
    assert config.num_hidden_layers == 2
    assert getattr(config, "layer_types", kinds[1:]) == kinds[1:]
    assert bench(*changes, "train.steps=4").train(stop_at=2).train().result()[1] == run.result()[1]
    with pytest.raises(SpecError, match=r"the blocks of model\.from are 0 to 2"):
        bench(*changes, "model.keep_layers=[0, 3]")


def test_a_cuda_graph_replays_it(bench, teacher, chat_data, monkeypatch):
    monkeypatch.setattr(graphs, "record", graph_stand_in.record)
    run = bench(f"distill.teacher={teacher}", *chat_data)
    (graphed, batch), (eager, _) = run.learner(), run.learner()
    graphed.capture(batch[::-1].copy())
    for step in (1, 2):
        torch.testing.assert_close(graphed.step(step, batch, 1e-3), eager.step(step, batch, 1e-3))


@pytest.mark.long
def test_its_compiled_step_passes_the_proof(bench, teacher):
    run = bench(f"distill={{teacher: {teacher}, temperature: 2}}")
    _, batch = run.learner()
    given = TrialInput(
        run.pinned.spec.to_json(), StepPlan("fp32", 4, False), batch, 256, teacher=run.teacher()
    )
    assert TrialRunner(given).run(("compile",)).fault is None
