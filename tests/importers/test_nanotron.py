import pytest

from raytrain.errors import BadInput

MODEL = "model.model_config"
FLAT = {"n_layer": 3, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 48}


def stage(start, **dataset):
    return {"name": f"from {start}", "start_training_step": start, "data": {"seed": 7, "dataset": dataset}}


def test_a_key_that_is_left_out_gets_the_default_of_nanotron(nanotron):
    spec = nanotron().spec
    assert spec.model.config == {"tie_word_embeddings": False, "hidden_act": "silu", "rms_norm_eps": 1e-6}
    assert (spec.model.family, spec.model.init, spec.model.output_init) == ("llama", 0.03, "scaled")
    assert (spec.optimizer.name, spec.optimizer.clip, spec.schedule.kind) == ("adamw", 0, "constant")
    assert (spec.train.precision, spec.train.seed, spec.data.seed, spec.data.validation) == (
        "bf16",
        42,
        42,
        0,
    )
    assert (spec.data.tokenizer, spec.data.sources[0].path) == ("TODO", "TODO/data")


def test_the_global_batch_is_the_files_whatever_the_workers(nanotron):
    result = nanotron({"tokens.batch_accumulation_per_replica": 5}, workers=2)
    assert (result.spec.train.batch_size, result.spec.resources.workers) == (30, 2)
    assert "data-parallel size 3) is kept, on 2 workers" in result.report


def test_a_bias_in_attention_decides_between_qwen2_and_llama(nanotron):
    results = (
        nanotron({f"{MODEL}.is_qwen2_config": True, f"{MODEL}.attention_bias": on}) for on in (True, False)
    )
    assert [each.spec.model.family for each in results] == ["qwen2", "llama"]


def test_a_flat_starcoder_is_multi_query_with_learned_positions(nanotron):
    model = nanotron({"parallelism.tp": 2}, model=FLAT | {"vocab_size": 301}).spec.model
    assert (model.family, model.kv_heads, model.ffn, model.dropout) == ("gpt_bigcode", 1, 256, 0.1)
    assert (model.config["n_positions"], model.vocab) == (48, 302)


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("moe_config", {"num_experts": 2}, "mixture of experts"),
        ("is_mamba_config", True, "Mamba"),
        ("is_starcoder2_config", True, "StarCoder2"),
        ("is_bitnet_config", True, "bitnet"),
        ("no_rope_layer", 2, "NoPE"),
    ],
)
def test_another_architecture_is_refused_by_name(nanotron, key, value, name):
    with pytest.raises(BadInput, match=f"{key}: raytrain cannot build .*{name}"):
        nanotron({f"{MODEL}.{key}": value})


def test_a_hub_name_is_no_shape(nanotron):
    with pytest.raises(BadInput, match=r"missing .* shape .*model\.hidden_size.* only names some/model"):
        nanotron(model={"hf_model_name": "some/model"})


@pytest.mark.parametrize(
    "dataset",
    [
        {"data_prefix": [3, "x/a-1/text", 1.0, "x/b/text"]},
        {"data_prefix": ["3", "x/a-1/text", "1", "x/b/text"]},
        {"dataset_folder": {"x/a-1/text": 3, "x/b/text": 1}},
        {"dataset_folder": ["x/a-1/text", "x/b/text"], "dataset_weights": [3, 1]},
        {"datasets": [{"folder": "x/a-1/text"}, {"folder": "x/b/text"}], "dataset_weights": [3, 1]},
    ],
)
def test_each_way_to_write_a_blend_gives_the_same_sources(nanotron, lost, dataset):
    result = nanotron({"data.dataset": dataset})
    assert result.values["data"]["sources"] == [
        {"path": "x/a-1/text", "name": "a-1", "weight": 3},
        {"path": "x/b/text", "name": "b", "weight": 1},
    ]
    assert lost(result) == {}


def test_a_weight_without_its_path_is_refused(nanotron):
    with pytest.raises(BadInput, match="do not pair up"):
        nanotron({"data.dataset.data_prefix": [1, "a", 2]})


def test_a_hub_dataset_keeps_its_subset_split_and_column(nanotron):
    dataset = {
        "hf_dataset_or_datasets": {"a/b": 1.0},
        "hf_dataset_config_name": "en",
        "text_column_name": "body",
    }
    sources = nanotron({"data.dataset": dataset}).values["data"]["sources"]
    assert sources == [{"hub": "a/b", "subset": "en", "split": "train", "column": "body"}]


def test_stages_share_one_list_of_sources_and_count_the_steps_done(nanotron, lost):
    stages = [
        stage(31, dataset_folder={"b": 4}),
        stage(1, dataset_folder="a"),
        stage(11, dataset_folder=["b", "a"]),
    ]
    result = nanotron(data_stages=stages)
    data = result.spec.data
    assert [(each.name, each.weight) for each in data.sources] == [("a", 1), ("b", 0)]
    assert [(each.step, each.weights) for each in data.stages] == [(10, {"a": 1, "b": 1}), (30, {"b": 4})]
    assert (data.seed, list(lost(result))) == (7, ["data_stages.2.data.dataset.dataset_folder"])


def test_a_split_that_looks_cumulative_is_still_divided_by_its_sum(nanotron):
    result = nanotron({"data.dataset.splits_string": "0.8,0.9,1"})
    assert (result.spec.data.validation, result.spec.data.test) == pytest.approx((0.9 / 2.7, 1 / 2.7))
    assert "looks cumulative" in result.text and "data.validation=0.1 data.test=0.1" in result.report
    assert "cumulative" not in nanotron({"data.dataset.splits_string": "1,1,1"}).report


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"{MODEL}.z_loss_enabled", True),
        (f"{MODEL}._use_doc_masking", True),
        (f"{MODEL}.sliding_window_size", 8),
        (f"{MODEL}.rope_scaling.factor", 2),
        (f"{MODEL}.novelty", 1),
        ("model.init_method.path", "weights"),
        ("optimizer.optimizer_factory.name", "sgd"),
        ("checkpoints.resume_checkpoint_path", "elsewhere"),
        ("data.dataset.fim_rate", 0.5),
    ],
)
def test_a_smaller_difference_is_reported(nanotron, lost, key, value):
    assert list(lost(nanotron({key: value}))) == [key]


def test_the_name_kill_switch_checkpoints_and_profiler_carry_over(nanotron):
    spec = nanotron(
        general={"run": "tiny_%date_%jobid", "kill_switch_path": "./halt"},
        checkpoints={"checkpoint_interval": 20, "save_initial_state": True},
        profiler={"profiler_export_path": "traces"},
    ).spec
    assert (spec.name, spec.stop.file, spec.logging.profile.start) == ("tiny", "./halt", 6)
    assert (spec.checkpoint.every, spec.checkpoint.keep, spec.checkpoint.at) == (20, "all", [0])
