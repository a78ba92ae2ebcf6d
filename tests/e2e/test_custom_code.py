"""A model, an optimizer and a loss of the user's own."""

import shutil

import psutil
import pytest

from raytrain import Client, SpecError
from tests.support.samples import chats, write_records
from tests.support.service import eventually, held

SHORT = (
    "train.seq_len=32",
    "train.batch_size=4",
    "train.log_every=1",
    "resources.cpus=1",
    "checkpoint.every=20",
)


@pytest.fixture
def example(pytestconfig, tmp_path, service):
    folder = shutil.copytree(pytestconfig.rootpath / "examples/own_code", tmp_path / "own code")
    return folder / "own-code.yaml", (*SHORT, f"data.sources=[{service.corpus}]", "train.steps=100")


def test_the_example_survives_a_kill_and_an_edit_and_its_worker_is_its_own(service, example):
    with held():
        undisturbed, run = (service.client.submit(*example).id for _ in range(2))
        source = example[0].with_name("my_model.py")
        source.write_text(source.read_text().replace("past = ", "past = 1 / 0 * "))
        psutil.Process(service.reach_checkpoint(run).workers[0].pid).kill()
    broken = service.client.submit(*example).id
    assert service.result(run) == service.result(undisturbed)
    ended = service.client.show(run)
    assert ended.history[1].first_step >= 20
    assert ended.parameters == 164_737
    assert ended.loss < service.client.metrics(run)[0]["loss"] / 2
    assert service.log(run).count("each position sees") == 2
    assert "  mean_z " in service.log(run)
    assert service.client.metrics(run)[-1]["mean_z"] > 0
    assert "mean_z" in service.cli("doctor", run).stdout
    eventually(lambda: not psutil.pid_exists(ended.workers[0].pid))
    assert service.json("sample", run, "The ")["completion"]
    assert service.client.insight(run).samples
    failed = service.client.wait(broken)
    assert (failed.state, failed.attempts) == ("failed", 1)
    assert failed.spec["code"] != ended.spec["code"]
    assert failed.reason == "my_model.py:25: ZeroDivisionError: division by zero"
    assert "Traceback" in service.log(broken)
    assert service.client.fork(run, ["train.steps=701"]).spec["code"] == ended.spec["code"]


def test_only_a_trusted_member_may_send_code(service, example):
    member = Client(service.client.url, service.client.add_user("dana").tokens[0].value)
    with pytest.raises(SpecError, match="whom the admin trusts"):
        member.submit(*example)
    service.cli("user", "set", "dana", "--may-run-code")
    assert member.submit(*example).spec["code"] == service.client.submit(*example).spec["code"]


def test_a_patched_run_is_fine_tuned_on_chats_and_talked_to(service, pytestconfig, tmp_path):
    folder = shutil.copytree(pytestconfig.rootpath / "examples/patch", tmp_path / "patch")
    shutil.copy(pytestconfig.rootpath / "examples/transforms/transforms.py", folder)
    pauses = f"data.transform={folder}/transforms.py:add_pauses", "data.special_tokens=[<pause>]"
    base = service.finish(service.submit("recipe=tuned", f"model.patch={folder}/relu2.py:patch", *pauses))
    assert "fused loss" in service.log(base.id)
    assert "<pause>" in service.log(base.id)
    shutil.rmtree(folder)

    records = [
        {"messages": [*chat["messages"][:1], {"role": "assistant", "content": "Yes."}]} for chat in chats(99)
    ]
    tuning = {
        "model": {"from": base.id},
        "data": {"sources": [str(write_records(tmp_path / "chats.jsonl", records))]},
        "train": {"epochs": 2, "seq_len": 96, "batch_size": 4},
        "optimizer": {"lr": 0.02},
        "resources": {"cpus": 1},
    }
    tuned = service.finish(service.client.submit(tuning).id)
    assert tuned.parameters == base.parameters
    assert service.client.metrics(tuned.id)[-1]["epoch"] == 2
    assert "".join(service.client.chat(tuned.id, records[0]["messages"][:1], temperature=0)) == "Yes."
