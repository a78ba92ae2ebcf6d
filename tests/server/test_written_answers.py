"""Reading what a model wrote, and naming a model that is no run's."""

import json

from raytrain.training.inference.sampling import sample
from raytrain.types.scores import Scoring
from raytrain_cli.output import harmless
from tests.support.homes import finish, write_answers
from tests.support.models import write_model


def test_answers_are_chosen_by_task_and_step(api, home, store, submit, cli):
    run = finish(home, store, submit())
    assert "no score of written answers" in api.get(f"/runs/{run}/answers").json()["error"]
    write_answers(store, run, ["0", "0"], step=10)
    write_answers(store, run, ["So 2.", "5\x1b[2J\nor so"])
    printed = cli("answers", run, "--wrong").out
    assert printed.splitlines()[-6:] == [
        "Item 2 is wrong.",
        "  prompt   2 + 2?",
        "  expected 4",
        "  written  5\\x1b[2J",
        "           or so",
        "  taken    2",
    ]
    write_answers(store, run, ["2"], name="other")
    assert api.get(f"/runs/{run}/answers").json()["error"] == "name one task: sums, other"
    earlier = json.loads(cli("answers", run, "--on", "sums", "--step", 10, "--json").out)
    assert [each["written"] for each in earlier["answers"]] == ["0", "0"]
    assert "only 10, 20" in api.get(f"/runs/{run}/answers?task=sums&step=15").json()["error"]


def test_a_member_reads_only_the_items_that_they_gave(api, home, store, values, as_user, upload):
    owner = as_user("bob")
    values["data"]["sources"] = [f"{upload(owner, {'text.txt': 'Some text.'})}/text.txt"]
    run = finish(home, store, owner.post("/runs", json={"spec": values}).json()["id"])
    write_answers(store, run, ["2"])
    path = f"/runs/{run}/answers"
    assert owner.get(path).json()["answers"][0]["is_right"]
    assert as_user("eve").get(path).status_code == 403
    store.scores.set_scoring(run, Scoring([]))  # The score is now one that an admin's evaluation has filed.
    assert owner.get(path).status_code == 403
    assert api.get(path).status_code == 200


def test_sample_takes_a_folder_with_no_service_and_runs_none_of_its_code(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    folder = write_model(tmp_path / "model")
    wanted = sample(folder, "The miller", tokens=5, temperature=0, seed=None)
    assert cli("sample", "model", "The miller", "--tokens", 5, "--temperature", 0).out == harmless(
        f"The miller{wanted}\n"
    )
    assert "a step is for a run" in cli("sample", "./model", "--step", 3, code=2).err
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoConfig": "modeling_raytrain.X"}})
    )
    assert "no folder's code is run" in cli("sample", folder, code=2).err


def test_a_name_that_ends_in_gguf_never_becomes_a_folder(tmp_path, home, store, submit, cli):
    run = finish(home, store, submit())
    refusal = cli("export", run, tmp_path / "x.gguf", "--format", "transformers", code=2).err
    assert "is the name of a GGUF file" in refusal
    assert not (tmp_path / "x.gguf").exists()
