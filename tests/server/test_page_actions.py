"""In Chromium: what the page sends is what it shows, and it asks before anything is lost."""

import json
import random
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from raytrain.control.assignments import Ending
from raytrain.control.runs.endings import record_ending
from raytrain.store.attempts import Report
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome
from tests.e2e.conftest import browser  # noqa: F401
from tests.server.test_page_views import PHONE, client, complete, page, skip_previews, trained  # noqa: F401
from tests.support.homes import finish, finish_with_its_data, save, start
from tests.support.pages import chart, context, opened, series_of, url  # noqa: F401
from tests.support.samples import write_corpus
from tests.support.service import eventually
from tests.support.tools import needs

# ruff: noqa: F811
pytestmark = [needs("chromium"), pytest.mark.long]
CHANGES = (
    "optimizer.lr=1e-4",
    "optimizer.lr=0.03",
    "schedule.min_lr=0.001",
    "schedule={kind: wsd, warmup: 3}",
    "train.tokens=9k",
    "train.seed=5",
    "model.layers=2",
    "name=other one",
    "tags=[a, b]",
    "optimizer.nothing=1",
)
# The page's own modules make the request, from what its form would hold.
_REQUEST = """async ([run, draft]) => {
    const folder = document.querySelector("link[rel=icon]").href.replace("icon.svg", "views/new-run");
    const { requestOf } = await import(`${folder}/draft.js`);
    return requestOf(draft, { run: { id: run }, checkpoints: { steps: [10, 20] } });
}"""


def submit_form(page):
    page.get_by_role("button", name="Submit").click()


def test_the_pages_request_and_the_commands_give_the_same_specs_or_the_same_refusal(
    page, api, cli, client, url, home, store, values, monkeypatch
):
    monkeypatch.setenv("RAYTRAIN_URL", url)
    monkeypatch.setenv("RAYTRAIN_TOKEN", home.token)
    settings = ([], ["recipe=tuned"], ["schedule.min_lr=2e-4", "schedule.decay_to=1e-4"])
    runs = [finish(home, store, client.submit(values, each).id) for each in settings]
    runs.append(client.fork(runs[0], ["train.steps=30"], at=10).id)
    rng = random.Random(0)
    outcomes = set()

    def specs_of(made):
        ids = [run["id"] for run in made["runs"]] if "runs" in made else [made["id"]]
        return [store.runs.submitted_spec(run) for run in ids]

    for _ in range(20):
        start_as = rng.choice(["copy", "rerun", "fork", "sweep", "forks"])
        is_fork = start_as.startswith("fork")
        run = rng.choice(runs[:3] if is_fork else runs)
        changes = ["train.steps=40", *rng.sample(CHANGES, rng.randint(0, 3))]
        at = rng.choice(["", "10"])
        vary = rng.choice(["optimizer.lr=2e-3,2e-5", "optimizer.weight_decay=0,0.2"])
        draft = {"mode": "run", "start": start_as, "at": at, "changes": "\n".join(changes), "uploads": {}}
        request = page.evaluate(_REQUEST, [run, draft | {"vary": vary, "seeds": "1"}])
        answer = api.post("/drafts", json=request).json()

        command = ["fork" if is_fork else "rerun", run, *changes]
        command += ["--at", at] if is_fork and at else []
        command += ["--vary", vary] if start_as in ("sweep", "forks") else []
        command += ["--from-start"] if start_as in ("copy", "sweep") else []
        outcomes.add((is_fork, "error" in answer))
        if "error" in answer:
            assert answer["problems"][0]["message"] in " ".join(cli(*command, code=2).err.split())
            continue
        specs = specs_of(answer["run"] or answer["sweep"])
        assert specs_of(json.loads(cli(*command, "--json").out)) == specs
        assert all(spec["schedule"]["min_lr"] <= spec["optimizer"]["lr"] for spec in specs)
    assert len(outcomes) == 4


def test_each_start_from_a_run_sends_what_is_shown_and_leaves_nothing_behind(
    page, url, client, home, store, values
):
    parent = finish(home, store, client.submit(values, ["optimizer.lr=0.01"]).id)
    skip_previews(page)
    start_as = page.get_by_label("Start as")
    changes = page.get_by_label("Changes")

    page.goto(f"{url}/#/new?from={parent}")
    changes.fill("optimizer.lr=0.0001\ntrain.steps=40")
    start_as.select_option("forks")
    page.get_by_label("From step").select_option("10")
    page.get_by_label("Vary").fill("train.seed=1,2")
    expect(page.locator(".cost")).to_contain_text("A sweep of 2 runs")
    start_as.select_option("fork")
    page.get_by_text("Its spec", exact=True).click()
    expect(page.locator("details pre")).to_contain_text("min_lr: 0.00001")
    submit_form(page)
    expect(page.locator("h1 .name")).to_have_text("tiny-fork")
    fork = client.show("tiny-fork")
    assert (fork.parent_step, fork.sweep, fork.spec["schedule"]["min_lr"]) == (10, None, 1e-5)

    page.goto(f"{url}/#/new?from={parent}")
    expect(start_as).to_have_value("copy")
    expect(changes).to_have_value("")
    start_as.select_option("fork")
    expect(page.get_by_label("From step").locator(":checked")).to_have_text("The newest, 20")

    page.goto(f"{url}/#/new?from={fork.id}")
    expect(start_as).to_contain_text("A rerun")
    changes.fill("name=anew")
    submit_form(page)
    expect(page.locator("h1 .name")).to_have_text("anew")
    assert (client.show("anew").parent, client.show("anew").step) == (None, 0)


def test_two_files_of_one_name_each_go_where_they_were_chosen(page, client, values, tmp_path):
    values["data"] |= {"sources": ["train/data.txt"], "validation": ["val/data.txt"]}
    skip_previews(page)
    page.get_by_role("link", name="New run").click()
    page.get_by_role("combobox").first.select_option("spec")
    page.get_by_label("Spec", exact=True).fill(json.dumps(values))
    for seed, folder in enumerate(("train", "val")):
        (tmp_path / folder).mkdir()
        file = write_corpus(tmp_path / folder / "data.txt", 20, seed)
        page.get_by_label(f"File for {folder}/data.txt").set_input_files(file)
    expect(page.locator(".cost")).to_contain_text("Steps20")
    submit_form(page)
    expect(page.locator("h1 .name")).to_have_text("tiny")
    data = client.show("tiny").spec["data"]
    for section, folder in (("sources", "train"), ("validation", "val")):
        assert Path(data[section][0]["path"]).read_text() == (tmp_path / folder / "data.txt").read_text()


def test_a_copy_names_changed_data_and_needs_consent(page, url, client, home, store, submit, tmp_path):
    run = finish_with_its_data(home, store, submit())
    skip_previews(page)
    page.goto(f"{url}/#/new?from={run}")
    expect(page.locator(".cost")).to_contain_text("Steps20")
    corpus = write_corpus(tmp_path / "corpus.txt", 10, seed=1)
    submit_form(page)
    expect(page.get_by_text(f"Changed data: {corpus} has changed")).to_be_visible()
    assert len(client.runs()) == 1
    page.get_by_label("Train on the data as it is now").check()
    submit_form(page)
    expect(page.locator("h1 .badge")).to_have_text("preparing")


def test_cancel_names_its_runs_and_spares_those_that_are_unseen_or_have_started(
    page, url, home, store, submit
):
    runs = {name: submit(name=name) for name in ("left", "late", "meant")}
    page.goto(f"{url}/#/runs?state=preparing")
    for name in runs:
        page.get_by_label(f"Choose {name}").check()
    start(home, store, runs["left"])
    expect(page.get_by_label("Choose left")).to_be_hidden()
    page.get_by_role("button", name="Cancel").click()
    items = [f"{name} ({runs[name]}) is preparing" for name in ("meant", "late")]
    expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_text(items)
    start(home, store, runs["late"])
    page.get_by_role("button", name="Cancel these 2 runs").click()
    expect(page.locator(".ticked .problem")).to_contain_text("has started meanwhile")
    assert [store.runs.state(run) for run in runs.values()] == ["running", "running", "cancelled"]


def test_an_edit_sends_only_what_was_changed_and_no_blank_name(page, url, api, client, submit):
    run = submit(note="old", project="old")
    page.goto(f"{url}/#/runs/{run}")
    page.get_by_role("button", name="Edit").click()
    client.label(run, name="renamed", note="new", project="new")
    page.get_by_label("Tags").fill("kept")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("link", name="kept")).to_be_visible()
    saved = client.show(run)
    assert (saved.name, saved.note, saved.project) == ("renamed", "new", "new")

    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Name", exact=True).fill("  ")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("form .problem")).to_have_text("A name needs more than spaces.")
    for labels in ({"name": " "}, {"project": "\t"}, {"add_tags": [" "]}):
        assert api.patch(f"/runs/{run}", json=labels).status_code == 400


def test_revoking_says_which_token_it_is_and_that_it_is_the_only_one(context, url, api):
    (token,) = api.post("/users", json={"name": "ann"}).json()["tokens"]
    page = opened(context, f"{url}/#/authors/ann", token["value"])
    page.get_by_role("button", name="Revoke").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("this one too.*your only token"))
    page.get_by_role("button", name="Keep it").click()
    expect(page.get_by_role("row").last).to_contain_text(f"{token['id']} this browser's")
    assert token["value"].startswith(f"rt_{token['id']}_")
    assert len(api.get("/users/ann").json()["tokens"]) == 1


def test_an_invitation_outlasts_a_reload_and_a_lost_answer_and_says_when_it_is_spent(context, url, api):
    link = f"{url}/#invite={api.post('/invitations', json={}).json()['code']}"
    page = opened(context, link)
    expect(page.get_by_role("heading", name="You are invited")).to_be_visible()
    page.reload()

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.route("**/session/invitation", lose_the_answer, times=1)
    page.get_by_label("Name").fill("ann")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.reload()
    token = page.get_by_label("Your token").input_value()
    assert api.get("/session", headers={"Authorization": f"Bearer {token}"}).json()["name"] == "ann"
    page.get_by_role("button", name="I have kept it").click()
    expect(page.locator("#account a")).to_have_text("ann")
    assert page.evaluate("sessionStorage.invitation") is None

    page.goto(link)
    expect(page.get_by_role("heading", name="This invitation cannot be used")).to_be_visible()


def test_a_start_that_goes_by_a_limit_says_so(page, store, submit):
    run = submit()
    store.runs.transition(run, Trigger.READY, None)
    store.queue.set_waits([(run, 1, "next in line", store.views.get(run).created_at + 86_400, True)])
    expect(page.locator('td[data-label="Expected start"]')).to_have_text("in 23h 59m at the latest")


def test_a_zoom_fetches_finer_points(page, url, trained):
    run = trained(steps=4000)
    for place, title, first, last in (
        (f"runs/{run}?", "Loss", 2001, 2040),
        (f"compare/{run}?x=tokens&", "Training loss", 2001 * 128, 2040 * 128),
    ):
        page.goto(f"{url}/#/{place}from={first}&to={last}")
        eventually(lambda: len(series_of(chart(page, title))["series-0 y"]) == 40, 30)  # noqa: B023


def test_a_diverged_run_an_evaluation_a_stranger_and_a_run_at_its_limit(
    page, url, api, client, home, store, submit
):
    diverged = submit(name="wild")
    attempt = start(home, store, diverged)
    store.attempts.report(attempt, Report(1, 20, 1, [{"step": n, "loss": 3.0 * n} for n in range(1, 21)]))
    record_ending(store, attempt, Ending(Outcome.FINISHED), 0)
    expect(page.get_by_role("row").filter(has_text="wild").locator(".badge")).to_have_text("diverged")
    assert store.runs.state(diverged) == "succeeded"

    page.goto(f"{url}/#/authors/nemo")
    expect(page.get_by_text("Nobody here has the name nemo")).to_be_visible()

    limited = submit(stop={"steps": 10})
    attempt = start(home, store, limited)
    save(home, store, attempt, 10)
    record_ending(store, attempt, Ending(Outcome.FINISHED), 0)
    corpus = client.show(limited).spec["data"]["sources"][0]["path"]
    evaluation = client.evaluate(limited, corpus)
    page.goto(f"{url}/#/runs/{limited}")
    expect(page.get_by_role("link", name=evaluation.name)).to_have_attribute(
        "href", f"#/runs/{evaluation.id}"
    )
    expect(page.get_by_role("button", name="Retry")).to_be_hidden()
    assert f"raytrain fork {limited} stop.steps=N" in api.post(f"/runs/{limited}/retry").json()["error"]


def test_a_forks_draft_takes_the_checkpoint_that_is_the_newest_when_it_is_sent(
    page, url, client, home, store, values
):
    parent = client.submit(values, ["train.steps=40"]).id
    attempt = start(home, store, parent)
    save(home, store, attempt, 10)
    skip_previews(page)
    page.goto(f"{url}/#/new?from={parent}")
    page.get_by_label("Start as").select_option("fork")
    expect(page.get_by_label("From step").locator(":checked")).to_have_text("The newest, 10")
    save(home, store, attempt, 20)
    page.reload()
    expect(page.get_by_label("Start as")).to_have_value("fork")
    submit_form(page)
    expect(page.locator("h1 .name")).to_have_text("tiny-fork")
    assert client.show("tiny-fork").parent_step == 20
