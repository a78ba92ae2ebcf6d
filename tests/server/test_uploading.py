"""What a member's client sends to the service: only what the spec names."""

import json
from pathlib import Path

import pytest

from raytrain import Client
from raytrain.data.base_models import ModelOrigin
from raytrain.data.tokenizers.store import bytes_tokenizer, load_pretrained
from tests.support.serving import served

PLANTED = "planted-key"
BYSTANDERS = {
    name: json.dumps({"private_key": PLANTED})
    for name in ("service-account.json", "notes.txt", "my_vocab_notes.txt", "churn.model", "config.json")
}


@pytest.fixture
def member(api, home):
    token = api.post("/users", json={"name": "ann"}).json()["tokens"][0]["value"]
    api.patch("/users/ann", json={"may_run_code": True})
    return Client(served(home), token)


def folder_with(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def uploaded(home):
    return "".join(path.read_text() for path in home.uploads.iterdir() if path.is_file())


@pytest.mark.parametrize("named", ["tokenizer.json", ""])
def test_a_tokenizer_goes_without_the_files_beside_it(member, home, values, tmp_path, caplog, named):
    folder = folder_with(tmp_path / "project", BYSTANDERS | bytes_tokenizer().files)
    values["data"]["tokenizer"] = str(folder / named)
    there = member.submit(values).spec["data"]["tokenizer"]
    assert PLANTED not in uploaded(home)
    assert load_pretrained(there).size == bytes_tokenizer().size
    (note,) = caplog.messages
    assert "churn.model, config.json, my_vocab_notes.txt, notes.txt, service-account.json" in note


def test_a_model_goes_with_its_shards_and_its_tokenizer_alone(member, home, values, tmp_path):
    own = bytes_tokenizer().files | {
        "config.json": json.dumps({"model_type": "llama"}),
        "generation_config.json": "{}",
        "model.safetensors.index.json": json.dumps({"weight_map": {"a": "part-1.safetensors"}}),
        "part-1.safetensors": "weights",
    }
    folder = folder_with(tmp_path / "model", BYSTANDERS | {"model-old.safetensors": PLANTED} | own)
    there = member.evaluate([str(folder)], values["data"]["sources"]).spec["models"][0]["name"]
    assert PLANTED not in uploaded(home)
    assert {path.name for path in Path(there).iterdir()} == own.keys()
    assert "part-1.safetensors" in ModelOrigin(there).files()


def test_own_code_goes_with_what_its_factories_import(member, home, values, tmp_path, caplog):
    code = {"net.py": "import layers", "layers.py": "", "losses.py": "", "secrets.py": f"KEY = '{PLANTED}'"}
    folder = folder_with(tmp_path / "code", code)
    values["model"]["factory"] = f"{folder}/net.py:build"
    member.submit(values | {"loss": {"factory": f"{folder}/losses.py:build"}})
    assert PLANTED not in uploaded(home)
    assert {path.name for path in home.bundles.glob("*/*.py")} == {"net.py", "layers.py", "losses.py"}
    note = caplog.messages[-1]
    assert "secrets.py. Only the modules that the spec's functions import are sent." in note
