"""What a spec may change of a model that is fine-tuned, and what its export then says."""

import json
import shutil

import peft
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from raytrain.errors import BadInput
from raytrain.spec import cost, parse_spec
from raytrain.spec.configs import adopt
from raytrain.training.inference.sampling import sample
from tests.support.samples import tiny_spec, write_records

TURNS = "{% for m in messages %}<go>{{ m.role }} {{ m.content }}<over>\n{% endfor %}"
TURNS += "{{ '<go>assistant ' if add_generation_prompt }}"


def exported(run):
    for path in run.cache.tokenizers.files(run.pinned.plan.tokenizer):
        shutil.copy(path, run.newest())
    return run.newest()


def tuning(base, *changes):
    return f"model={{from: {base}}}", "data.tokenizer=", "train.steps=2", *changes


def with_added_tokens(base, folder):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<go>", "<over>"]})
    tokenizer.chat_template = TURNS
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def base(bench):
    return exported(bench("model.config.rope_theta=500000", "train.steps=2").train())


@pytest.mark.parametrize("lora", [[], ["model.lora={rank: 8}"]], ids=["whole", "lora"])
def test_added_tokens_grow_the_embedding_and_the_model_stops_at_the_one_that_ends_a_turn(
    bench, base, tmp_path, lora
):
    chats = [{"instruction": question, "output": answer} for question, answer in ("ax", "by")]
    changes = tuning(
        base,
        f"data.tokenizer={with_added_tokens(base, tmp_path / 'more')}",
        f"data.sources=[{write_records(tmp_path / 'c.jsonl', chats * 20)}]",
        *(
            "train.steps=120",
            "optimizer.lr=1e-2",
            'train.sample_prompt="<go>user a<over>\\n<go>assistant "',
            *lora,
        ),
    )
    run = bench(*changes).train(stop_at=50).train()
    folder = shutil.copytree(exported(run), tmp_path / "export", ignore=shutil.ignore_patterns("adapter*"))
    assert [sample(folder, q, tokens=9, temperature=0, seed=0, chat=True) for q in "ab"] == ["x", "y"]
    assert run.samples[120].endswith("assistant x")
    for name in ("config.json", "generation_config.json"):
        assert json.loads((folder / name).read_text())["eos_token_id"] == [256, 258]
    tokenizer, stock = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(base)
    stock.resize_token_embeddings(259, mean_resizing=False)
    model = (
        peft.PeftModel.from_pretrained(stock, run.newest())
        if lora
        else AutoModelForCausalLM.from_pretrained(folder)
    )
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "b"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**asked, max_new_tokens=9, **({"eos_token_id": 258} if lora else {}))
    assert tokenizer.decode(answer[0]).endswith("assistant y<over>")
    assert run.pinned.spec.model.vocab == 259
    assert not lora or cost.trained_parameters(run.pinned.spec) > 259 * 32


def test_sample_stops_at_any_id_of_the_generation_config(base):
    text = sample(base, "The", tokens=30, temperature=5, seed=0)
    matches = []
    for stop in (each for each in text[3:] if each.isascii() and each != text[0]):
        (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, ord(stop)]}))
        stopped = sample(base, "The", tokens=30, temperature=5, seed=0)
        assert stop not in stopped
        matches.append(stopped == text.partition(stop)[0])
    # An end token is never the first, so some of these change the first draw, and all that follows.
    assert any(matches)


def test_a_tokenizer_that_is_not_the_models_is_refused(bench, base, tmp_path):
    other = json.loads((base / "tokenizer.json").read_text())
    vocabulary = other["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Tokenizer.from_str(json.dumps(other)).save(str(tmp_path / "other.json"))
    with pytest.raises(BadInput, match=r'not the tokenizer of model\.from, where "a" has the id 97'):
        bench(*tuning(base, f"data.tokenizer={tmp_path / 'other.json'}"))
    assert bench(*tuning(base, "data.tokenizer=bytes")).pinned.warnings == []
    for path in base.glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer" in bench(*tuning(base, "data.tokenizer=bytes")).pinned.warnings[0]


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("change", "rope", "positions"),
    [
        ("model.config.rope_theta=1000000", {"rope_type": "default", "rope_theta": 1e6}, 32),
        ("model.config.rope_scaling={rope_type: linear, factor: 2.0}", LINEAR | {"rope_theta": 5e5}, 32),
        ("model.config.rope_parameters={type: linear, factor: 2.0}", LINEAR | {"rope_theta": 5e5}, 32),
        ("train.seq_len=64", {"rope_type": "default", "rope_theta": 5e5}, 64),
    ],
)
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_theta"])
def test_a_change_takes_effect_on_top_of_the_bases_settings(bench, base, change, rope, positions, spelling):
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if "rope" not in k or k == spelling})
    )
    folder = bench(*tuning(base, change)).train().newest()
    loaded, written = AutoConfig.from_pretrained(folder), json.loads((folder / "config.json").read_text())
    assert (loaded.rope_parameters, loaded.max_position_embeddings) == (rope, positions)
    assert {"rope_type": "default", "rope_theta": written["rope_theta"]} | written.get(
        "rope_scaling", {}
    ) == rope


@pytest.mark.parametrize(
    "change",
    ["tie_word_embeddings: false", "attention_bias: true", "head_dim: 8", "max_position_embeddings: 8"],
)
def test_a_change_that_cannot_take_effect_is_refused(bench, base, change):
    with pytest.raises(BadInput, match=f"model.config.{change.partition(':')[0]}"):
        bench(*tuning(base, f"model.config={{{change}}}"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 5}),
        ("mistral", {"sliding_window": None}),
        (
            "gemma3_text",
            {"sliding_window": 5, "sliding_window_pattern": 2, "head_dim": 8, "rope_scaling": LINEAR},
        ),
        ("olmo2", {}),
        ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 3}),
    ],
)
def test_a_model_that_transformers_saved_has_its_own_loss_here(bench, base, tmp_path, family, settings):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"num_key_value_heads": 1, "vocab_size": 257, "initializer_range": 0.3}
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape, **settings)).eval()
    stock.save_pretrained(tmp_path / "stock")
    run = bench(*tuning(tmp_path / "stock", "data.tokenizer=bytes", "optimizer.lr=0")).train()
    rows = torch.from_numpy(run.cache.loader(run.pinned).batch(1))
    assert run.values("loss")[0] == pytest.approx(stock(rows, labels=rows).loss.item(), rel=1e-5)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(run.newest())(rows).logits, stock(rows).logits)


def test_continued_pretraining_takes_its_rate_from_the_models_size():
    def rates(hidden, *changes):
        sent = parse_spec(
            tiny_spec("x", overrides=["model={from: a/b, continued: true}", *changes]).to_json()
        )
        shape = {
            "hidden_size": hidden,
            "num_hidden_layers": 12,
            "num_attention_heads": 4,
            "intermediate_size": 8,
        }
        spec = adopt(sent, {"model_type": "llama", "vocab_size": 300, **shape})
        return spec.optimizer.lr, spec.schedule.min_lr

    assert [rates(64), rates(768), rates(768, "optimizer.lr=0.1")] == [
        (1.7e-3, 1.7e-4),
        (2e-4, 2e-5),
        (0.1, 0.01),
    ]
