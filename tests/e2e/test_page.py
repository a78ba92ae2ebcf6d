"""The web page, in Chromium."""

import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.support.hub_uploads import TOKEN
from tests.support.samples import questions, write_records
from tests.support.service import ENDLESS, eventually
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
    page.get_by_label("Token budget").fill("100k")
    expect(page.locator(".cost")).to_contain_text("Steps196")
    expect(page.locator(".preview pre mark").first).to_contain_text(service.corpus.read_text()[:40])
    page.get_by_role("button", name="Submit").click()

    expect(page.locator("h1")).to_have_text(f"{SCRIPT}running")
    expect(page.locator(".tiles")).to_contain_text(re.compile(r"Step(?!196)[1-9]\d*/196"))
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    run = service.client.show(SCRIPT)
    page.get_by_role("link", name="Queue").click()
    link = page.get_by_role("link", name=SCRIPT, exact=True)  # other tests' runs are listed too
    expect(page.get_by_role("row").filter(has=link)).to_contain_text(f"{run.loss:.4f}")
    link.click()

    points = page.get_by_role("img", name="Loss").locator("polyline").first
    expect(points).to_have_attribute("points", re.compile(r"^(\S+ ){20}\S+$"))
    heights = [float(point.split(",")[1]) for point in points.get_attribute("points").split()]
    assert heights[0] < heights[5] < heights[-1] and run.owner == "alice"  # the loss falls, down the screen
    expect(page.locator(".log")).to_contain_text("step 196/196")
    expect(page.locator(".sample")).to_contain_text(["Step 196"])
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
    assert events.count("cancelled") == 1 and page.get_by_role("dialog").is_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_link_signs_in_once_and_the_token_does_too(browser, service):
    url = service.json("open")["url"]
    for heading in ("Workers", "Sign in"):
        page = browser.new_page()
        page.goto(url)
        expect(page.get_by_role("heading", name=heading)).to_be_visible()
        assert "pass=" not in page.url
    expect(page.get_by_role("alert")).to_contain_text("This link was used already")
    page.get_by_label("Token").fill(service.home.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    for context in browser.contexts:
        context.close()


def test_a_member_signs_in_where_they_were_going_starts_a_run_and_publishes_it(browser, service, hub):
    token, theirs = service.json("user", "add", "cleo")["token"], service.submit(ENDLESS, "name=theirs")
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{service.client.url}/#/new")
        for attempt in ("wrong", token):
            page.get_by_label("Token", exact=True).fill(attempt)
            page.keyboard.press("Enter")
            expect(page.get_by_text("does not know this token")).to_be_visible(visible=attempt != token)
        expect(page.get_by_label("Author")).to_have_value("cleo")
        (cookie,) = context.cookies()
        assert (
            cookie["httpOnly"]
            and cookie["sameSite"] == "Strict"
            and token not in page.evaluate("JSON.stringify(localStorage)")
        )
        page.get_by_label("Name", exact=True).fill("from-a-browser")
        page.get_by_label("Token budget").fill("8k")
        page.get_by_label("Data").select_option("upload")
        page.get_by_label("File", exact=True).set_input_files(service.corpus)
        expect(page.locator(".cost")).to_contain_text("Steps32")
        service.client.cancel(theirs)
        page.get_by_role("button", name="Submit").click()
        expect(page.locator("h1 .badge")).to_have_text("succeeded")
        page.get_by_role("button", name="Publish").click()
        page.get_by_label("Repository").fill("cleo/first")
        page.get_by_label("Your Hub token").fill("hf_mistyped")
        page.get_by_role("button", name="Upload to the Hub").click()
        expect(page.get_by_role("alert").filter(has_text="The model is not on the Hub")).to_be_visible()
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
    assert (
        page.locator(".answers pre").all_text_contents() == [SCRIPT + text for text in texts]
        and texts[0] != texts[1]
    )
    page.get_by_label("Ask it as a chat").check()
    page.get_by_role("button", name="Generate").click()
    expect(page.locator(".answers .problem").first).to_contain_text("no chat template")

    page.get_by_role("button", name="Download").click()
    page.get_by_label("Format").select_option("q8_0")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save the model").click()
    assert download.value.suggested_filename == f"{run}-step-20-q8_0.gguf"
    assert download.value.path().read_bytes()[:4] == b"GGUF"


def test_the_form_sends_a_file_again_refuses_a_short_one_and_outlasts_back(page, service, tmp_path):
    (short := tmp_path / "short.txt").write_text("Too short.")
    page.get_by_role("link", name="New run").click()
    page.get_by_label("Name", exact=True).fill("second-try")
    page.get_by_label("Data").select_option("upload")
    page.route("**/uploads", lambda route: route.abort())
    page.get_by_label("File", exact=True).set_input_files(short)
    expect(page.get_by_role("alert")).to_contain_text(
        "short.txt was not uploaded. The service does not answer"
    )
    page.unroute("**/uploads")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("alert")).to_contain_text("train.seq_len")
    assert str(service.home.root) not in page.locator("form").inner_text() and not service.client.runs(
        name="second-try"
    )

    page.get_by_role("link", name="Queue").click()
    page.go_back()
    expect(page.get_by_label("Name", exact=True)).to_have_value("second-try")
    page.get_by_role("button", name="Set it in a spec").click()
    expect(page.get_by_label("Spec", exact=True)).to_have_value(re.compile("short.txt"))
    page.get_by_label("Or open a spec").set_input_files(service.spec)
    expect(page.get_by_role("alert")).to_contain_text("The service does not have corpus.txt")
    page.get_by_label("File", exact=True).set_input_files(service.corpus)
    expect(page.locator(".cost")).to_contain_text("Steps20")
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("h1")).to_have_text("tinysucceeded")


def test_what_is_typed_after_submit_is_not_submitted(page, service):
    held = []
    page.route("**/preview*", lambda route: held.append(route))
    page.get_by_role("link", name="New run").click()
    page.get_by_label("Name", exact=True).fill("as-clicked")
    expect(page.get_by_text("Reading the data")).to_be_visible()
    page.get_by_role("button", name="Submit").click()
    page.get_by_label("Name", exact=True).fill("typed-later")
    held[0].fulfill(status=503, json={"error": "busy"})
    expect(page.locator("h1")).to_contain_text("as-clicked")


def test_a_run_is_found_tagged_swept_and_its_charts_are_changed(page, service):
    service.finish(
        service.submit("name=needle", "train.steps=40", f"project={SCRIPT}", "note=Ünder the bridge")
    )
    page.set_viewport_size({"width": 390, "height": 300})
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("searchbox").fill("ünder")
    expect(page.get_by_role("status").last).to_have_text("1 to 1 of 1")
    page.get_by_label("Choose needle").check()
    page.get_by_label("New tag").fill(SCRIPT)
    page.keyboard.press("Enter")
    expect(page.locator(".found .tag")).to_have_text(SCRIPT)
    page.get_by_role("link", name="needle").focus()
    height = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator(".note")).to_have_text("Ünder the bridge")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("ünder")
    eventually(lambda: page.evaluate("scrollY") == height > 0, 10)
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    page.set_viewport_size({"width": 1280, "height": 900})
    page.get_by_role("link", name="needle").click()
    page.get_by_text("Chart settings").click()
    figure, lines = (
        page.locator("figure").first,
        page.get_by_role("img", name="Loss", exact=True).locator(".series-0 polyline"),
    )
    page.get_by_label("Along x").select_option("tokens")
    expect(figure).to_contain_text("5.12k tokens")
    page.get_by_label("Smoothing").fill("0.8")
    expect(lines).to_have_count(2)
    box = figure.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 100), page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 100), page.mouse.up()
    assert 8 <= len(lines.last.get_attribute("points").split()) <= 12
    page.get_by_label("Add a chart").select_option("entropy")
    expect(page.get_by_role("img", name="entropy")).to_be_visible()

    page.get_by_role("link", name="Start from it").click()
    page.get_by_label("Start as").select_option("sweep")
    page.get_by_label("Vary").fill("optimizer.lr=1e-4,1e-2")
    expect(page.locator(".cost")).to_contain_text("A sweep of 2 runs")
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("h1")).to_have_text("needle succeeded")
    expect(page.get_by_role("img", name="Score by optimizer.lr").locator("circle")).to_have_count(2)
    assert page.locator("th").all_text_contents()[:4] == ["Row", "Validation", "Behind by", "Settings"]
    assert [each.tags for each in service.client.search(project=SCRIPT).runs] == [[SCRIPT]] * 3


def test_a_failed_run_promises_no_curve_and_each_line_has_its_own_place(page, service):
    (service.folder / "empty.txt").write_text("a")
    failed = service.client.wait(service.submit("data.sources=[empty.txt]")).id
    runs = [service.finish(service.submit(f"train.steps={steps}")).id for steps in (10, 20)]
    page.goto(f"{service.client.url}/#/runs/{failed}")
    expect(page.locator("h1 .badge")).to_have_text("failed")
    assert (
        "The curves appear" not in page.content() and page.get_by_role("button", name="Download").is_hidden()
    )
    page.goto(f"{service.client.url}/#/compare/{','.join(runs)}")
    expect(page.locator("figcaption").first).to_contain_text(re.compile("at 2.56k tokens.*at 1.28k tokens"))
