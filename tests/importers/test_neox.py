import pytest

from raytrain.errors import BadInput
from raytrain.spec import load_spec

LLAMA = {"norm": "rmsnorm", "activation": "swiglu"}


def test_a_key_that_is_left_out_gets_the_default_of_gpt_neox(neox):
    result = neox()
    spec = result.spec
    assert spec.model.config == {
        "tie_word_embeddings": True,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "rotary_pct": 1.0,
        "use_parallel_residual": False,
    }
    model, optimizer, train = spec.model, spec.optimizer, spec.train
    assert (model.ffn, model.vocab_multiple, model.init, model.output_init) == (256, 128, 0.02, "scaled")
    assert (optimizer.name, optimizer.lr, optimizer.betas) == ("adamw", 0.001, (0.9, 0.999))
    assert (train.precision, train.seed, train.eval_batches) == ("fp32", 1234, 100)
    assert (spec.data.validation, spec.data.test) == (0.03, 0.001)
    assert (spec.schedule.kind, spec.schedule.warmup, spec.schedule.min_lr) == ("linear", 2, 0)
    assert (spec.data.tokenizer, spec.data.sources[0].path) == ("TODO", "TODO/data")
    assert result.text.count("# TODO: set") == 2


@pytest.mark.parametrize(
    ("changes", "family", "ffn"),
    [
        ({"pos_emb": None}, "gpt2", 256),
        ({"pos_emb": "learned", "num_kv_heads": 1}, "gpt_bigcode", 256),
        ({"expansion_factor": 2.5, "mlp_multiple_of": 64}, "gpt_neox", 192),
        (LLAMA, "llama", 85),
        (LLAMA | {"intermediate_size": 32768, "mlp_multiple_of": 256, "num_kv_heads": 2}, "llama", 11008),
        ({"norm": "rmsnorm", "activation": "silu", "mlp_type": "llama", "hidden_size": 4096}, "llama", 11008),
    ],
)
def test_the_parts_decide_the_family_and_the_width(neox, changes, family, ffn):
    model = neox(changes).spec.model
    assert (model.family, model.ffn) == (family, ffn)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"attention_config": [[["mamba"], 2]]}, "Mamba"),
        ({"attention_config": [[["flash", "rwkv"], "all"]]}, "RWKV"),
        ({"attention_config": ["global", "local"]}, "sparse attention"),
        ({"moe_num_experts": 4, "num_layers": None}, "mixture of experts"),
        ({"pos_emb": "alibi"}, "ALiBi"),
        ({"norm": "rmsnorm"}, "rmsnorm with an ungated"),
        ({"activation": "geglu"}, "layernorm with a gated"),
        ({"num_kv_heads": 2}, "grouped-query"),
        (LLAMA | {"rotary_pct": 0.5}, "partial rotary"),
        (LLAMA | {"gpt_j_residual": True}, "parallel residual"),
    ],
)
def test_another_architecture_is_refused_by_name(neox, changes, name):
    with pytest.raises(BadInput, match=f"0.yml:1: .*cannot build .*{name}"):
        neox(changes)


def test_everything_that_is_missing_is_named(neox):
    with pytest.raises(BadInput, match=r"shape \(num_layers, hidden_size\) and the step count \(train_iters"):
        neox(num_layers=None, hidden_size=None, train_iters=None)


@pytest.mark.parametrize(
    ("changes", "batch", "is_assumed"),
    [
        ({"gradient_accumulation_steps": 3}, 12, True),
        ({"gas": 3}, 12, True),
        ({"gas": 5, "gradient_accumulation_steps": 3}, 12, True),
        ({"train_batch_size": 64, "world_size": 1}, 64, False),
        ({"global_num_gpus": 24, "pipe_parallel_size": 2, "model_parallel_size": 3}, 8, False),
        ({"num_gpus": 4, "num_nodes": 2, "pipe_parallel_size": 0}, 16, False),
    ],
)
def test_the_global_batch_is_kept_and_workers_fill_in(neox, changes, batch, is_assumed):
    result = neox(changes, workers=2)
    train = result.spec.train
    assert (train.batch_size, train.micro_batch_size, result.spec.resources.workers) == (batch, 2, 2)
    assert ("assumed 2, from --workers" in result.report) == is_assumed


def test_two_precisions_are_reported_with_the_choice(neox, lost):
    result = neox(fp16={"enabled": True, "type": "bfloat16", "initial_scale_power": 10})
    assert "both fp16 and bfloat16: fp16 was chosen" in lost(result)["fp16.type"]
    assert result.values["train"]["loss_scale"] == {
        "initial": 1024,
        "window": 1000,
        "hysteresis": 2,
        "minimum": 1,
    }
    assert "bf16 was chosen" in lost(neox(precision="bfloat16", fp16={"enabled": True}))["fp16.enabled"]
    assert lost(neox(precision="bfloat16", bf16={"enabled": True}, fp16={"enabled": False})) == {}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dataset_type", "pause"),
        ("optimizer.type", "Lion"),
        ("init_method", "xavier_uniform"),
        ("use_bias_in_mlp", False),
        ("sliding_window_width", 8),
        ("curriculum_learning.enabled", True),
        ("train_label_data_paths", ["labels"]),
        ("load", "someone/else"),
        ("tokenizer_type", "SPMTokenizer"),
        ("lr_decay_style", "exponential"),
        ("zero_optimization.zero_quantized_weights", True),
        ("never_heard_of_it", None),
    ],
)
def test_a_smaller_difference_is_reported_and_heads_the_spec(neox, lost, key, value):
    result = neox({key: value})
    assert list(lost(result)) == [key]
    assert result.text.splitlines()[2].startswith(f"#   {key}: ")


def test_a_feature_that_is_off_is_irrelevant(neox, lost):
    off = {"use_mup": False, "mup_attn_temp": 2, "moe_num_experts": "1", "sliding_window_width": 32}
    assert lost(neox(off, curriculum_learning={"enabled": False, "min": 8}, save="a", load="a")) == {}


def test_the_vocabulary_is_padded_for_each_shard(neox):
    spec = neox(model_parallel_size=2, vocab_file="data/gpt2-vocab.json", merge_file="gpt2-merges.txt").spec
    assert (spec.data.tokenizer, spec.model.vocab) == ("openai-community/gpt2", 50432)


def test_dropouts_that_differ_keep_their_own_fields(neox):
    assert neox(hidden_dropout=0.1, attention_dropout=0.1).spec.model.dropout == 0.1
    config = neox(pos_emb="learned", hidden_dropout=0.2).spec.model.config
    assert (config["embd_pdrop"], config["resid_pdrop"], config["attn_pdrop"]) == (0.2, 0.2, 0)


def test_listed_paths_weigh_alike_unless_weights_are_given(neox):
    data = neox(
        train_data_paths=["a", "b", "a"], valid_data_paths=["c", "d"], valid_data_weights=[3, 1]
    ).spec.data
    assert [(each.path, each.weight) for each in data.sources] == [("a", 2), ("b", 1)]
    assert ([each.weight for each in data.validation], data.test) == ([3, 1], 0)


@pytest.mark.parametrize(
    ("split", "validation", "test"),
    [("8, 1, 1", 0.1, 0.1), ("3/1", 0.25, 0), ([1, 0, 0], 0, 0), ("1,9,90", 9 / 110, 9 / 11)],
)
def test_a_split_is_divided_by_its_sum(neox, lost, split, validation, test):
    result = neox(split=split)
    assert (result.spec.data.validation, result.spec.data.test) == pytest.approx((validation, test))
    assert ("split" in lost(result)) == (split == "1,9,90")


def test_checkpoints_follow_either_scale(neox):
    linear = neox(checkpoint_factor=50, save_iters=[0, 3, 50, 100]).spec.checkpoint
    assert (linear.every, linear.keep, linear.at) == (50, "all", [0, 3])
    assert neox(checkpoint_factor=5, checkpoint_scale="log").spec.checkpoint.at == [5, 25, 125]


def test_loggers_and_the_profiler_carry_over(neox):
    logging = neox(tensorboard_dir="tb", use_wandb=True, wandb_team="lab", profile=True).values["logging"]
    wandb, profile = {"project": "neox", "entity": "lab"}, {"start": 11, "steps": 3}
    assert logging == {"tensorboard": True, "wandb": wandb, "profile": profile}


def test_what_raytrain_derives_follows_an_override(neox):
    values = neox(
        pos_emb="learned", max_position_embeddings=32, lr_decay_iters=200, init_method="small_init"
    ).values
    spec = load_spec(values, ["model.hidden=40", "model.heads=2", "train.steps=9", "train.seq_len=64"]).spec
    assert (spec.model.kv_heads, spec.model.deviation(spec.model.init)) == (2, 0.1)
    assert spec.schedule.decay_window(9) == (2, 7)


def test_paths_that_are_both_trained_on_and_scored_become_a_share(neox):
    result = neox(train_data_paths=["a"], valid_data_paths=["a"], test_data_paths=["b"])
    assert (result.spec.data.validation, [each.path for each in result.spec.data.test]) == (0.001, ["b"])
    assert "valid_data_paths names data that is trained on" in result.report
