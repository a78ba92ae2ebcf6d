"""What a run takes of its parent's own code, and who may run it. The parent is a stored run with a patch."""

import json
import sqlite3

import pytest

from raytrain.artifacts.code import keep_code
from raytrain.control.models.generation import InferenceProcess
from raytrain.control.runs.own_code import stored_sources
from raytrain.control.runs.previews import preview_for
from raytrain.control.runs.submissions import Submissions
from raytrain.control.specs import spec_of
from raytrain.errors import Forbidden, SpecError
from raytrain.home import Home
from raytrain.spec import load_spec
from raytrain.spec.own_code import what_cannot_apply
from raytrain.store import Store
from raytrain.types.users import Caller, Role
from tests.release.stored import RELEASES, unpacked
from tests.support.samples import tiny_spec, write_corpus

ADMIN = Caller(None, Role.ADMIN)
MEMBER = Caller("member", Role.MEMBER)
SOURCES = {"idea.py": b"import layers\npatch = other = print", "layers.py": b"old = 1", "notes.py": b""}


@pytest.fixture
def home(tmp_path):
    return Home(unpacked(RELEASES[-1], tmp_path) / "home")


@pytest.fixture
def store(home):
    store = Store(home.store_file)
    run = store.runs.resolve("whole", None)
    spec = spec_of(store, run)
    spec.model.patch = "idea.py:patch"
    spec.code = keep_code(home, SOURCES)
    store.runs.set_spec(run, spec.to_json())
    return store


@pytest.fixture
def tune(home, store, tmp_path):
    corpus = write_corpus(tmp_path / "corpus.txt", 10)
    (tmp_path / "code").mkdir()

    def admitted(*overrides, files=(), caller=ADMIN):
        for name, source in dict(files).items():
            (tmp_path / "code" / name).write_bytes(source)
        values = {"model": {"from": "whole"}, "data": {"sources": [str(corpus)]}, "train": {"steps": 1}}
        spec = load_spec(values, [each.format(tmp_path / "code") for each in overrides]).spec
        return Submissions(home, store).admitted(spec, caller)

    return admitted


def test_a_fine_tune_inherits_the_patch_and_may_add_one(home, store, tune):
    assert [step.function for step in tune().model_steps] == ["idea.py:patch"]
    assert stored_sources(home, store, tune().code) == SOURCES
    spec = tune("model.patch={}/more.py:patch", files={"more.py": b"patch = print", "layers.py": b"new = 1"})
    assert [step.function for step in spec.model_steps] == ["idea.py:patch", "more.py:patch"]
    assert stored_sources(home, store, spec.code) == SOURCES | {"more.py": b"patch = print"}


def test_a_spec_that_still_names_its_parents_patch_gets_it_once(tune):
    assert len(tune("model.patch={}/idea.py:patch", files=SOURCES).model_steps) == 1
    with pytest.raises(SpecError, match="has this patch already, with other"):
        tune("model.patch={}/idea.py:patch", "model.options.width=2")


@pytest.mark.parametrize("function", ["model.patch={}/idea.py:patch", "loss.factory={}/idea.py:other"])
def test_a_file_that_the_parent_needs_cannot_change_in_silence(tune, function):
    with pytest.raises(SpecError, match=r"layers\.py has changed since the run that this one starts from"):
        tune(function, files=SOURCES | {"layers.py": b"new = 1"})


def test_a_member_needs_trust_to_tune_it_to_talk_to_it_and_to_preview_a_transform(
    home, store, tune, tmp_path
):
    with pytest.raises(SpecError, match="whom the admin trusts"):
        tune(caller=MEMBER)
    with pytest.raises(Forbidden, match="whom the admin trusts"):
        InferenceProcess(home, store).model("whole", MEMBER)
    spec = tiny_spec({"builtin": "python-stdlib"}, overrides=[f"data.transform={tmp_path}/a.py:change"])
    with pytest.raises(SpecError, match="whom the admin trusts"):
        preview_for(home, store, spec, 1, MEMBER)


def test_a_stored_run_with_a_factory_keeps_the_defaults_that_it_had(home):
    with sqlite3.connect(home.store_file) as old:
        change = {"recipe": "tuned", "model": {"factory": "a.py:build"}, "train": {"fused_loss": False}}
        old.execute("UPDATE runs SET spec = json_patch(spec, ?) WHERE name = 'whole'", [json.dumps(change)])
    old.close()
    store = Store(home.store_file)
    spec = spec_of(store, store.runs.resolve("whole", None))
    assert spec.optimizer.embedding_lr_scale is None
    assert spec.model.tied


def test_what_a_factory_loses_is_said():
    def notes(*overrides):
        return " ".join(what_cannot_apply(tiny_spec("unread", overrides=["recipe=tuned", *overrides])))

    assert not notes("model.patch=a.py:patch")
    assert "draws its own first weights" in notes("model.factory=a.py:build")
    assert "train.fused_loss" in notes("loss.factory=a.py:loss")
    assert "`tuned` does not apply" in notes("optimizer.factory=a.py:optimizer")
