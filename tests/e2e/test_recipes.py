"""Other trainers' recipes, and what they ask of the service: limits, loggers and kept checkpoints."""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from tests.support.samples import documents, write_megatron
from tests.support.service import held

SHARED = Path(__file__).parents[3] / "shared/data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public configs are not here")
SMALL = (
    "model.layers=2",
    "model.hidden=32",
    "model.heads=2",
    "model.ffn=64",
    "model.vocab=384",
    "train.seq_len=32",
)
TWO_WORKERS = ("train.batch_size=8", "data.tokenizer=bytes", "resources.workers=2")


def megatron_file(prefix, seed=0):
    return write_megatron(
        prefix, [byte for text in documents(60, seed) for byte in (*text.encode(), 256)], "<u2", 8
    )


def imported(service, path, *configs):
    path.write_text(service.cli("import", *(SHARED / config for config in configs)).stdout)
    return path


def logged_losses(folder):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars("loss")]


def losses(service, run):
    return [(record["step"], pytest.approx(record["loss"])) for record in service.client.metrics(run)]


@needs_shared
def test_the_neox_recipe_trains_on_two_workers(service, tmp_path):
    spec = imported(
        service, tmp_path / "neox.yaml", "neox/pause-run-1B-pause.yml", "neox/pause-run-local_setup.yml"
    )
    source = f"data.sources.0.path={megatron_file(tmp_path / 'tokens')}"
    # In the recipe's own warm-up, 40 steps would learn nothing.
    short = "train.steps=40", "schedule.warmup=5"
    run = service.json("submit", spec, *SMALL, *TWO_WORKERS, source, *short, "--wait")
    assert len(run["workers"]) == 2
    assert run["spec"]["train"]["precision"] == "fp16"
    assert run["val_loss"] < service.client.metrics(run["id"])[0]["loss"]
    assert run["checkpoints"]["steps"] == [0, 1, 2, 4, 8, 16, 32, 40]
    assert service.json("export", run["id"], tmp_path / "early", "--step", 2)["step"] == 2
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "early").config.model_type == "gpt_neox"
    assert "it has 0, 1, 2, 4" in service.cli("export", run["id"], tmp_path / "x", "--step", 3, code=2).stderr
    service.cli("files", run["id"], tmp_path / "events")
    assert logged_losses(tmp_path / "events") == losses(service, run["id"])
    assert "Weights & Biases: offline" in service.log(run["id"])


@needs_shared
def test_the_brrr_recipe_trains_on_92_sources_until_its_kill_switch(service, tmp_path):
    spec = imported(service, tmp_path / "brrr.yaml", "nanotron/brrr_1b_starcoder.yaml")
    paths = [f"data.sources.{n}.path={megatron_file(tmp_path / f'tokens-{n}', n)}" for n in range(92)]
    run = service.json("submit", spec, *SMALL, *TWO_WORKERS, *paths, f"stop.file={tmp_path / 'kill'}")["id"]
    service.reach(run, 10)
    (tmp_path / "kill").touch()
    ended = service.json("wait", run)
    assert ended["state"] == "stopped"
    assert "kill switch" in ended["reason"]
    assert len(ended["workers"]) == 2
    assert len(ended["spec"]["data"]["sources"]) == 92
    assert ended["val_loss"]
    assert ended["test_loss"]
    assert service.json("export", run, tmp_path / "model")["step"] == ended["step"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.multi_query
    assert logged_losses(service.home.outputs(run)) == losses(service, run)
    assert "remove its kill switch" in service.cli("retry", run, code=1).stderr


def test_a_run_without_an_end_stops_at_its_time_and_a_retry_gives_it_as_much_again(service, tmp_path):
    endless = ("train.steps=", "schedule.kind=constant", "stop.time=1s", f"logging.tensorboard={tmp_path}")
    run = service.json("submit", service.spec, *endless, "--wait")
    assert run["state"] == "stopped"
    assert run["total_steps"] is None
    assert "limit of 1s" in run["reason"]
    assert "/∞" in service.cli("show", run["id"]).stdout
    service.client.retry(run["id"])
    again = service.client.wait(run["id"])
    assert again.state == "stopped"
    assert again.step > run["step"]
    assert again.attempts == 2
    assert logged_losses(tmp_path / run["id"]) == losses(service, run["id"])


def test_events_stand_once_after_steps_are_taken_again(service):
    with held():
        run = service.submit("train.steps=80", "logging.tensorboard=true", "checkpoint.every=1000")
        service.reach(run, 5)
        service.client.restart(run)
        service.until(run, lambda current: current.history[0].outcome)
    service.finish(run)
    assert len(list(service.home.outputs(run).iterdir())) == 2
    assert logged_losses(service.home.outputs(run)) == losses(service, run)


def test_the_best_checkpoint_outlives_newer_ones_and_a_broken_logger_fails_nothing(service, tmp_path):
    worsening = (
        "schedule={kind: constant, warmup: 40}",
        "optimizer.lr=1",
        "train.eval_every=5",
        "train.steps=99",
    )
    logging = f"logging={{tensorboard: {service.corpus}/events, profile: {{start: 2}}}}"
    run = service.client.wait(
        service.submit(*worsening, logging, "checkpoint={every: 5, keep: 1}", "stop.tokens=5120")
    )
    assert (run.state, run.step, run.reason) == ("stopped", 40, "it reached its limit of 5,120 tokens")
    best = min(
        (record for record in service.client.metrics(run.id) if "val_loss" in record),
        key=lambda r: r["val_loss"],
    )
    assert service.client.checkpoints(run.id).steps == [best["step"], 40]
    assert service.json("export", run.id, tmp_path / "best", "--best")["step"] == best["step"]
    assert service.log(run.id).count("no TensorBoard events") == 1
    (trace,) = service.client.fetch_files(run.id, tmp_path / "files")
    assert json.loads(trace.read_text())["traceEvents"]
