"""Each fast path gives the plain path's loss and gradients."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from raytrain.data.loading.scoring import PADDING
from raytrain.spec import cost
from raytrain.training import devices
from raytrain.training.auto import resolve_auto
from raytrain.training.building import build_learner
from raytrain.training.devices import claim_device, use_own_stream
from raytrain.training.fast import attention, compiling, graphs
from raytrain.training.fast.trials import TrialInput, TrialProcess
from raytrain.training.objectives import fused_loss, next_token
from raytrain.training.process_group import ProcessGroup
from raytrain.types.token_flags import NOT_A_TARGET, STARTS_EXAMPLE
from tests.support import graph_stand_in
from tests.support.bench import Bench
from tests.support.samples import tiny_spec

# The largest error of a loss, and of each parameter's gradient, as a share of its length.
TOLERANCE = {"fp32": 1e-5, "bf16": 2e-2}
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_EACH_DEVICE = pytest.mark.parametrize("gpu", [None, pytest.param(0, marks=needs_a_gpu)])


def learner_for(gpu, *overrides):
    spec = tiny_spec("unread.txt", overrides=["model.vocab=257", *overrides])
    return build_learner(spec, 256, claim_device(gpu, 1, deterministic=True), ProcessGroup())


def batch_of(step, padded=False):
    batch = np.random.default_rng(step).integers(0, 257, (4, 33))
    if padded:
        batch[-1, 9:] = PADDING
    return batch


def loss_and_gradients(learner, batch):
    gradients = []
    learner.optimizer.parts[0].register_step_pre_hook(
        lambda *_: gradients.extend(parameter.grad.clone() for parameter in learner.model.parameters())
    )
    return [learner.step(1, batch, 0.0)[0], *gradients]


def assert_close(found, expected, tolerance):
    assert len(found) > 10
    for ours, plain in zip(found, expected, strict=True):
        assert (ours - plain).norm() <= tolerance * plain.norm()


def curve_and_weights(learner, steps=8):
    curve = [learner.step(step, batch_of(step), 1e-3 * step).clone() for step in range(1, steps + 1)]
    return [*curve, *(parameter.detach() for parameter in learner.model.parameters())]


@ON_EACH_DEVICE
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("tied", ["true", "false"])
@pytest.mark.parametrize("chunk_tokens", [128, 50])
def test_the_fused_loss(gpu, precision, tied, chunk_tokens, monkeypatch):
    monkeypatch.setattr(fused_loss, "MIN_CHUNK_TOKENS", chunk_tokens)
    monkeypatch.setattr(fused_loss, "CHUNK_LOGITS", {"cpu": 1, "cuda": 1})
    changes = (f"train.precision={precision}", f"model.config.tie_word_embeddings={tied}")
    fused, plain = (learner_for(gpu, *changes, f"train.fused_loss={on}") for on in ("true", "false"))
    batch, tolerance = batch_of(1, padded=True), TOLERANCE[precision]
    assert fused.summed_loss(batch, list) == pytest.approx(plain.summed_loss(batch, list), rel=tolerance)
    assert_close(loss_and_gradients(fused, batch), loss_and_gradients(plain, batch), tolerance)


@ON_EACH_DEVICE
@pytest.mark.long
def test_compiled_code_is_right_and_a_run_takes_it_from_its_proof(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    changes = ("train.fused_loss=true", "train.deterministic=true")
    compiled = learner_for(gpu, *changes)
    plain = learner_for(gpu, "train.fused_loss=false")
    batch = batch_of(1, padded=True)
    spec = tiny_spec("unread.txt", overrides=["model.vocab=257", *changes])
    with closing(
        TrialProcess(TrialInput(spec.to_json(), compiled.plan, batch, 256, gpu=gpu), 900, list)
    ) as proof:
        assert proof.run(("fused_loss", "compile")).fault is None
    counters = torch._dynamo.utils.counters["inductor"]
    before = counters.copy()
    compiled.compile(batch)
    assert counters["fxgraph_cache_hit"] > before["fxgraph_cache_hit"]
    assert counters["fxgraph_cache_miss"] == before["fxgraph_cache_miss"]
    assert_close(loss_and_gradients(compiled, batch), loss_and_gradients(plain, batch), TOLERANCE["fp32"])


@pytest.mark.long
def test_compiled_it_follows_the_plain_curve_and_resumes_bit_for_bit(bench):
    compiled, plain = bench("train.compile=true").train(), bench("train.fused_loss=false").train()
    assert compiled.resolved.train.compile is compiled.resolved.train.fused_loss is True
    assert compiled.values("loss") == pytest.approx(plain.values("loss"), abs=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):  # the process keeps the shape's code
        again = bench("train.compile=true").train(stop_at=7).train()
    assert again.resolved.train.compile is True
    assert again.result() == compiled.result()


@pytest.mark.long
def test_validation_and_the_runs_of_a_process_all_use_one_runs_compiled_code(bench):
    plain = bench("train.fused_loss=false").train()
    bench("train.compile=true").train()
    changes = [f"train.seed={seed}" for seed in range(2)] + ["model.init=0.03", "optimizer.lr=1e-4"]
    runs = [bench("train.compile=true", "train.sample_tokens=0", change) for change in changes]
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        ThreadPoolExecutor(4, None, torch.set_num_threads, [1]) as threads,
    ):
        list(threads.map(Bench.train, runs))
    assert [(run.resolved.train.compile, run.records[0]["compilations"]) for run in runs] == [(True, 0)] * 4
    assert runs[0].records[-1]["val_loss"] == pytest.approx(plain.records[-1]["val_loss"], abs=1e-4)


def test_code_for_one_processor_is_never_found_by_another(tmp_path, monkeypatch):
    def folder_on(**capabilities):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
        for _ in range(2):
            compiling.compile_parts(torch.nn.Identity())
        return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])

    wide, narrow = folder_on(avx512_f=True), folder_on(avx512_f=False)
    assert narrow != wide == folder_on(avx512_f=True) and wide.parent == narrow.parent == tmp_path


@pytest.mark.long
def test_only_a_new_shape_is_rehearsed(monkeypatch):
    monkeypatch.setattr(compiling, "_shapes", set())
    monkeypatch.setattr(compiling, "compile_parts", Mock())

    def passes(*overrides):
        learner, seen = learner_for(None, *overrides), []
        learner.model.get_input_embeddings().register_forward_hook(lambda *_: seen.append(1))
        learner.compile(batch_of(1))
        return len(seen)

    assert [passes(), passes("train.seed=1"), passes("train.precision=bf16")] == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "flags", "precision"),
    [
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], "bf16"),
        ("Intel Xeon", ["avx512_bf16"], "fp32"),
        ("AMD EPYC", ["avx512_bf16"], "bf16"),
        ("AMD EPYC", [], "fp32"),
    ],
)
def test_a_cpu_trains_in_bf16_only_where_that_is_faster(name, flags, precision, monkeypatch):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True) | {"cpu_name": name}
    )
    spec = tiny_spec("unread.txt", overrides=["train.precision=auto"])
    assert resolve_auto(spec, torch.device("cpu")).train.precision == precision


def test_attention_without_a_mask_is_still_causal():
    ours, stock = learner_for(None).model, learner_for(None).model
    stock.set_attn_implementation("eager")
    rows = torch.from_numpy(batch_of(1))
    torch.testing.assert_close(ours(rows).logits, stock(rows).logits)


@pytest.mark.parametrize("is_compiling", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_the_cpus_attention_in_bf16(is_compiling, kv_heads, monkeypatch):
    shape = ("model.heads=4", f"model.kv_heads={kv_heads}", "model.config.initializer_range=0.1")
    ours, stock = (learner_for(None, *shape, "train.precision=bf16") for _ in range(2))
    stock.model.set_attn_implementation("sdpa")
    expected = loss_and_gradients(stock, batch_of(1))
    monkeypatch.setattr(attention, "torch", Mock(wraps=torch, bfloat16=torch.bfloat16, inf=torch.inf))
    attention.torch.compiler.is_compiling.return_value = is_compiling
    assert_close(loss_and_gradients(ours, batch_of(1)), expected, TOLERANCE["bf16"])
    assert attention.torch.arange.called is is_compiling


@ON_EACH_DEVICE
@pytest.mark.parametrize("change", ["train.fused_loss=true", "train.micro_batch_size=3"])
@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_graph_replays_the_step_with_each_new_batch_and_rate(gpu, change, precision, monkeypatch):
    if gpu is None:
        monkeypatch.setattr(graphs, "record", graph_stand_in.record)
    graphed, plain = (learner_for(gpu, change, f"train.precision={precision}") for _ in range(2))
    use_own_stream(graphed.device)
    graphed.capture(batch_of(0))
    assert_close(curve_and_weights(graphed), curve_and_weights(plain), TOLERANCE[precision])
    replayed, computed = (
        learner.numbers(learner.step(9, batch_of(9), 0.0, logged=True), with_metrics=True).values
        for learner in (graphed, plain)
    )
    assert replayed == pytest.approx(computed, abs=0.02)
    assert replayed.keys() >= {"loss", "accuracy", "entropy"}
    sets = [np.concatenate([batch_of(10), batch_of(11), batch_of(12, padded=True)])[1:], batch_of(13)[:1]]
    replayed, computed = (np.array(learner.validator.sums(sets, list)) for learner in (graphed, plain))
    assert replayed[:, [0, 2]] == pytest.approx(computed[:, [0, 2]], rel=TOLERANCE[precision])
    assert replayed[:, 1] == pytest.approx(computed[:, 1], abs=1)


@needs_a_gpu
def test_a_graphed_run_resumes_bit_for_bit(bench):
    changes = ("train.cuda_graph=true", "train.fused_loss=true", "model.config.attention_dropout=0.3")
    device = claim_device(0, 1, deterministic=True)
    resumed = bench(*changes).train(stop_at=7, device=device).train(device=device)
    assert resumed.resolved.train.cuda_graph is True
    assert resumed.result() == bench(*changes).train(device=device).result()


@ON_EACH_DEVICE
def test_runs_in_one_process_keep_their_own_numbers(gpu):
    def run(seed):
        learner = learner_for(gpu, f"train.seed={seed}", "model.config.attention_dropout=0.3")
        use_own_stream(learner.device)
        return [each.cpu() for each in curve_and_weights(learner, steps=20)]

    with ThreadPoolExecutor(3) as threads:
        side_by_side = list(threads.map(run, range(3)))
    for seed, found in enumerate(side_by_side):
        assert_close(found, run(seed), tolerance=0)


def test_on_the_cpu_auto_compiles_only_a_long_run():
    def resolved(steps):
        changes = ["model={preset: nano}", f"train={{steps: {steps}, seq_len: 256, batch_size: 16}}"]
        train = resolve_auto(tiny_spec("unread.txt", overrides=changes), torch.device("cpu")).train
        return train.compile, train.fused_loss, train.cuda_graph

    assert resolved(100) == (False, True, False)
    assert resolved(100_000) == (True, True, False)


@pytest.mark.parametrize(
    ("capability", "change", "precision"),
    [
        (9, "name=a", "bf16"),
        (7.5, "name=a", "fp16"),
        (7.5, "model={from: org/model}", "fp32"),
        (6.1, "name=a", "fp32"),
    ],
)
def test_a_gpu_takes_the_precision_that_suits_it_and_no_path_without_a_proof(
    capability, change, precision, monkeypatch
):
    monkeypatch.setattr(devices, "capability", lambda _: capability)
    spec = tiny_spec("unread.txt", overrides=["train={steps: 1M, micro_batch_size: 1}", change])
    train = resolve_auto(spec, torch.device("cuda")).train
    assert (train.precision, bool(train.loss_scale)) == (precision, precision == "fp16")
    assert train.compile is train.fused_loss is train.cuda_graph is train.sparse_attention is False


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_padded_vocabulary_changes_neither_the_loss_nor_a_gradient(precision, monkeypatch):
    monkeypatch.setattr(fused_loss, "VOCAB_MULTIPLE", {"cpu": 64})
    changes = f"train.precision={precision}", "train.loss_scale={initial: 1024}"
    fused, plain = (learner_for(None, *changes, f"train.fused_loss={on}") for on in ("true", "false"))
    widths, batch = [], batch_of(1, padded=True)
    fused.objective.chunk_loss.register_forward_hook(lambda _, inputs, __: widths.append(len(inputs[1])))
    tolerance = {"fp32": 1e-5, "fp16": 3e-3}[precision]
    assert_close(loss_and_gradients(fused, batch), loss_and_gradients(plain, batch), tolerance)
    assert widths == [320]


@pytest.mark.parametrize("family", ["llama", "gpt_bigcode"])
def test_grouped_heads_without_flash_attention(family, monkeypatch):
    shape = f"model.family={family}", "model.heads=4", "model.kv_heads=1"
    expected = loss_and_gradients(learner_for(None, *shape), batch_of(1))
    monkeypatch.setattr(attention, "_may_lack_flash", lambda _: True)
    monkeypatch.setattr(attention, "sdpa_attention_forward", None)
    assert_close(loss_and_gradients(learner_for(None, *shape), batch_of(1)), expected, 1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("shape", ["{family: llama, kv_heads: 2}", "{family: gpt2}", "{family: gemma3_text}"])
def test_sparse_attention_gives_the_dense_masks_loss(shape):
    """torch has no backward pass of it for the CPU."""
    spec = tiny_spec(
        "unread.txt",
        overrides=[f"model={shape[:-1]}, layers: 1, hidden: 64, heads: 4, init: 0.3}}", "train.seq_len=300"],
    )
    model = build_learner(spec, 256, torch.device("cpu"), ProcessGroup()).model
    rows = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, 301)))
    rows[0, [0, 40, 200]] |= STARTS_EXAMPLE | NOT_A_TARGET
    objectives = [next_token.NextToken(model, packed) for packed in (True, True, False)]
    objectives[0].has_sparse_attention = True
    with torch.no_grad():
        sparse, dense, unpacked = (objective(rows).item() for objective in objectives)
    assert sparse == pytest.approx(dense, rel=1e-5) and unpacked != pytest.approx(dense, rel=1e-4)
    last_queries = next_token.inputs_of(rows, True, True)["attention_mask"].to_dense()[:, 0, 2]
    assert last_queries.tolist() == [[0, 1, 1], [1, 1, 1]]


def test_the_memory_estimate_knows_the_size_of_a_chunk():
    assert fused_loss.CHUNK_LOGITS["cuda"] == cost.GPU_CHUNK_LOGITS


@pytest.mark.long
def test_the_benchmarks_loop_needs_none_of_the_services_packages():
    code = "import sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); import benchmarks.speed.__main__"
    absent = ["ray", "pydantic", "pyarrow", "msgspec", "psutil", "xxhash", "fastapi", "platformdirs"]
    done = subprocess.run([sys.executable, "-c", code, *absent], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
