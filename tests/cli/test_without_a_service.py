import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from typer.main import get_command

import raytrain
from raytrain.spec.yaml_text import read_yaml
from raytrain_cli.main import MODULES, app_for
from tests.support.ports import free_port
from tests.support.service import Service


@pytest.fixture
def user(tmp_path):
    return Service(tmp_path)


def test_init_writes_a_spec_that_plans_and_fits_its_schema_and_overwrites_nothing(user):
    user.cli("init")
    values = read_yaml((user.folder / "spec.yaml").read_text())[0]
    jsonschema.validate(values, json.loads((user.folder / "raytrain.schema.json").read_text()))
    planned = user.json("plan", "spec.yaml", "train.tokens=1M")
    assert (planned["parameters"], planned["steps"], planned["tokens"]) == (1_901_952, 489, 489 * 2048)
    assert "exists" in user.cli("init", code=2).stderr


def test_plan_shows_epochs_and_warns_past_four(user):
    (user.folder / "small.txt").write_text("x" * 1000)
    sources = "data.sources=[{path: corpus.txt, weight: 3}, {path: small.txt, weight: 1}]"
    planned = user.json("plan", user.spec, sources, "train.steps=200", "data.validation=0")
    assert [each["tokens"] for each in planned["sources"]] == [19_200, 6_400]
    assert planned["sources"][1]["epochs"] == pytest.approx(6.4, rel=0.01)
    assert [warning[:25] for warning in planned["warnings"]] == ["small.txt is repeated 6.4"]


def test_plan_needs_no_data_where_the_vocabulary_is_given(user):
    changes = ("model={preset: small, vocab: 32000}", "data={sources: [/nowhere], tokenizer: some/tokenizer}")
    assert round(user.json("plan", user.spec, *changes)["parameters"] / 1e6) == 110


def test_a_bad_spec_starts_no_service(user):
    user.corpus.unlink()
    done = user.cli("submit", "tiny.yaml", "--json", code=2)
    assert [problem["place"] for problem in json.loads(done.stdout)["problems"]] == ["tiny.yaml:9"]
    assert "tiny.yaml:9: " in done.stderr and "no such file" in done.stderr
    assert not user.home.root.exists()


def test_the_version_and_shell_completion(user):
    assert user.cli("--version").stdout == f"raytrain {raytrain.__version__}\n"
    user.env |= {"_RAYTRAIN_COMPLETE": "complete_bash", "COMP_WORDS": "raytrain su", "COMP_CWORD": "1"}
    assert user.cli().stdout.split() == ["submit"]


def test_a_missing_service_is_said_plainly(user):
    assert "raytrain up" in user.cli("status", code=1).stderr
    assert "not running" in user.cli("down").stdout
    user.env["RAYTRAIN_URL"] = f"http://127.0.0.1:{free_port()}"
    assert "no service answers" in user.cli("ls", code=1).stderr
    user.env["RAYTRAIN_URL"] = "file:///etc"
    assert "not the URL of a service" in user.cli("ls", code=2).stderr


def test_the_command_loads_nothing_heavy():
    code = "import sys, raytrain_cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"ray", "torch", "pydantic", "numpy", "pyarrow", "fastapi"}


def test_plan_says_what_would_make_a_run_fit(user):
    spec = Path(__file__).parents[2] / "examples/pythia-1b.yaml"
    alone = (spec, "resources.workers=1", "train.micro_batch_size=16")
    planned = user.json("plan", *alone, "--gpu-memory", "27GiB")
    assert (planned["parameters"], planned["non_embedding_parameters"]) == (1_011_781_632, 805_736_448)
    assert planned["checkpoint_bytes"] == 12 * planned["parameters"] and not planned["fits"]
    remedy = planned["warnings"][-1].partition(" would bring")[0].split()
    assert "train.activation_checkpointing=true" in remedy
    assert user.json("plan", *alone, *remedy, "--gpu-memory", "27GiB")["fits"]
    assert "no setting makes it fit" in user.cli("plan", spec, "--gpu-memory", "4GB").stderr


def test_preview_shows_what_has_a_loss_and_exits_2_where_a_run_would_fail(user):
    record = {"instruction": "[red]Hi\x1b[2J", "output": "Ho", "score": 3}
    path, changes = (
        user.folder / "d.jsonl",
        ("data.sources=[d.jsonl]", "data.validation=0", "train.seq_len=64", "train.steps=1"),
    )
    path.write_text(f"{json.dumps(record)}\n" * 9)
    shown = user.cli("preview", user.spec, *changes, "--count", 1)
    assert (
        "User:\n[red]Hi\\x1b[2J\n\nAssistant:\n⟦Ho<|endoftext|>⟧" in shown.stdout and "#2" not in shown.stdout
    )
    assert shown.stderr == 'warning: d.jsonl: the field "score" is not trained on (9 records)\n'
    (source,) = user.json("preview", user.spec, *changes)["sources"]
    assert (source["name"], source["column"], len(source["documents"])) == (
        "d.jsonl",
        "instruction, output",
        3,
    )
    assert source["documents"][0]["trained"] == "Ho<|endoftext|>" and source["documents"][0]["ids"][-3:] == [
        *b"Ho",
        256,
    ]
    path.write_text(path.read_text() + "{\n")
    assert "d.jsonl:10: not valid JSON" in user.cli("preview", user.spec, *changes, code=2).stderr
    assert "no service has that run" in user.cli("preview", user.spec, "checkpoint.from=old", code=2).stderr
    assert not user.home.root.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "--", "no-such-program"], "no-such-program: no such program on the PATH"),
        (["run", "--", "train.py"], "write `python train.py`"),
        (["lease", "--", "python train.py"], "No shell splits it"),
        (["submit", "train.py"], "raytrain run"),
    ],
)
def test_a_command_that_cannot_start_is_refused_before_a_service_is(user, arguments, cause):
    (user.folder / "train.py").write_text("print(1)")
    assert cause in user.cli(*arguments, code=2).stderr and not user.home.running_service()


def test_each_command_is_found_in_its_module_alone():
    names = [name for own in MODULES.values() for name in own.split()]
    assert sorted(names) == sorted(get_command(app_for()).commands)
    assert all(name in get_command(app_for(name)).commands for name in names)
