"""Runs that start from another run, and from a model of the Hub."""

import os
import shutil

import huggingface_hub
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from raytrain import SpecError
from tests.support.samples import chats, write_records

DISTILGPT2 = "distilbert/distilgpt2"
is_cached = isinstance(huggingface_hub.try_to_load_from_cache(DISTILGPT2, "model.safetensors"), str)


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
    run = service.submit(*changes)
    shutil.rmtree(service.home.checkpoints(parent))
    assert service.finish(run).spec["model"]["from"] == f"run:{parent}@20"
    assert (
        service.client.metrics(run)[0]["loss"] < 5 and service.json("sample", run, "Hello?", "--chat")["text"]
    )
    assert "has no adapter" in service.cli("export", run, tmp_path / "none", "--adapter", code=2).stderr


@pytest.mark.skipif(
    not is_cached and not os.environ.get("CI"), reason=f"{DISTILGPT2} is not in the Hub's cache"
)
@pytest.mark.parametrize("lora", [pytest.param("lora: null", marks=pytest.mark.long), "lora: {rank: 8}"])
def test_distilgpt2_learns(service, tmp_path, lora):
    changes = (
        f"model={{from: {DISTILGPT2}, {lora}}}",
        "data.tokenizer=",
        "resources.cpus=2",
        "checkpoint.best=false",
    )
    changes += ("train.steps=8", "train.eval_every=1", "train.eval_batches=1", "train.sample_tokens=0")
    run = service.finish(service.submit(*changes, "optimizer.lr=" + ("2e-3" if "rank" in lora else "1e-4")))
    losses = [record["val_loss"] for record in service.client.metrics(run.id)]
    assert run.parameters == 81_912_576 and losses[-1] < losses[0] - 0.3  # the first step's rate is 0
    if "rank" in lora:
        for name in ("merged", "adapter"):
            service.client.export(run.id, tmp_path / name, adapter=name == "adapter")
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        adapted, ids = (
            peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
            torch.arange(20)[None],
        )
        assert torch.allclose(adapted(ids).logits, merged(ids).logits, atol=1e-3)
    shutil.rmtree(service.home.checkpoints(run.id))
