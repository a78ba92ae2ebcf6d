"""The web page in Chromium, with real runs. tests/server/test_page_views.py has what needs none."""

import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.support.hub_uploads import TOKEN
from tests.support.pages import chart, pixel_at, series_of
from tests.support.samples import questions, write_records
from tests.support.service import ENDLESS
from tests.support.tools import needs

pytestmark = needs("chromium")
SCRIPT, MARKUP = "<script>alert(1)</script>", '[red]"x"\n<img src=x onerror=alert(1)>'


@pytest.fixture
def page(browser, service):
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda each: faults.append(each))
        page.on("dialog", lambda each: faults.append(each))
        page.on("request", lambda each: each.url.startswith(service.client.url) or faults.append(each.url))
        page.goto(service.json("open")["url"])
        expect(page.get_by_text("Tokens trained")).to_be_visible()
        yield page
    assert not faults


def test_a_run_goes_from_the_form_to_its_curve_and_its_model(page, service):
    page.get_by_role("link", name="New run").click()
    page.get_by_label("Name", exact=True).fill(SCRIPT)
    page.get_by_label("Token budget").fill("lots")
    page.get_by_label("Data").select_option("path")
    page.get_by_label("Path").fill(str(service.corpus))
    expect(page.get_by_role("alert")).to_contain_text("train.tokens")
    page.get_by_label("Token budget").fill("40k")
    expect(page.locator(".cost")).to_contain_text("Steps157")
    expect(page.locator(".preview pre mark").first).to_contain_text(service.corpus.read_text()[:40])
    page.get_by_role("button", name="Submit").click()

    expect(page.locator("h1")).to_have_text(f"{SCRIPT}running")
    expect(page.locator(".tiles")).to_contain_text(re.compile(r"Step(?!157)[1-9]\d*/157"))
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    run = service.client.show(SCRIPT)
    page.get_by_role("link", name="Queue").click()
    link = page.get_by_role("link", name=SCRIPT, exact=True)  # other tests' runs are listed too
    expect(page.get_by_role("row").filter(has=link)).to_contain_text(f"{run.loss:.4f}")
    link.click()

    loss = chart(page, "Loss")
    pixels = [pixel_at(loss, point) for point in series_of(loss)["series-0 y"]]
    assert len(pixels) == 17
    assert all(pixel["is_painted"] for pixel in pixels)
    assert pixels[0]["top"] < pixels[5]["top"] < pixels[-1]["top"]  # The loss falls, down the screen.
    assert run.owner == "alice"
    expect(page.locator(".log")).to_contain_text("step 157/157")
    expect(page.locator(".sample")).to_contain_text(["Step 157"])
    page.get_by_role("button", name="Download").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save the model").click()
    with tarfile.open(download.value.path()) as archive:
        assert {"model.safetensors", "tokenizer.json"} <= set(archive.getnames())


def test_the_queue_refreshes_itself_and_a_run_is_paused_resumed_and_cancelled_on_a_phone(page, service):
    page.set_viewport_size({"width": 360, "height": 740})
    running = service.submit(ENDLESS, f"name={MARKUP}", "resources.cpus=2", owner=SCRIPT)
    expect(page.locator(".worker")).to_contain_text(f"{MARKUP} by {SCRIPT}")
    service.submit("name=" + "w" * 100)
    expect(page.get_by_role("row").filter(has_text="w" * 100)).to_contain_text("next in line")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.locator(".worker a").click()
    for button, state in (("Pause", "paused"), ("Resume", "running"), ("Cancel", "cancelled")):
        page.get_by_role("button", name=button).dblclick()
        if button == "Cancel":
            expect(page.get_by_role("dialog")).to_contain_text("since its checkpoint of step")
            assert service.client.show(running).state == "running"
            page.get_by_role("button", name="Cancel the run").dblclick()
        expect(page.locator("h1 .badge")).to_have_text(state)
    page.get_by_role("button", name="Retry").dblclick()
    expect(page.locator("h1 .badge")).not_to_have_text("cancelled")
    events = [event.kind for event in service.client.show(running).events]
    assert events.count("cancelled") == 1
    assert page.get_by_role("dialog").is_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_member_signs_in_where_they_were_going_starts_a_run_and_publishes_it(browser, service, hub):
    token = service.json("user", "add", "cleo")["token"]
    theirs = service.submit(ENDLESS, "name=theirs")
    service.client.cancel(theirs)
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{service.client.url}/#/new")
        for attempt in ("wrong", token):
            page.get_by_label("Token", exact=True).fill(attempt)
            page.keyboard.press("Enter")
            expect(page.get_by_text("does not know this token")).to_be_visible(visible=attempt != token)
        expect(page.get_by_label("Author")).to_have_value("cleo")
        (cookie,) = context.cookies()
        assert cookie["httpOnly"]
        assert cookie["sameSite"] == "Strict"
        assert token not in page.evaluate("JSON.stringify(localStorage)")
        page.get_by_label("Name", exact=True).fill("from-a-browser")
        page.get_by_label("Token budget").fill("8k")
        page.get_by_label("Data").select_option("upload")
        page.get_by_label("File", exact=True).set_input_files(service.corpus)
        expect(page.locator(".cost")).to_contain_text("Steps32")
        page.get_by_role("button", name="Submit").click()
        expect(page.locator("h1 .badge")).to_have_text("succeeded")
        page.get_by_role("button", name="Publish").click()
        page.get_by_label("Repository").fill("cleo/first")
        page.get_by_label("Your Hub token").fill("hf_mistyped")
        page.get_by_role("button", name="Upload to the Hub").click()
        expect(page.get_by_role("alert").filter(has_text="The model is not on the Hub")).to_contain_text(
            "it does not know this token"
        )
        page.get_by_role("button", name="Publish").click()
        page.get_by_label("Your Hub token").fill(TOKEN)
        page.get_by_role("button", name="Upload to the Hub").click()
        expect(page.get_by_role("link", name="cleo/first")).to_have_attribute("href", f"{hub.url}/cleo/first")
        page.locator("#account").get_by_role("link", name="cleo").click()
        expect(page.locator("tbody tr")).to_contain_text(["from-a-browser"])
        page.goto(f"{service.client.url}/#/runs/{theirs}")
        expect(page.locator("h1 .name")).to_have_text("theirs")
        expect(page.get_by_role("button", name="Retry")).to_be_hidden()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_the_prompt_box_shows_two_checkpoints_and_the_page_has_scores_and_a_gguf_file(
    page, service, tmp_path
):
    task = write_records(tmp_path / "<b>quiz.jsonl", questions(12))
    service.finish(run := service.submit("checkpoint.at=[0]", f"eval={{tasks: ['{task}']}}", "name=tried"))
    page.get_by_role("link", name="tried", exact=True).click()
    expect(page.locator(".scores")).to_contain_text("<b>quiz 12 items")
    expect(page.get_by_role("img", name="<b>quiz/acc_norm")).to_be_visible()
    page.get_by_label("Prompt").fill(SCRIPT)
    page.get_by_label("Beside").select_option(label="Step 0")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Tokens", exact=True).fill("12")
    page.get_by_role("button", name="Generate").click()
    asked = (
        {"model": f"{run}@{step}", "prompt": SCRIPT, "temperature": 0, "max_tokens": 12} for step in (20, 0)
    )
    texts = [service.client._call(dict, "POST", "/completions", body)["choices"][0]["text"] for body in asked]
    expect(page.get_by_role("button", name="Generate")).to_be_visible()
    expect(page.locator(".answers figcaption")).to_have_text(["The newest, step 20", "Step 0"])
    assert page.locator(".answers pre").all_text_contents() == [SCRIPT + text for text in texts]
    assert texts[0] != texts[1]
    page.get_by_label("Ask it as a chat").check()
    page.get_by_role("button", name="Generate").click()
    expect(page.locator(".answers .problem").first).to_contain_text("no chat template")

    page.get_by_role("button", name="Download").click()
    page.get_by_label("Format").select_option("q8_0")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save the model").click()
    assert download.value.suggested_filename == f"{run}-step-20-q8_0.gguf"
    assert download.value.path().read_bytes()[:4] == b"GGUF"
