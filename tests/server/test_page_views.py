"""The page's forms, lists and charts, in Chromium. The runs are made up, so it needs no cluster."""

import re

import pytest
from playwright.sync_api import expect

from raytrain import Client
from raytrain.server.routes.page import FILES
from raytrain.spec.yaml_text import write_yaml
from raytrain.store.attempts import Report
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Worker
from tests.control.test_sizes import lab  # noqa: F401
from tests.e2e.conftest import browser  # noqa: F401
from tests.support.homes import finish, start, write_answers
from tests.support.pages import chart, context, opened, pixel_at, series_of, url, x_labels_of  # noqa: F401
from tests.support.samples import tiny_values, write_corpus
from tests.support.service import eventually
from tests.support.serving import served
from tests.support.tools import needs

# ruff: noqa: F811
pytestmark = [needs("chromium"), pytest.mark.long]
SCRIPT = "<script>alert(1)</script>"
PHONE = {"width": 390, "height": 300}
DESKTOP = {"width": 1280, "height": 900}


@pytest.fixture
def client(url, home):
    return Client(url, home.token)


@pytest.fixture
def page(context, client, url):
    faults = []
    context.on("dialog", lambda each: faults.append(each))
    context.on("request", lambda each: each.url.startswith(url) or faults.append(each.url))
    page = opened(context, f"{client.sign_in_url()}&user=alice")
    expect(page.get_by_text("Tokens trained")).to_be_visible()
    yield page
    assert not faults


@pytest.fixture
def complete(home, store):
    """Ends a run with a falling loss, which `offset` raises. Its learning rate ends at 0."""

    def complete(run, steps, offset=0.0, every=1):
        records = []
        for step in range(every, steps + 1, every):
            loss = 1 + offset + 4 / step**0.3
            records.append({"step": step, "tokens": 128 * step, "loss": loss, "entropy": loss})
            records[-1]["lr"] = 0.01 * (1 - step / steps)
        records[-1]["val_loss"] = loss
        records[-1]["test_loss"] = 10 - loss
        attempt = start(home, store, run)
        store.attempts.report(attempt, Report(1, steps, 1, records))
        store.attempts.close(attempt, Outcome.FINISHED, None, 0)
        store.runs.transition(run, Trigger.SUCCEED, None)
        return run

    return complete


@pytest.fixture
def trained(client, values, complete):
    def train(*overrides, steps=40, **curve):
        run = client.submit(values, [f"train.steps={steps}", *overrides], owner="alice")
        return complete(run.id, steps, **curve)

    return train


def skip_previews(page):
    """A preview starts a process that loads a tokenizer. The form goes on without one."""
    page.route("**/preview*", lambda route: route.fulfill(status=503, json={"error": "busy"}))


def drag_over(chart, start_share, end_share):
    area = chart.locator(".u-over")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    middle = box["y"] + box["height"] / 2
    chart.page.mouse.move(box["x"] + box["width"] * start_share, middle)
    chart.page.mouse.down()
    chart.page.mouse.move(box["x"] + box["width"] * end_share, middle, steps=2)
    chart.page.mouse.up()


def test_a_link_signs_in_once_and_the_token_does_too(browser, context, client, home):
    link = client.sign_in_url()
    page = opened(context, link)
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    assert "pass=" not in page.url

    with browser.new_context() as another_context:
        page = opened(another_context, link)
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert "pass=" not in page.url
        expect(page.get_by_role("alert")).to_contain_text("This link was used already")
        page.get_by_label("Token").fill(home.token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Workers")).to_be_visible()


def test_an_edited_module_is_served_in_place_of_the_bundle(context, home, store, monkeypatch):
    module = "components/header.js"
    monkeypatch.setitem(FILES, module, FILES[module].replace(b">Queue<", b">Edited<"))
    page = opened(context, served(home))
    expect(page.get_by_role("link", name="Edited")).to_be_visible()


def test_the_sign_in_form_leads_back_to_a_public_queue_from_any_address(context, client, url):
    client.change_settings(public_queue=True)
    page = context.new_page()
    for place in ("", "#/", "#/authors/ann"):
        page.goto("about:blank")
        page.goto(f"{url}/{place}")
        page.get_by_role("button", name="Sign in").click()
        page.get_by_role("link", name="Back to the queue").click()
        expect(page.get_by_role("heading", name="Workers")).to_be_visible()


def test_the_form_sends_a_file_again_refuses_a_short_one_and_outlasts_back(
    page, client, home, store, tmp_path
):
    short = tmp_path / "short.txt"
    short.write_text("Too short.")
    corpus = write_corpus(tmp_path / "corpus.txt")
    spec = tmp_path / "tiny.yaml"
    spec.write_text(write_yaml(tiny_values("corpus.txt")))

    page.get_by_role("link", name="New run").click()
    page.get_by_label("Data").select_option("upload")
    page.get_by_label("Name", exact=True).fill("second-try")
    page.route("**/uploads", lambda route: route.abort())
    page.get_by_label("File", exact=True).set_input_files(short)
    expect(page.get_by_role("alert")).to_contain_text(
        "short.txt was not uploaded. The service does not answer"
    )
    page.unroute("**/uploads")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("alert")).to_contain_text("train.seq_len")
    assert str(home.root) not in page.locator("form").inner_text()
    assert not client.runs(name="second-try")

    page.get_by_role("link", name="Queue").click()
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Name", exact=True)).to_have_value("second-try")
    page.get_by_role("button", name="Set it in a spec").click()
    expect(page.get_by_label("Spec", exact=True)).to_have_value(re.compile("short.txt"))
    page.get_by_label("Or open a spec").set_input_files(spec)
    expect(page.get_by_role("alert")).to_contain_text("The service does not have corpus.txt")
    skip_previews(page)
    page.get_by_label("File for corpus.txt").set_input_files(corpus)
    expect(page.locator(".cost")).to_contain_text("Steps20")
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("h1 .name")).to_have_text("tiny")

    run = client.show("tiny")
    uploaded = home.root / run.spec["data"]["sources"][0]["path"]
    assert uploaded != corpus
    assert uploaded.read_text() == corpus.read_text()
    finish(home, store, run.id)
    expect(page.locator("h1")).to_have_text("tinysucceeded")


def test_what_is_typed_after_submit_is_not_submitted(page):
    held = []
    page.route("**/preview*", lambda route: held.append(route))
    page.get_by_role("link", name="New run").click()
    page.get_by_label("Name", exact=True).fill("as-clicked")
    expect(page.get_by_text("Reading the data")).to_be_visible()
    page.get_by_role("button", name="Submit").click()
    page.get_by_label("Name", exact=True).fill("typed-later")
    held[0].fulfill(status=503, json={"error": "busy"})
    expect(page.locator("h1")).to_contain_text("as-clicked")


def test_switching_between_the_fields_and_the_spec_loses_no_edit_and_revives_no_old_value(page):
    skip_previews(page)
    page.get_by_role("link", name="New run").click()
    mode = page.get_by_role("combobox").first
    spec = page.get_by_label("Spec", exact=True)
    for tokens in ("3M", "4M"):
        mode.select_option("form")
        page.get_by_label("Token budget").fill(tokens)
        mode.select_option("spec")
        expect(spec).to_have_value(re.compile(tokens))

    spec.fill("name: edited")
    mode.select_option("form")
    expect(page.get_by_text("Only these fields are submitted")).to_be_visible()
    mode.select_option("spec")
    expect(spec).to_have_value("name: edited")

    for tokens, answer, text in (("5M", "Keep it", "edited"), ("6M", "Replace it", "6M")):
        mode.select_option("form")
        page.get_by_label("Token budget").fill(tokens)
        mode.select_option("spec")
        page.get_by_role("button", name=answer).click()
        expect(spec).to_have_value(re.compile(text))


def test_a_run_is_found_tagged_and_swept(page, client, trained, complete):
    trained("name=needle", f"project={SCRIPT}", "note=Ünder the bridge")
    trained("name=hay")
    page.set_viewport_size(PHONE)
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("searchbox").fill("ünder")
    expect(page.get_by_role("status").last).to_have_text("1 to 1 of 1")
    page.get_by_label("Choose needle").check()
    page.get_by_label("New tag").fill(SCRIPT)
    page.keyboard.press("Enter")
    expect(page.locator(".found .tag")).to_have_text(SCRIPT)
    expect(page.get_by_label("Choose needle")).not_to_be_checked()
    page.get_by_role("link", name="needle").focus()
    height = page.evaluate("scrollY")
    assert height > 0
    page.keyboard.press("Enter")
    expect(page.locator(".note")).to_have_text("Ünder the bridge")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("ünder")
    eventually(lambda: page.evaluate("scrollY") == height, 30)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    page.set_viewport_size(DESKTOP)
    skip_previews(page)
    page.get_by_role("link", name="needle").click()
    page.get_by_role("link", name="Start from it").click()
    page.get_by_label("Start as").select_option("sweep")
    page.get_by_label("Vary").fill("optimizer.lr=1e-4,1e-2")
    expect(page.locator(".cost")).to_contain_text("A sweep of 2 runs")
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("h1 .name")).to_have_text("needle")
    for offset, member in enumerate(client.runs(["preparing", "queued"])):
        complete(member.id, 40, offset)
    expect(page.locator("h1")).to_have_text("needle succeeded")
    scatter = chart(page, "Score by optimizer.lr")
    points = [point for series in series_of(scatter).values() for point in series]
    assert [learning_rate for learning_rate, _ in points] == [1e-4, 1e-2]
    assert all(pixel_at(scatter, point)["is_painted"] for point in points)
    assert page.locator("th").all_text_contents()[:4] == ["Row", "Validation", "Behind by", "Settings"]
    assert [each.tags for each in client.search(project=SCRIPT).runs] == [[SCRIPT]] * 3


def test_a_runs_labels_are_edited_and_a_tag_that_came_meanwhile_stays(page, url, api, client, trained):
    run = trained("tags=[old]")
    page.goto(f"{url}/#/runs/{run}")
    page.get_by_role("button", name="Edit").click()
    expect(page.get_by_label("Name", exact=True)).to_be_focused()
    page.get_by_label("Name", exact=True).fill(SCRIPT)
    page.get_by_label("Tags").fill("new")
    api.patch(f"/runs/{run}", json={"add_tags": ["meanwhile"]})
    expect(page.get_by_role("link", name="meanwhile")).to_be_visible()
    page.get_by_role("button", name="Save").click()
    expect(page.locator("h1 .name")).to_have_text(SCRIPT)
    assert set(client.show(run).tags) == {"new", "meanwhile"}


def test_the_list_sorts_on_a_phone_explains_an_empty_result_and_comes_back_as_it_was(page, url, trained):
    trained("name=short", "optimizer.lr=0.003", steps=10)
    trained("name=long", "optimizer.lr=0.001", steps=20)
    page.set_viewport_size(PHONE)
    page.goto(f"{url}/#/runs?sort=-optimizer.lr")
    expect(page.locator('td[data-label="optimizer.lr"]')).to_have_text(["0.003", "0.001"])
    page.get_by_role("button", name="Loss").click()
    expect(page.locator(".found .name")).to_have_text(["long", "short"])
    expect(page.locator('th[aria-sort="ascending"]')).to_have_text("Loss ↑")

    where = page.get_by_label("Where")
    where.fill("lr=0.003")
    expect(page.get_by_text('For that, write "optimizer.lr"')).to_be_visible()
    where.fill("optimizer.lr=0.003, name=short")
    expect(page.get_by_text("separated by a semicolon")).to_be_visible()
    where.fill("optimizer.lr=0.003; name=short")
    expect(page.locator(".found .name")).to_have_text(["short"])

    page.get_by_text("Filters and columns").click()
    link = page.get_by_role("link", name="short")
    link.focus()
    height = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator("h1 .name")).to_have_text("short")
    page.go_back()
    expect(link).to_be_visible()
    expect(where).to_be_hidden()
    assert page.evaluate("scrollY") == height


def test_a_bulk_action_that_fails_keeps_its_field_and_shows_why_beside_it(page, submit):
    for number in range(6):
        submit(name=f"run-{number}")
    page.set_viewport_size(PHONE)
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_label("Choose run-0").check()
    page.route("**/runs/*", lambda route: route.fulfill(status=503, json={"error": "the disk is full"}))
    page.get_by_label("New tag").fill("keep-me")
    page.keyboard.press("Enter")
    expect(page.get_by_text("run-0: the disk is full")).to_be_in_viewport()
    expect(page.get_by_label("New tag")).to_have_value("keep-me")


def test_the_charts_settings_change_them_and_stand_in_the_address(page, url, trained):
    page.set_viewport_size(DESKTOP)
    page.goto(f"{url}/#/runs/{trained()}")
    loss = chart(page, "Loss")
    page.get_by_text("Chart settings").click()
    page.get_by_label("Along x").select_option("tokens")
    expect(page.locator("figure").first).to_contain_text("5.12k tokens")
    page.get_by_label("Smoothing").fill("0.8")
    series = series_of(loss)
    assert series["series-0 y"][5][1] > series["series-0 raw"][5][1]  # A mean lags behind a falling loss.
    drag_over(loss, 0.5, 0.75)
    zoomed = series_of(loss)["series-0 y"]
    assert 8 <= len(zoomed) <= 12
    page.get_by_label("Add a chart").select_option("entropy")
    expect(chart(page, "entropy")).to_be_visible()

    page.reload()
    expect(chart(page, "entropy")).to_be_visible()
    assert series_of(loss)["series-0 y"] == zoomed
    loss.dblclick()
    assert len(series_of(loss)["series-0 y"]) == 40


def test_a_chart_reads_a_tap_has_a_log_axis_despite_a_zero_and_repeats_no_tick(page, url, trained):
    page.goto(f"{url}/#/runs/{trained()}?log_y=1")
    learning_rate = chart(page, "Learning rate")
    points = series_of(learning_rate)["series-0 y"]
    assert len(points) == 39
    expect(page.get_by_text("Log y leaves out values of 0 or less")).to_have_count(1)
    # The rate halves from step 20 to step 30, and again to step 35.
    first, second, third = (pixel_at(learning_rate, points[step - 1])["top"] for step in (20, 30, 35))
    assert second - first == pytest.approx(third - second)

    chart(page, "Loss").locator(".u-over").tap(position={"x": 2, "y": 50})
    expect(page.locator("figcaption").first).to_contain_text("training 5 at step 1validation")

    long_run = trained(steps=100_200, every=100)
    page.goto(f"{url}/#/runs/{long_run}?from=99000")
    expect(page.get_by_text(f"{long_run} · by")).to_be_visible()
    labels = x_labels_of(chart(page, "Loss"))
    assert len(labels) > 3
    assert len(set(labels)) == len(labels)
    assert "100.1k" in labels or "100.2k" in labels


def test_a_comparison_shows_whole_bands_labels_every_name_and_keeps_its_ranking(page, url, trained):
    names = ["relu", "gelu", "silu", "tanh", "mish", "sigmoid"]
    runs = [trained(f"model.config.hidden_act={name}", offset=at / 100) for at, name in enumerate(names)]
    runs.append(trained("model.config.hidden_act=sigmoid", "train.seed=7", offset=2))
    page.goto(f"{url}/#/compare/{','.join(runs)}")
    assert x_labels_of(chart(page, "Score by model.config.hidden_act")) == names
    _, top_of_band = series_of(chart(page, "Training loss"))["series-5 high"][0]
    assert top_of_band == pytest.approx(7)

    page.get_by_label("Rank by").select_option("test_loss")
    expect(page.locator("th").nth(1)).to_have_text("test_loss")
    page.reload()
    expect(page.locator("th").nth(1)).to_have_text("test_loss")
    expect(page.get_by_label("Rank by")).to_have_value("test_loss")
    page.get_by_label("val_loss", exact=True).check()
    expect(page.locator("th").nth(3)).to_have_text("Validation")


def test_a_failed_run_promises_no_curve_and_each_line_has_its_own_place(page, url, store, submit, trained):
    failed = submit()
    store.runs.transition(failed, Trigger.FAIL, "the data has too few tokens")
    page.goto(f"{url}/#/runs/{failed}")
    expect(page.locator("h1 .badge")).to_have_text("failed")
    assert "The curves appear" not in page.content()
    expect(page.get_by_role("button", name="Download")).to_be_hidden()

    runs = [trained(steps=steps) for steps in (10, 20)]
    page.goto(f"{url}/#/compare/{','.join(runs)}")
    expect(page.locator("figcaption").first).to_contain_text(re.compile("at 2.56k tokens.*at 1.28k tokens"))


def test_written_answers_are_read_in_parts_and_stay_in_the_address(page, url, home, store, submit):
    run = finish(home, store, submit())
    write_answers(store, run, [SCRIPT, *(f"It is {n + n}." for n in range(2, 25)), "0"])
    page.goto(f"{url}/#/runs/{run}?log=1")
    page.get_by_role("button", name="Read").click()
    rows = page.locator(".written tbody tr")
    expect(rows).to_have_count(20)
    expect(rows.first).to_contain_text(SCRIPT)
    page.get_by_role("button", name="Later").click()
    expect(page.get_by_text("21 to 25 of 25")).to_be_visible()
    page.get_by_label("Only the wrong ones").check()
    expect(page).to_have_url(re.compile(r"log=1.*wrong=1"))
    page.reload()
    expect(rows).to_contain_text(["1 + 1?", "25 + 25?"])


def test_a_run_links_to_its_lineage_and_a_failed_one_to_what_it_holds_up(page, url, client, store, values):
    first = client.submit(values | {"name": SCRIPT}).id
    second = client.submit(values | {"name": "second", "model": {"from": first}}).id
    third = client.submit(values | {"model": {"from": f"{second}@best"}}).id
    store.runs.transition(first, Trigger.FAIL, "a fault")
    page.goto(f"{url}/#/runs/{third}")
    expect(page.locator(".lineage")).to_have_text(
        f"It starts from second, at its best step. second starts from {SCRIPT}, at its end."
    )
    page.get_by_role("link", name=SCRIPT).click()
    expect(page.locator(".lineage")).to_have_text(f"It holds up {second}, {third}.")


def test_the_page_says_how_many_workers_a_run_has_and_why(page, lab, store):
    run = lab.grown("resources.workers=1..2")
    lab.train(run, 0.5)
    store.attempts.set_workers(lab.attempt(run).id, [Worker("node", n, f"gpu:{n}", "box") for n in range(2)])
    store.attempts.set_workers_reason(lab.attempt(run), lab.cycle().size_reasons[run])
    page.goto(f"{page.url.partition('#')[0]}#/runs/{run}")
    expect(page.get_by_text("2 workers, with 1 GPU borrowed: its range and its batch allow")).to_be_visible()
    page.get_by_text("Provenance", exact=True).click()
    expect(page.get_by_text("1 for steps 1 to 30; 2 for steps 31 to 60")).to_be_visible()
