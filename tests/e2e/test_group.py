"""A member on another machine, who has only a URL and a token."""

import json
import subprocess

import pytest
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from raytrain.data.tokenizers.store import bytes_tokenizer
from raytrain.spec.yaml_text import read_yaml
from tests.support.hub_uploads import TOKEN
from tests.support.samples import write_corpus, write_megatron
from tests.support.service import RAYTRAIN, Service, eventually
from tests.support.tools import needs


@pytest.fixture
def member(service, tmp_path, hub):
    token = service.json("user", "add", "ann")["token"]
    laptop = Service(tmp_path, env=hub.env | {"HF_TOKEN": TOKEN})
    write_corpus(laptop.corpus, seed=7)
    login = subprocess.run(
        [RAYTRAIN, "login", service.client.url], input=f"{token}\r\n".encode(), env=laptop.env
    )
    assert login.returncode == 0 and laptop.home.login_file.stat().st_mode & 0o077 == 0
    yield laptop
    service.cli("user", "rm", "ann")


def test_a_member_submits_a_local_file_watches_exports_and_publishes(member, service, hub, tmp_path):
    first = member.cli("submit", "tiny.yaml", "name=<b>*mine*", "--wait", "--json")
    run = json.loads(first.stdout)
    assert (
        run["owner"] == "ann"
        and "uploading corpus.txt" in first.stderr
        and "step 20/20" in member.cli("logs", run["id"]).stdout
    )
    assert "uploading" not in member.cli("submit", "tiny.yaml").stderr and not member.home.store_file.exists()
    assert service.result(run["id"]) == service.result(service.submit(f"data.sources=[{member.corpus}]"))
    member.cli("export", run["id"], "model")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.hidden_size == 32

    hub.failures = 1
    assert "Try again later" in member.cli("publish", run["id"], "ann/tiny", "--private", code=1).stderr
    assert member.json("publish", run["id"], "ann/tiny", "--private")["url"] == f"{hub.url}/ann/tiny"
    assert hub.private["ann/tiny"] and service.client.show(run["id"]).hub_url == f"{hub.url}/ann/tiny"
    files = hub.files["ann/tiny"]
    assert (
        files["model.safetensors"] == (tmp_path / "model/model.safetensors").read_bytes()
        and "tokenizer.json" in files
    )
    (events,) = (name for name in files if name.startswith("runs/events"))
    (tmp_path / "events.tfevents").write_bytes(files[events])
    assert len(EventAccumulator(str(tmp_path / "events.tfevents")).Reload().Scalars("loss")) == 20
    card = ModelCard(files["README.md"].decode())
    assert (
        card.data.library_name == "transformers"
        and f"{run['val_loss']:.4f}" in card.text
        and "loss.svg" in files
    )
    assert r"# &lt;b&gt;\*mine\*" in card.text and str(service.home.root) not in card.text
    again = read_yaml(card.text.partition("```yaml")[2].partition("```")[0])[0]
    (tmp_path / "again.yaml").write_text(json.dumps(again))
    assert service.result(member.json("submit", "again.yaml")["id"]) == service.result(run["id"])

    theirs = service.submit("train.steps=10M", owner="ben")
    assert (
        "belongs to ben" in member.cli("cancel", theirs, code=1).stderr
        and member.json("cancel", "--all") == []
    )
    assert "only admins" in member.cli("user", "ls", code=1).stderr
    assert (
        "add --yes" in member.cli("rm", "--all", code=2).stderr
        and len(member.json("rm", "--all", "--yes")) == 3
    )
    assert "raytrain logout" in member.cli("up", code=2).stderr


def test_folders_tokenized_pairs_and_tokenizers_are_uploaded_too(member, service, tmp_path):
    for name, text in bytes_tokenizer().files.items():
        (tmp_path / "my tokenizer").mkdir(exist_ok=True)
        (tmp_path / "my tokenizer" / name).write_text(text)
    (tmp_path / "texts/é").mkdir(parents=True)
    (
        write_corpus(tmp_path / "texts/é/a.txt", 40),
        write_megatron(tmp_path / "ids", [*range(200)] * 9, "<u2", 8),
    )
    changes = (
        f"data.sources=[{tmp_path}/texts/*/*.txt, {tmp_path}/ids, {tmp_path}/texts]",
        f"data.tokenizer={tmp_path}/my tokenizer",
    )
    assert service.result(member.json("submit", "tiny.yaml", *changes)["id"]) == service.result(
        service.submit(*changes)
    )


def test_a_spec_is_published_at_its_end_and_a_refusal_fails_no_run(member, service, hub):
    published = member.json("submit", "tiny.yaml", "publish.repo=ann/auto")["id"]
    member.env["HF_TOKEN"] = "hf_wrong"
    refused = member.json("submit", "tiny.yaml", "publish.repo=ann/refused")["id"]
    assert eventually(lambda: service.client.show(published).hub_url) and hub.private["ann/auto"]
    eventually(lambda: "failed: the Hub did not take" in (service.client.show(refused).publishing or ""))
    assert service.client.show(refused).state == "succeeded"
    eventually(lambda: not list(service.home.root.glob("secrets/hub-*")))
    kept = [service.home.service_log, *service.home.root.glob("store.db*")]
    assert not any(secret in path.read_bytes() for path in kept for secret in (TOKEN.encode(), b"hf_wrong"))


def test_a_machine_wide_setting_keeps_every_account_from_starting_its_own(service, tmp_path):
    (tmp_path / "etc/raytrain").mkdir(parents=True)
    (tmp_path / "etc/raytrain/service.toml").write_text(
        f'url = "{service.client.url}"\nhome = "{service.home.root}"\n'
    )
    machine = {"XDG_CONFIG_DIRS": str(tmp_path / "etc")}
    account = Service(tmp_path, env=machine)
    assert (
        "raytrain login" in account.cli("submit", "tiny.yaml", code=1).stderr
        and not account.home.root.exists()
    )
    assert "service.toml points at" in account.cli("up", code=2).stderr
    assert Service(tmp_path, service.home.root, machine).json("up")["url"] == service.client.url


@needs("systemd-analyze")
def test_the_systemd_unit_is_valid(tmp_path, pytestconfig):
    text = (pytestconfig.rootpath / "cluster/raytrain.service").read_text()
    (tmp_path / "raytrain.service").write_text(text.replace("/opt/raytrain/bin/raytrain", RAYTRAIN))
    checked = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "raytrain.service"], capture_output=True, text=True
    )
    assert (checked.returncode, checked.stderr) == (0, "")
