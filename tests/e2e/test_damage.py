"""Real runs whose weights are damaged while they wait."""

import shutil

import pytest

from raytrain.artifacts.checkpoints import CheckpointFolder
from tests.support.homes import flip_a_byte
from tests.support.samples import questions, write_records
from tests.support.service import ENDLESS


def checkpoint_of(service, run):
    return CheckpointFolder(service.home.checkpoints(run)).path(20)


def test_no_run_succeeds_from_other_weights_than_it_names(service, tmp_path):
    damaged, sound = (service.finish(service.submit(f"train.seed={seed}")).id for seed in (1, 2))
    expected = service.result(service.submit(f"checkpoint.from={sound}", "train.steps=25", "train.seed=2"))
    service.reach(blocker := service.submit(ENDLESS, "resources.cpus=2", "priority=high"), 1)
    quiz = write_records(tmp_path / "quiz.jsonl", questions(2))
    doomed = {
        "fork": service.submit(f"checkpoint.from={damaged}", "train.steps=25"),
        "fine-tune": service.submit(f"model={{from: {damaged}}}", "data.tokenizer="),
        "evaluation": service.client.evaluate(damaged, quiz).id,
    }
    robbed = service.submit(f"checkpoint.from={sound}", "train.steps=25", "train.seed=2")
    for run in (*doomed.values(), robbed):
        service.until(run, lambda current: current.state == "queued")
    flip_a_byte(checkpoint_of(service, damaged) / "model.safetensors")
    shutil.rmtree(checkpoint_of(service, robbed))
    service.client.cancel(blocker)

    ended = {kind: service.client.wait(run) for kind, run in doomed.items()}
    assert {kind: run.state for kind, run in ended.items()} == dict.fromkeys(doomed, "failed")
    for run in ended.values():
        assert "model.safetensors does not match its checksum" in run.reason
        assert run.attempts == 1
    assert (checkpoint_of(service, doomed["fork"]) / "optimizer.safetensors").exists()
    assert service.result(robbed) == expected


@pytest.mark.parametrize("place", ["model", "data"])
def test_words_in_an_error_do_not_make_a_full_disk(service, tmp_path, place):
    if place == "model":
        (tmp_path / "own.py").write_text("def build(config):\n    raise RuntimeError('API quota exceeded')\n")
        run = service.submit(f"model.factory={tmp_path / 'own.py'}:build")
    else:
        rows = write_records(tmp_path / "rows.jsonl", [{"text": "a"}, {"API quota exceeded": 1}])
        run = service.submit(f"data.sources=[{rows}]")
    ended = service.until(run, lambda current: current.state.is_final or "disk" in (current.reason or ""))
    assert ended.state == "failed"
    assert "API quota exceeded" in ended.reason
