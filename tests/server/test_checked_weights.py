"""Whatever a run starts, resumes or is scored from is checked as it is loaded."""

import shutil

import pytest

from raytrain.control.models import evaluations
from raytrain.errors import RaytrainError
from raytrain.runtime.recorder import Recorder
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from tests.support.homes import HARMS, finish, flip_a_byte, model_of, pause, save, start
from tests.support.samples import questions, write_records


@pytest.fixture
def recorder(home, store, monkeypatch):
    monkeypatch.setattr("raytrain.runtime.recorder.enter_service_process", lambda _: None)
    return Recorder(home)


@pytest.fixture
def parent(home, store, submit):
    return finish(home, store, submit(), (5, 10))


def file_of(home, run, step, name="model.safetensors"):
    return home.checkpoints(run) / f"step-{step:08d}" / name


def weights_in(home, listed):
    return (home.root / listed[0] / "model.safetensors").read_text()


def resumed(api, home, store, run):
    assert api.post(f"/runs/{run}/resume").status_code == 200
    return start(home, store, run)


def events_of(store, run):
    return "\n".join(event.message for event in store.history.events(run))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "manifest.json"])
def test_a_fork_whose_only_checkpoint_is_damaged_fails_and_keeps_the_files(
    home, store, submit, parent, recorder, name
):
    fork = submit(checkpoint={"from": parent})
    flip_a_byte(file_of(home, fork, 10, name))  # It is a link, so the parent's is damaged too.
    with pytest.raises(RaytrainError, match=f"no sound checkpoint.*step 10: .*Run {parent} cannot"):
        recorder.newest_checkpoint(start(home, store, fork))
    assert len(list(file_of(home, fork, 10).parent.iterdir())) == 5


def test_a_fork_that_lost_its_checkpoint_takes_its_parents_again(api, home, store, submit, parent, recorder):
    forks = [submit(checkpoint={"from": parent}) for _ in range(2)]
    for fork in forks:
        shutil.rmtree(home.checkpoints(fork))
    listed = recorder.newest_checkpoint(start(home, store, forks[0]))
    assert listed
    assert weights_in(home, listed) == f"model.safetensors of {parent} at 10"
    api.delete(f"/runs/{parent}")
    with pytest.raises(RaytrainError, match="step 10: its folder is missing"):
        recorder.newest_checkpoint(start(home, store, forks[1]))


def test_a_fork_is_repaired_through_its_parents_archived_copy(home, store, submit, parent, send, recorder):
    send()
    fork = submit(checkpoint={"from": parent})
    flip_a_byte(file_of(home, fork, 10))
    listed = recorder.newest_checkpoint(start(home, store, fork))
    assert listed
    assert weights_in(home, listed) == f"model.safetensors of {parent} at 10"


def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(api, home, store, submit, recorder):
    run = pause(home, store, submit(), (5, 10))
    flip_a_byte(file_of(home, run, 10, "optimizer.safetensors"))
    attempt = resumed(api, home, store, run)
    assert weights_in(home, recorder.newest_checkpoint(attempt)).endswith("at 5")
    assert weights_in(home, recorder.newest_checkpoint(attempt)).endswith("at 5")  # as a second rank asks
    shutil.rmtree(home.staging(run), ignore_errors=True)  # as the attempt's end does
    aside = home.runs / run / "damaged/checkpoints/step-00000010/model.safetensors"
    assert aside.read_text().endswith("at 10")
    assert events_of(store, run).count("step 10 is damaged") == 1


@pytest.mark.parametrize("harm", [flip_a_byte, lambda path: shutil.rmtree(path.parent)])
def test_a_run_with_no_sound_checkpoint_fails_and_starts_over_only_on_a_retry(
    api, home, store, submit, recorder, harm
):
    run = pause(home, store, submit())
    harm(file_of(home, run, 10))
    attempt = resumed(api, home, store, run)
    with pytest.raises(RaytrainError, match=r"no sound checkpoint.*step 10.*`raytrain retry`"):
        recorder.newest_checkpoint(attempt)
    store.attempts.close(attempt, Outcome.FAILED, None, 0)
    store.runs.transition(run, Trigger.FAIL, None)
    api.post(f"/runs/{run}/retry")
    assert recorder.newest_checkpoint(start(home, store, run)) is None


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_fine_tune_refuses_damaged_weights_unless_a_sound_copy_is_left(
    home, store, submit, parent, recorder, harm, name
):
    attempt = start(home, store, submit(model={"from": parent}))
    (copy,) = home.base_models.glob(f"*/{name}")
    harm(copy)
    if copy.exists():  # It is a link, so the parent's is damaged too.
        with pytest.raises(RaytrainError, match=f"run:{parent}@10 is damaged.*{name} does not match"):
            recorder.base_model(attempt)
    else:
        recorder.base_model(attempt)
        assert copy.read_text() == f"{name} of {parent} at 10"


def test_a_fine_tune_is_repaired_from_the_archive(home, store, submit, parent, send, recorder):
    send()
    run = submit(model={"from": parent})
    flip_a_byte(file_of(home, parent, 10))
    listed = recorder.base_model(start(home, store, run))
    assert weights_in(home, listed) == f"model.safetensors of {parent} at 10"
    assert "was damaged, and has been replaced" in events_of(store, run)


def test_a_base_model_of_an_older_release_is_checked_against_its_run(home, store, submit, parent, recorder):
    attempt = start(home, store, submit(model={"from": parent}))
    for path in home.base_models.glob("*/checksums.json"):
        path.unlink()
    flip_a_byte(file_of(home, parent, 10))
    with pytest.raises(RaytrainError, match="does not match its checksum"):
        recorder.base_model(attempt)


@pytest.mark.parametrize("is_archived", [False, True])
def test_an_evaluation_scores_only_the_weights_that_it_pinned(
    api, home, store, parent, send, recorder, tmp_path, is_archived
):
    if is_archived:
        send()
    task = write_records(tmp_path / "quiz.jsonl", questions(2))
    spec = {"name": "scores", "models": [{"name": parent}], "tasks": [str(task)]}
    job = api.post("/evaluations", json={"spec": spec}).json()["id"]
    (order,) = store.tokens.open_requests()
    evaluations.prepare(home, store, order, lambda _: None)
    store.runs.transition(job, Trigger.READY, None)
    attempt = store.attempts.start(job, "worker", [Slot("node", 1)], "here")
    flip_a_byte(file_of(home, parent, 10))
    if is_archived:
        assert weights_in(home, recorder.scored_model(attempt, 0)) == f"model.safetensors of {parent} at 10"
    else:
        with pytest.raises(RaytrainError, match=r"damaged \(model.safetensors does not match its checksum"):
            recorder.scored_model(attempt, 0)
        assert not home.scored_models(job).exists()


def test_an_older_checkpoint_never_stands_in_for_a_missing_last_one(api, home, parent, values):
    shutil.rmtree(file_of(home, parent, 10).parent)
    answers = [
        api.get(f"/runs/{parent}/model"),
        api.post("/runs", json={"spec": values | {"checkpoint": {"from": parent}}}),
        api.post("/runs", json={"spec": values | {"model": {"from": parent}}}),
    ]
    for answer in answers:
        assert answer.status_code in (400, 409)
        assert "its newest checkpoint, of step 10, is missing" in answer.json()["error"]
    assert model_of(api, parent, step=5)["model.safetensors"].endswith(b"at 5")


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    "pattern", ["runs/*/*/*10/model.safetensors", "runs/*/*/*10/manifest.json", "tokenizers/*/tokenizer.json"]
)
def test_an_export_is_refused_or_repaired_but_never_wrong(api, home, parent, request, harm, pattern):
    model = model_of(api, parent)
    (path,) = home.root.glob(pattern)
    content = path.read_bytes()
    harm(path)
    assert api.get(f"/runs/{parent}/model").status_code in (400, 409)
    path.write_bytes(content)
    request.getfixturevalue("send")()
    harm(path)
    assert model_of(api, parent) == model
    assert path.read_bytes() == content


def test_a_changed_digit_in_a_manifest_is_noticed(api, home, store, submit):
    attempt = start(home, store, run := submit())
    save(home, store, attempt, 5, best=5)
    save(home, store, attempt, 9, best=9)
    manifest = file_of(home, run, 9, "manifest.json")
    manifest.write_text(manifest.read_text().replace('"best": 9', '"best": 5'))
    answer = api.get(f"/runs/{run}/model", params={"step": "best"})
    assert answer.status_code == 409
    assert "manifest.json does not match its checksum" in answer.json()["error"]
