"""Comparisons and fits, through the API, the client and the commands."""

import csv
import json
import random
import shutil
import subprocess
from itertools import product
from statistics import fmean, stdev
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from raytrain.experiments.pictures import curve_picture
from raytrain.server.routes import comparisons
from raytrain.spec import load_spec
from raytrain.store.attempts import Report
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome
from raytrain_cli.connect import client
from tests.support.homes import start

HOSTILE = "_$\\bad{$ [red]<b>\x1b[2J 模型"


@pytest.fixture
def trained(api, home, store, values):
    """A finished run, whose loss follows a scaling law and is lowest at a rate of 0.003."""

    def train(overrides, name="tiny"):
        spec = load_spec(values | {"name": name}, [f"{key}={value}" for key, value in overrides.items()]).spec
        run = api.post("/runs", json={"spec": spec.to_json()}).json()
        attempt, rng, records = start(home, store, run["id"]), random.Random(repr(overrides)), []
        for step in range(spec.last_step // 10, spec.last_step + 1, spec.last_step // 10):
            tokens = step * spec.tokens_per_step
            loss = 1 + 30 / run["parameters"] ** 0.35 + 20 / tokens**0.3 + 50 * abs(spec.optimizer.lr - 0.003)
            loss += rng.gauss(0, 0.004)
            records.append({"step": step, "tokens": tokens, "loss": loss - 0.1, "val_loss": loss})
        store.attempts.report(attempt, Report(1, spec.last_step, 1, records))
        store.attempts.close(attempt, Outcome.FINISHED, None, 0)
        store.runs.transition(run["id"], Trigger.SUCCEED, None)
        return run["id"]

    return train


@pytest.fixture
def swept(store, trained):
    def sweep(grid):
        sweep_id = store.sweeps.create("sweep", "ann", False, None)
        for choice in product(*grid.values()):
            overrides = dict(zip(grid, choice, strict=True))
            store.sweeps.add_member(sweep_id, trained(overrides), overrides)
        return sweep_id

    return sweep


def test_a_sweeps_settings_are_shown_as_they_are_written(swept, cli):
    sweep = swept({"checkpoint.best": [False], "optimizer.name": ["adamw"], "checkpoint.at": [[2]]})
    assert "Best: checkpoint.best=false optimizer.name=adamw checkpoint.at=[2]," in cli("show", sweep).out


def test_a_sweep_is_compared_by_what_it_varied(swept, cli, tmp_path):
    sweep = swept({"optimizer.lr": [0.01, 0.003], "train.seed": [0, 1, 2]})
    answer = json.loads(cli("compare", sweep, "--json", "--image", tmp_path / "curves.PNG").out)
    assert [row["settings"] for row in answer["rows"]] == [{"optimizer.lr": 0.003}, {"optimizer.lr": 0.01}]
    assert answer["rows"][1]["gap"]["value"] == pytest.approx(0.35, abs=0.02)
    assert (tmp_path / "curves.PNG").read_bytes().startswith(b"\x89PNG")
    text = cli("compare", sweep).out
    assert "Validation loss by tokens" in text and "min_lr" not in text
    assert text.splitlines()[-1].startswith("optimizer.lr=0.003 is better than optimizer.lr=0.01 by 0.3")

    curves = client().curves(sweep)
    assert curves.num_rows == 60 and curves.column_names[:4] == ["run", "optimizer.lr", "step", "loss"]
    assert curves.group_by("optimizer.lr").aggregate([("step", "max")])["step_max"].to_pylist() == [20, 20]


def test_a_name_stays_text(trained, cli, tmp_path):
    runs = trained({}, HOSTILE), trained({"model.hidden": 64, "optimizer.lr": 0.001, "train.steps": 40})
    text = cli("compare", *runs, "--image", tmp_path / "curves.svg").out
    assert "[red]<b>\\x1b[2J" in text and "\x1b" not in text and "one seed cannot tell" in text
    assert ElementTree.parse(tmp_path / "curves.svg").getroot().tag.endswith("svg")


def test_other_validation_data_gives_the_table_and_no_ranking(trained, cli):
    done = cli("compare", trained({}), trained({"data.validation": 0.1}), code=2)
    assert "data.validation" in done.out and "different validation data" in done.err


def test_a_run_that_has_not_begun_has_no_verdict_no_fit_and_no_curve(api, values, cli, tmp_path):
    run = api.post("/runs", json={"spec": values}).json()["id"]
    assert "No run has reached its end" in cli("compare", run, "--image", tmp_path / "a.pdf").out
    assert "cannot support a fit" in cli("fit", run, "--image", tmp_path / "b.pdf", code=2).err
    assert client().curves(run).num_rows == 0


def test_a_ladder_predicts_a_larger_run(swept, trained, cli, tmp_path):
    sweep = swept({"model.hidden": [16, 32, 64, 128], "train.steps": [20, 80, 320]})
    larger = client().show(trained({"model.hidden": 256, "train.steps": 640}))
    asked = "fit", sweep, "--parameters", larger.parameters, "--tokens", "81.92k", "--compute", "1e11"
    loss = json.loads(cli(*asked, "--json").out)["prediction"]["loss"]
    assert loss["value"] == pytest.approx(larger.val_loss, rel=0.02)
    assert loss["low"] < loss["value"] < loss["high"] < loss["low"] + 0.25
    assert "The best run for 1e+11 FLOPs" in cli(*asked, "--image", tmp_path / "fit.pdf").out
    assert (tmp_path / "fit.pdf").read_bytes().startswith(b"%PDF")


def test_bad_input_is_named(trained, cli, monkeypatch):
    run = trained({})
    for arguments, named in (
        (("compare", "nothing"), "nothing"),
        (("compare", run, "--image", "a.gif"), ".png, .svg or .pdf"),
        (("compare", run, "--image", "missing/a.png"), "no folder missing"),
        (("compare", *["x"] * 1001), "1 to 1,000 runs"),
        (("fit", run, "--tokens", "1B"), "both parameters and tokens"),
        (("fit", run, "--tokens", "lots", "--parameters", "1M"), "tokens: "),
        (("fit", run, "--compute", "nan"), "compute: "),
    ):
        assert named in cli(*arguments, code=2).err
    monkeypatch.setattr(comparisons, "MAX_RUNS", 1)
    assert "these are 2" in cli("compare", run, trained({}), code=2).err


@pytest.mark.parametrize("records", [[], [{"step": 1, "loss": None}, {"step": 2, "loss": 3, "val_loss": 4}]])
def test_a_cards_curve_is_drawn_from_any_records(records):
    assert ElementTree.fromstring(curve_picture(records, "svg")).tag.endswith("svg")


def test_seeds_repeats_and_an_auto_are_no_differences(trained, cli, store):
    first, second = trained({}), trained({"train.seed": 1})
    assert "differ only in their seeds. Their validation loss is" in cli("compare", first, second).out
    assert "have the same settings" in cli("compare", first, trained({})).out
    left_open = trained({"train.precision": "auto"})
    store.runs.set_spec(left_open, store.runs.spec(first))  # as its worker would
    assert [row.runs for row in client().compare(first, left_open).rows] == [[first, left_open]]


def test_a_setting_that_a_run_lacks_is_an_empty_cell(trained, cli):
    runs = trained({}), trained({"schedule.decay_start": 10})
    rows = csv.DictReader(cli("compare", *runs, "--format", "csv").out.splitlines())
    assert {row["schedule.decay_start"] for row in rows} == {"", "10"}


def test_tables_and_a_figure_for_a_paper(swept, cli, tmp_path):
    sweep = swept({"optimizer.lr": [0.01, 0.003], "train.seed": [0, 1, 2]})
    best, worse = client().compare(sweep).rows
    scores = [client().show(run).val_loss for run in best.runs]
    label = f"{worse.runs[1]}={HOSTILE} 5% & #1 ~^|é--"
    row, other = csv.DictReader(
        cli("compare", sweep, "--format", "csv", "--label", f"{worse.runs[0]}==1+1").out.splitlines()
    )
    assert [float(row[key]) for key in ("mean", "std", "seeds")] == pytest.approx(
        [fmean(scores), stdev(scores), 3]
    )
    assert other["run"] == "'=1+1" and int(row["parameters"]) == client().show(best.runs[0]).parameters

    page = (
        MarkdownIt()
        .enable("table")
        .render(cli("compare", sweep, "--format", "markdown", "--label", label).out)
    )
    assert (
        page.count("<td") == 10
        and "[red]&lt;b&gt;" in page
        and f"{fmean(scores):.4f} ± {stdev(scores):.4f}" in page
    )
    latex = cli("compare", sweep, "--format", "latex", "--label", label).out
    assert latex.isascii() and r"5\% \& \#1" in latex
    if shutil.which("pdflatex"):
        (tmp_path / "t.tex").write_text(
            rf"\documentclass{{article}}\begin{{document}}{latex}\end{{document}}"
        )
        subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True, capture_output=True)

    options = "--title", "$5 a run$", "--label", label, "--x", "flops", "--log-x", "--y-range", 1, 9
    cli("compare", sweep, "--image", tmp_path / "a.svg", *options)
    picture = (tmp_path / "a.svg").read_text()
    assert "$5 a run$" in picture and "FLOPs" in picture and picture.count("fill-opacity: 0.18") == 4
    assert (
        "the seconds of" in cli("compare", sweep, "--image", tmp_path / "b.svg", "--x", "seconds", code=2).err
    )
    assert sorted(set(client().curves(sweep)["seed"].to_pylist())) == [0, 1, 2]
    assert {each["run"] for each in csv.DictReader(cli("metrics", sweep).out.splitlines())} == {
        *best.runs,
        *worse.runs,
    }
