"""From a spec to a model, as a user goes."""

import csv
import io
import json
import re
import signal
import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.samples import documents, write_corpus
from tests.support.service import ENDLESS, eventually


@pytest.fixture(scope="module")
def trained(_shared_service):
    service = _shared_service
    held_out = service.folder / "held-out.txt"
    held_out.write_text(" ".join(documents(30, seed=9)), encoding="utf-8")
    changes = ("name=first", "train.steps=95", "train.log_every=10", "data.tokenizer={train: 320}")
    return service.json("submit", service.spec, *changes, "data.validation=[held-out.txt]", "--wait")


@pytest.mark.smoke
def test_submit_and_wait_gives_what_show_has(service, trained):
    assert trained == service.json("show", "first") == service.json("wait", trained["id"][:5])
    assert (trained["state"], trained["step"], trained["total_steps"], trained["attempts"]) == (
        "succeeded",
        95,
        95,
        1,
    )
    assert trained["workers"][0].keys() >= {"node", "pid", "device"}
    assert json.dumps(trained["spec"]).count('"auto"') == 1
    assert trained["spec"]["checkpoint"]["every"] == "auto"


@pytest.mark.smoke
def test_show_accounts_for_all_of_the_runs_time(service, trained):
    spent = trained["time"]
    assert spent["total_seconds"] == pytest.approx(trained["finished_at"] - trained["created_at"], rel=0.05)
    assert spent["seconds"].keys() >= {
        "preparing",
        "starting",
        "steps",
        "validation",
        "checkpoints",
        "samples",
    }
    in_steps = trained["tokens"] / spent["seconds"]["steps"]
    on_workers = trained["tokens"] / trained["seconds"]
    assert spent["in_steps"]["tokens_per_second"] == pytest.approx(in_steps, rel=0.02)
    assert spent["whole_run"]["tokens_per_second"] == pytest.approx(on_workers, rel=0.05)
    shown = service.cli("show", "first").stdout
    assert f"{spent['in_steps']['tokens_per_second']:,.0f} tokens/s in its steps" in shown
    assert re.search(rf"\nvalidation +{spent['seconds']['validation']:.2f}s +[0-9.]+%\n", shown)


@pytest.mark.smoke
def test_the_curve_falls_and_ends_with_a_validated_last_step(service, trained):
    rows = list(csv.DictReader(io.StringIO(service.cli("metrics", "first").stdout)))
    assert [int(row["step"]) for row in rows] == [1, *range(10, 91, 10), 95]
    assert float(rows[-1]["loss"]) == trained["loss"] < float(rows[0]["loss"]) - 1
    assert float(rows[-1]["val_loss"]) == trained["val_loss"]
    assert [record["loss"] for record in service.json("metrics", "first")] == [
        float(row["loss"]) for row in rows
    ]


@pytest.mark.smoke
def test_stock_transformers_gets_the_reported_validation_loss_from_the_export(service, trained, tmp_path):
    service.cli("export", "first", tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    end, text = tokenizer.eos_token_id, (service.folder / "held-out.txt").read_text(encoding="utf-8")
    ids = torch.tensor([end, *tokenizer.encode(text), end])
    windows = [ids[start : start + 33] for start in range(0, len(ids) - 1, 32)]
    with torch.no_grad():
        nats = sum(
            torch.nn.functional.cross_entropy(model(w[None, :-1]).logits[0], w[1:], reduction="sum")
            for w in windows
        )
    assert nats.item() / (len(ids) - 1) == pytest.approx(trained["val_loss"], rel=1e-5)


def test_export_replaces_another_model_only_when_told_to(service, trained, tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    assert "model.safetensors" in service.cli("export", "first", tmp_path, code=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
    service.cli("export", "first", tmp_path, "--overwrite")
    assert (tmp_path / "model.safetensors").stat().st_size > 10_000


def test_sample_goes_on_from_the_prompt(service, trained):
    done = service.cli("sample", "first", "The miller", "--tokens", 60, "--seed", 1)
    assert done.stdout.startswith("The miller") and len(done.stdout) > 15 and done.stderr == ""


def test_logs_follow_a_run_to_its_end(service):
    log = service.cli("logs", "-f", service.submit()).stdout
    assert "step 20/20" in log and log.endswith("succeeded: 20 steps done\n")


def test_three_runs_at_once_tokenize_their_corpus_once(service):
    corpus = write_corpus(service.folder / "three.txt", seed=3)
    submits = [
        service.popen(
            "submit", service.spec, "data.sources=[three.txt]", f"train.seed={seed}", "--wait", "--json"
        )
        for seed in range(3)
    ]
    runs = [json.loads(process.communicate()[0]) for process in submits]
    assert [run["state"] for run in runs] == ["succeeded"] * 3
    assert len({run["loss"] for run in runs}) == 3
    (entry,) = [entry for entry in service.json("cache", "ls") if entry["source"] == str(corpus)]
    assert (entry["shards_built"], entry["hits"]) == (entry["shards"], 2)


def test_runs_share_the_cores_and_cancel_frees_one_for_the_run_that_waits(service):
    first, second = service.submit(ENDLESS), service.submit(ENDLESS)
    pids = {service.reach(run, 1).workers[0].pid for run in (first, second)}
    third = service.submit()
    waiting = service.until(third, lambda run: run.place)
    assert (waiting.place, waiting.reason) == (
        1,
        "next in line: waiting for 1 core",
    ) and waiting.expected_start
    status = service.json("status")
    assert [[run["id"] for run in status[key]] for key in ("running", "queued")] == [[first, second], [third]]
    assert waiting.reason in service.cli("status").stdout

    request = urllib.request.Request(
        f"{service.client.url}/metrics", headers={"Authorization": f"Bearer {service.home.token}"}
    )
    gauges = {
        each.name: each.samples
        for each in text_string_to_metric_families(urllib.request.urlopen(request).read().decode())
    }
    assert gauges["raytrain_queue_length"][0].value == 1
    assert {sample.labels["run"] for sample in gauges["raytrain_run_loss"]} == {first, second}

    service.cli("cancel", first)
    assert service.finish(third).workers[0].pid in pids
    assert "cancelled" in service.cli("wait", first, code=1).stderr


def test_the_services_own_actors_and_idle_workers_reserve_no_core(service, trained):
    assert service.in_ray("print(ray.available_resources()['CPU'])") == "2.0"


def test_ctrl_c_detaches_and_says_how_to_come_back(service):
    process = service.popen("submit", service.spec, ENDLESS, "name=detached", "--wait")
    assert process.stderr.readline().startswith("Submitted") and process.stderr.readline()
    process.send_signal(signal.SIGINT)
    said = process.communicate()[1]
    run = service.reach("detached", 1)
    assert process.returncode == 130 and f"raytrain wait {run.id}" in said


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("train.seq_len=1M", "shorter than one sequence"),
        ("model.config.hidden_act=nonsense", "nonsense"),
        ("optimizer.lr=1e30", "diverged"),
        ("data.tokenizer=nobody/nothing", "cannot load the tokenizer"),
    ],
)
def test_a_fault_of_the_spec_fails_the_run_at_once_with_its_cause(service, change, cause):
    run = service.json("submit", service.spec, change, "--wait", code=1)
    assert run["state"] == "failed" and cause in run["reason"] and run["attempts"] <= 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("gpu: 0", "gpu: 1", "the cluster has none"),
        ("cpus: 1", "cpus: 64", "has 2 cores"),
        ("corpus.txt", "gone.txt", "no such file"),
    ],
)
def test_what_only_the_service_can_refuse_has_a_line_and_queues_nothing(service, old, new, cause):
    text = service.spec.read_text().replace(old, new)
    (service.folder / "bad.yaml").write_text(text)
    before = len(service.client.runs())
    error = service.cli("submit", "bad.yaml", code=2).stderr
    line = text[: text.index(new)].count("\n") + 1
    assert f"bad.yaml:{line}: " in error and cause in error
    assert len(service.client.runs()) == before


def test_names_stay_text(service):
    name = "[red]a/b?%2F \x1b[2J'; DROP TABLE runs;--"
    run = service.finish(service.submit(f"name={name}", owner="[bold]bob"))
    assert service.json("show", name)["id"] == run.id
    assert [each["id"] for each in service.json("ls", "--user", "[bold]bob", "--state", "succeeded")] == [
        run.id
    ]
    listing = service.cli("ls", "--name", "[red]*").stdout
    assert "[red]" in listing and "\x1b" not in listing + service.cli("show", run.id).stdout


def test_cache_build_ls_rm_and_the_budget(service):
    write_corpus(service.folder / "built.txt", seed=4)
    (entry,) = service.json("cache", "build", service.spec, "data.sources=[built.txt]")
    assert (entry["state"], entry["percent"], entry["target"]) == ("ready", 100, entry["tokens"])
    run = service.submit(ENDLESS, "data.sources=[built.txt]")
    service.reach(run, 1)
    assert run in service.cli("cache", "rm", entry["key"][:8], code=1).stderr

    service.cli("settings", "--cache-budget", "1kB")
    eventually(lambda: [each.key for each in service.client.cache()] == [entry["key"]])
    service.cli("settings", "--cache-budget", "100GB")
    service.client.cancel(run)
    service.cli("cache", "rm", "--all")
    assert service.json("cache", "ls") == []
    service.finish(service.submit("data.sources=[built.txt]"))


def test_a_run_goes_to_the_warm_worker_that_has_its_shape(service):
    shapes = [("train.seq_len=24",), ("train.seq_len=40",)]
    runs = [service.submit(*shape, ENDLESS) for shape in shapes]
    pids = [service.reach(run, 1).workers[0].pid for run in runs]
    service.clear()
    again = [service.finish(service.submit(*shapes[index])).workers[0].pid for index in (0, 1, 0)]
    assert again == [pids[0], pids[1], pids[0]] and pids[0] != pids[1]
