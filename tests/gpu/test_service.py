"""A real service on a real card."""

import sys

import pytest

from tests.support.samples import chats, questions, write_records
from tests.support.service import Service, eventually

ON_THE_GPU = "resources={gpu: auto}", "train.precision=auto"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("gpu")) as service:
        yield service.up()


@pytest.fixture(scope="module")
def trained(service):
    return service.finish(service.submit(*ON_THE_GPU, "train={steps: 300, seq_len: 128}"))


def test_a_run_has_the_cards_readings_and_its_provenance(service, trained):
    last = service.client.metrics(trained.id)[-1]
    print(service.cli("status").stdout, service.cli("show", trained.id).stdout, last)
    assert trained.workers[0].device.startswith("gpu") and trained.peak_bytes > 0
    assert last["gpu_celsius"] > 0 and last["gpu_watts"] > 0 and last["gpu_memory_bytes"] > trained.peak_bytes
    assert last["val_loss"] < 2.5 and service.client.insight(trained.id).samples


def test_the_gpu_scores_as_the_cpu_does(service, trained):
    task = write_records(service.folder / "questions.jsonl", questions(200))
    service.client.export(trained.id, folder := service.folder / "model")
    evaluation = service.finish(service.client.evaluate(trained.id, task).id)
    (ours,) = service.client.scores(evaluation.id).results
    (theirs,) = service.json("eval", folder, "--on", task, "--cpu", "--wait")["results"]
    assert evaluation.workers[0].device.startswith("gpu")
    assert ours.metrics == pytest.approx(theirs["metrics"], rel=1e-3)


def test_lora_on_chats_is_proved_and_scored_as_it_trains(service, trained):
    data = write_records(service.folder / "chats.jsonl", chats(2000))
    task = write_records(service.folder / "few.jsonl", questions(20))
    changes = [
        f"model={{from: {trained.id}, lora: {{rank: 4}}}}",
        f"data={{sources: [{data}]}}",
        "train={steps: 1500, seq_len: 128, log_every: 100}",
        f"eval={{tasks: [{task}], every: 500}}",
    ]
    run = service.finish(service.submit(*ON_THE_GPU, *changes))
    print(service.log(run.id))
    first, *_, last = service.client.metrics(run.id)
    assert run.attempts == 1 and not any(path.failed for path in run.fast_paths)
    assert last["loss"] < first["loss"] - 0.5


def test_a_command_gets_the_card_and_is_warned_past_its_share(service):
    code = "import time, torch; held = torch.ones(2**30, device='cuda'); time.sleep(600)"
    run = service.json("run", "--gpus", 0.02, "--", sys.executable, "-c", code)["id"]
    try:
        eventually(lambda: "of GPU 0, past its" in service.cli("show", run).stdout, seconds=60, pause=1)
    finally:
        print(service.cli("status").stdout, service.cli("show", run).stdout)
        service.clear()
