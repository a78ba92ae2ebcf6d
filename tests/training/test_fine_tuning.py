"""Starting from another model, on text and on examples, fully and with LoRA."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from raytrain.errors import BadInput
from raytrain.spec import cost
from raytrain.spec.families import FAMILIES
from raytrain.training import building
from raytrain.training.inference.sampling import sample
from raytrain.training.models.exported import load_exported
from raytrain.training.process_group import ProcessGroup
from tests.support.samples import chats, write_records


def with_tokenizer(run):
    for path in run.cache.tokenizers.files(run.pinned.plan.tokenizer):
        shutil.copy(path, run.newest())
    return run.newest()


def tuning(base, *changes):
    return f"model={{from: {base}}}", "data.tokenizer=", "optimizer.lr=3e-3", *changes


@pytest.fixture
def base(bench):
    return with_tokenizer(bench("train.seq_len=256", "train.steps=5").train())


@pytest.fixture
def chat_data(tmp_path):
    return f"data.sources=[{write_records(tmp_path / 'chats.jsonl', chats(300))}]", "train.seq_len=256"


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_resumes_exactly_and_its_adapter_gives_the_merged_model(bench, chat_data, family):
    base = with_tokenizer(bench(f"model.family={family}", "train.seq_len=256", "train.steps=5").train())
    changes = tuning(
        base, *chat_data, "model.lora={rank: 4, dropout: 0.1}", "train.steps=10", "train.eval_every=5"
    )
    run = bench(*changes, "train.activation_checkpointing=true").train()
    assert run.records[-1]["val_loss"] < run.records[4]["val_loss"]
    assert bench(*changes).train(stop_at=4).train().result() == run.result()
    stock = AutoModelForCausalLM.from_pretrained(base)
    rows = torch.arange(60).view(2, 30)
    before, adapted = stock(rows).logits, peft.PeftModel.from_pretrained(stock, run.newest())
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (run.newest() / name).unlink()
    merged = AutoModelForCausalLM.from_pretrained(run.newest())(rows).logits
    assert torch.allclose(adapted(rows).logits, merged, atol=1e-5) and not torch.allclose(
        before, merged, atol=1e-2
    )
    lora_weights = sum(weight.numel() for name, weight in adapted.named_parameters() if "lora_" in name)
    assert cost.trained_parameters(run.pinned.spec) == lora_weights


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fused", ["true", "false"])
def test_a_packed_batch_has_the_loss_of_its_answers_taken_one_by_one(bench, tmp_path, family, fused):
    records = chats(12)
    source = f"[{write_records(tmp_path / 'few.jsonl', records)}]"
    changes = ("train.seq_len=512", "train.steps=1", "train.micro_batch_size=2", "optimizer.lr=0")
    changes += (f"model.family={family}", "model.init=0.3", f"train.fused_loss={fused}")
    validated = bench(*changes, f"data.validation={source}").train()
    rows = len(validated.cache.loader(validated.pinned).validation()[0].sequences)
    run = bench(*changes, f"data.sources={source}", "data.validation=0", f"train.batch_size={rows}").train()
    folder = with_tokenizer(run)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for messages in (record["messages"] for record in records):
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        labels = [-100] * len(ids)
        for turn in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            start = len(
                tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False)
            )
            end = len(tokenizer.apply_chat_template(messages[: turn + 1], return_dict=False))
            labels[start:end] = ids[start:end]
        targets = sum(label >= 0 for label in labels)
        total += targets * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        count += targets
    assert rows < 6 and [run.records[0]["loss"], validated.records[0]["val_loss"]] == pytest.approx(
        [total / count] * 2, rel=1e-5
    )


def test_a_full_fine_tune_starts_from_the_weights_and_a_later_change_does_not_reach_it(bench, base):
    run, other = (bench(*tuning(base, "checkpoint.at=[0]", "model.dropout=0.1")) for _ in range(2))
    weights = (base / "model.safetensors").read_bytes()
    (base / "model.safetensors").write_bytes(b"overwritten")
    assert run.train().result() == other.train(stop_at=6).train().result()
    assert (run.folder / "0/model.safetensors").read_bytes() == weights
    assert run.pinned.spec.model.hidden == 32 and run.values("loss")[-1] < run.values("loss")[0]


def test_a_chat_model_answers_through_its_template_and_stops(bench, tmp_path):
    pairs = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in ("ax", "by")
    ]
    source = f"data.sources=[{write_records(tmp_path / 'pairs.jsonl', pairs * 50)}]"
    folder = with_tokenizer(bench(source, "train.steps=150", "train.seq_len=64").train())
    assert [sample(folder, q, tokens=9, temperature=0, seed=0, chat=True) for q in "ab"] == ["x", "y"]


def test_weights_in_shards_and_in_bf16_are_loaded(bench, base, tmp_path):
    AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16").save_pretrained(
        tmp_path / "m", max_shard_size="10KB"
    )
    assert len(list((tmp_path / "m").glob("*.safetensors"))) > 2
    sharded = bench(*tuning(tmp_path / "m", "data.tokenizer=bytes")).train()
    assert sharded.values("loss") == pytest.approx(bench(*tuning(base)).train().values("loss"), rel=0.01)


def test_code_beside_a_model_is_never_run(bench, base, tmp_path):
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    maps = {
        "config.json": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "tokenizer_config.json": {"AutoTokenizer": ["own.Tokenizer", None]},
    }
    for name, classes in maps.items():
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {"auto_map": classes}))
    run = bench(*tuning(base, "train.steps=1")).train()
    assert not (tmp_path / "ran").exists() and "auto_map" not in (run.newest() / "config.json").read_text()


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"model_type": "mamba"}, "name=x", 'its architecture is "mamba"'),
        ({"quantization_config": {"bits": 4}}, "name=x", "quantization_config"),
        ({"num_hidden_layers": 2}, "name=x", "no fitting weights"),
        ({"intermediate_size": 48}, "name=x", "no fitting weights"),
        ({"hidden_size": "wide"}, "name=x", "does not give hidden_size"),
        ({}, "model.layers=3", "model.layers: that of model.from is 1"),
        ({}, "model.lora={targets: [c_attn]}", 'llama has no "c_attn"; it has q_proj'),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_by_name(bench, base, config, change, message):
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | config))
    with pytest.raises(BadInput, match=message):
        bench(*tuning(base, change)).train()


def test_a_pickle_is_not_loaded(bench, base):
    (base / "model.safetensors").rename(base / "pytorch_model.bin")
    with pytest.raises(BadInput, match="loads no pickle"):
        bench(*tuning(base))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_base_in_16_bits_changes_no_bit_of_the_run_or_its_export(bench, family, monkeypatch):
    base = with_tokenizer(bench(f"model.family={family}", "train.steps=5").train())
    changes = tuning(
        base, "model.lora={rank: 4}", "train.precision=bf16", "train.steps=6", "checkpoint.every=3"
    )
    wide = bench(*changes).train()
    monkeypatch.setattr(building, "NARROW_BASE_ON", ("cpu",))
    narrow = bench(*changes).train(stop_at=4).train()
    assert narrow.result() == wide.result() and narrow.samples
    model = building.build_learner(narrow.resolved, 256, torch.device("cpu"), ProcessGroup(), base).model
    matrices = {weight.dtype for name, weight in model.named_parameters() if "base_layer.weight" in name}
    assert matrices == {torch.bfloat16}


def test_no_model_is_loaded_with_kernels_from_the_hub(bench, monkeypatch):
    base = with_tokenizer(bench("train.steps=1").train())
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, wanted, *rest: asked.append(wanted))
    bench(*tuning(base, "train.steps=1")).train()
    load_exported(base)
    sample(base, "a", tokens=1, temperature=0, seed=0)
    assert asked == [False] * 3


@pytest.mark.parametrize("lora", ["model.lora=", "model.lora={}"])
def test_a_new_model_learns_to_chat_with_its_reserved_tokens_and_the_default_rate(bench, tmp_path, lora):
    records = [
        {"messages": [chat["messages"][0], {"role": "assistant", "content": "Yes."}]} for chat in chats(100)
    ]
    chat_data = [f"data.sources=[{write_records(tmp_path / 'chats.jsonl', records)}]"]
    base = bench("data.tokenizer={train: 400}", "train.seq_len=128", "train.steps=5").train().exported()
    assert AutoTokenizer.from_pretrained(base).chat_template is None
    run = bench(
        f"model={{from: {base}}}", "data.tokenizer=", *chat_data, "train.seq_len=128", lora, "train.steps=60"
    )
    tokenizer = AutoTokenizer.from_pretrained(run.train().exported())
    assert tokenizer.pad_token == "<|pad|>"
    assert len(tokenizer) <= 400
    question = [{"role": "user", "content": "A heron paints two maps at dawn?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert prompt["input_ids"][0, 0] == tokenizer.convert_tokens_to_ids("<|im_start|>") == 1
    written = AutoModelForCausalLM.from_pretrained(run.newest()).generate(**prompt, max_new_tokens=30)
    answer = tokenizer.decode(written[0, prompt["input_ids"].shape[1] :])
    assert answer == "Yes.<|im_end|>"
