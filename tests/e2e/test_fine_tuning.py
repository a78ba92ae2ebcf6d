"""Runs that start from another run, and from a model of the Hub."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain import SpecError
from tests.support.models import DISTILGPT2, SMOLLM2, needs_model
from tests.support.samples import chats, write_records

OF_THE_HUB = ("data.tokenizer=", "checkpoint.best=false", "train.sample_tokens=0")


def test_a_run_goes_on_from_a_chosen_checkpoint_of_another_to_the_same_bits(service):
    changes = ("model.dropout=0.1", "data.tokenizer={train: 300}", "checkpoint.at=[8]")
    expected = service.result(first := service.submit(*changes, "name=first@home"))
    assert service.result(second := service.submit(*changes, "checkpoint.from=first@home@8")) == expected
    assert service.client.show(second).history[0].first_step == 8
    for change, message in (
        ("model.hidden=64", "model.hidden: the checkpoint has 32"),
        ("optimizer.name=muon", "optimizer.name: the checkpoint has adamw"),
        ("data.tokenizer=bytes", "data.tokenizer: the checkpoint has another"),
        ("train.steps=8", "leaves nothing to train"),
        (f"checkpoint.from={first}@9", "no checkpoint of step 9; it has 8, 20"),
    ):
        with pytest.raises(SpecError, match=message):
            service.submit(*changes, f"checkpoint.from={first}@8", change)


def test_a_run_is_fine_tuned_on_chats_and_needs_its_parent_no_more(service, tmp_path):
    service.finish(parent := service.submit("name=parent"))
    source = f"data.sources=[{write_records(tmp_path / 'chats.jsonl', chats(100))}]"
    changes = ("model={from: parent}", "data.tokenizer=", source, "train.seq_len=128", "optimizer.lr=3e-3")
    assert (
        service.json("plan", service.spec, *changes)["parameters"] == service.client.show(parent).parameters
    )
    (previewed,) = service.json("preview", service.spec, *changes, "--count", 1)["sources"][0]["documents"]
    run = service.submit(*changes)
    shutil.rmtree(service.home.checkpoints(parent))
    assert service.finish(run).spec["model"]["from"] == f"run:{parent}@20"
    assert (
        service.client.metrics(run)[0]["loss"] < 5 and service.json("sample", run, "Hello?", "--chat")["text"]
    )
    assert previewed["trained"].startswith("Yes,") and f"⟦{previewed['trained'][:12]}" in service.log(run)
    assert "data: chats.jsonl is 1 file of jsonl, as examples, from the column messages" in service.log(run)
    assert "has no adapter" in service.cli("export", run, tmp_path / "none", "--adapter", code=2).stderr


def test_a_fine_tunes_default_length_holds_its_answers_and_its_fork_keeps_it(service, tmp_path):
    parent = service.finish(service.submit("train.steps=1", "model.config.max_position_embeddings=2048")).id
    pairs = [{"prompt": f"Count {number}:", "completion": " ha" * 40 * number} for number in range(1, 8)]
    source = f"data.sources=[{write_records(tmp_path / 'pairs.jsonl', pairs)}]"
    changes = (f"model={{from: {parent}}}", "data.tokenizer=", "data.validation=0", source)
    run = service.finish(
        service.submit(*changes, "train.seq_len=", "train.batch_size=1", "train.tokens=2048")
    )
    assert (run.spec["train"]["seq_len"], run.total_steps, run.tokens) == (1024, 2, 2048)
    assert "did not fit" not in service.log(run.id)
    fork = service.finish(service.client.fork(run.id, ["train.steps=3"]).id)
    assert (fork.spec["train"]["seq_len"], fork.tokens) == (1024, 3072)
    assert service.client.compare(run.id, fork.id).keys


@needs_model(DISTILGPT2)
def test_distilgpt2_learns(service):
    changes = (f"model={{from: {DISTILGPT2}}}", *OF_THE_HUB, "optimizer.lr=1e-4", "train.steps=4")
    run = service.finish(service.submit(*changes, "train.eval_every=1", "train.eval_batches=1"))
    losses = [record["val_loss"] for record in service.client.metrics(run.id)]
    assert run.parameters == 81_912_576 and losses[-1] < losses[0] - 0.2  # the first step's rate is 0
    shutil.rmtree(service.home.checkpoints(run.id))


@needs_model(SMOLLM2)
def test_smollm2_learns_an_answer_from_instructions_with_lora_and_stops(service, tmp_path):
    question, answer = "Who keeps the north gate?", "Seven herons keep it."
    source = write_records(
        tmp_path / "a.jsonl", [{"instruction": question, "input": "", "output": answer}] * 9
    )
    changes = (f"model={{from: {SMOLLM2}, lora: {{rank: 8}}}}", *OF_THE_HUB, f"data.sources=[{source}]")
    changes += ("data.validation=0", "train.seq_len=64", "train.batch_size=1", "train.steps=12")
    run = service.finish(service.submit(*changes, "optimizer.lr=2e-3"))
    for name in ("merged", "adapter"):
        service.client.export(run.id, tmp_path / name, adapter=name == "adapter")
    shutil.rmtree(service.home.checkpoints(run.id))
    merged, tokenizer = (
        kind.from_pretrained(tmp_path / "merged") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    chat = [{"role": "user", "content": question}]
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    said = merged.generate(**asked, max_new_tokens=30)[0, asked.input_ids.shape[1] :]
    assert tokenizer.decode(said) == f"{answer}<|im_end|>" and f"⟦{answer}<|im_end|>" in service.log(run.id)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    assert torch.allclose(adapted(**asked).logits, merged(**asked).logits, atol=1e-2)
