"""From the same weights and batches, Hugging Face's Trainer takes the same steps."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

STEPS, BATCH = 50, 8


@pytest.mark.parametrize("micro_batch", [BATCH, 2])
@pytest.mark.parametrize(("family", "kind"), [("llama", "cosine"), ("gpt_neox", "linear")])
@pytest.mark.long
def test_fifty_steps_match(bench, tmp_path, family, kind, micro_batch):
    run = bench(
        *(f"model.family={family}", "model.layers=2", f"train.steps={STEPS}", f"train.batch_size={BATCH}"),
        *(f"train.micro_batch_size={micro_batch}", f"schedule={{kind: {kind}, warmup: 10%, min_lr: 0}}"),
        *("optimizer={name: adamw, lr: 2e-3}", "checkpoint.at=[0]"),
    ).train()
    loader = run.cache.loader(run.pinned)
    rows = torch.cat([torch.from_numpy(loader.batch(step)) for step in range(1, STEPS + 1)])
    arguments = transformers.TrainingArguments(
        tmp_path / "trainer",
        max_steps=STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        train_sampling_strategy="sequential",
        learning_rate=2e-3,
        lr_scheduler_type=kind,
        warmup_steps=5,
        adam_beta2=0.95,
        weight_decay=0.1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "0")
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows]
    )
    trainer.train()
    theirs = trainer.state.log_history[:STEPS]
    assert run.values("loss") == pytest.approx([record["loss"] for record in theirs], abs=1e-4)
    assert run.values("lr") == pytest.approx([record["learning_rate"] for record in theirs], abs=1e-12)
    ours = load_file(run.newest() / "model.safetensors")
    assert max((ours[name] - weight).abs().max() for name, weight in model.named_parameters()) < 1e-4
