"""What the page shows to whom, in Chromium. It needs the API, and no cluster."""

import pytest
from playwright.sync_api import expect

from raytrain import Client
from tests.e2e.conftest import browser  # noqa: F401
from tests.server.test_access import SECRET, planted  # noqa: F401
from tests.server.test_publishing import CODE, IMPORTED, carry_out, hub, modules_in  # noqa: F401
from tests.support.homes import finish
from tests.support.hub_uploads import TOKEN
from tests.support.pages import context, opened, sign_in, url  # noqa: F401
from tests.support.tools import needs

# ruff: noqa: F811
pytestmark = [needs("chromium"), pytest.mark.long]


def token_of(client):
    return client.headers["Authorization"].removeprefix("Bearer ")


def test_a_corrected_name_keeps_the_model_private_and_the_page_says_where_it_is(
    context, url, api, home, store, values, hub, tmp_path
):
    (tmp_path / "code/blocks").mkdir(parents=True)
    for name, text in CODE.items():
        (tmp_path / "code" / name).write_text(text)
    values["model"]["factory"] = f"{tmp_path}/code/model.py:build"
    run = finish(home, store, api.post("/runs", json={"spec": values}).json()["id"])
    page = opened(context, f"{url}/#/runs/{run}", home.token)

    def upload(token=TOKEN):
        page.get_by_label("Your Hub token").fill(token)
        page.get_by_role("button", name="Upload to the Hub").click()
        expect(page.get_by_text("to be published as")).to_be_visible()
        carry_out(home, store)
        page.reload()
        page.get_by_role("button", name="Publish").click()

    page.get_by_role("button", name="Publish").click()
    page.get_by_label("Repository").fill("ann/typo")
    page.get_by_label("Private").check()
    upload()
    expect(page.get_by_label("Private")).to_be_checked()
    expect(page.get_by_label("Repository")).to_have_value("ann/typo")
    page.get_by_label("Repository").fill("ann/right")
    page.get_by_label("blocks/draft.py").check()
    upload()
    assert hub.private == {"ann/typo": True, "ann/right": True}
    assert modules_in(hub, "ann/right") == IMPORTED | {"blocks/draft.py"}
    expect(page.locator(".on-the-hub p")).to_have_text(
        ["On the Hub: ann/right, private.", "Also on the Hub, from an earlier request: ann/typo, private."]
    )

    page.get_by_label("Private").uncheck()
    upload()
    page.get_by_label("Private").check()
    upload("hf_mistyped")
    expect(page.locator(".on-the-hub")).to_contain_text("On the Hub: ann/right, public.")
    expect(page.locator(".on-the-hub .problem")).to_contain_text("Publishing as ann/right (private) failed")
    expect(page.locator(".on-the-hub .problem")).to_contain_text("it does not know this token")
    expect(page.get_by_text("not on the Hub")).to_have_count(0)
    expect(page.get_by_label("blocks/draft.py")).to_be_checked()
    page.screenshot(path=tmp_path / "publish.png", full_page=True)
    page.get_by_role("link", name="Queue").click()
    expect(page.get_by_role("link", name="Hub (public) ↗")).to_be_visible()


def test_nothing_of_the_last_user_stays_in_any_tab(context, url, as_user):
    ann, ben = token_of(as_user("ann")), token_of(as_user("ben"))
    first = opened(context, f"{url}/#/new", ann)
    second = opened(context, f"{url}/#/new")
    for tab in (first, second):
        expect(tab.get_by_label("Size")).to_contain_text("parameters")
        tab.get_by_label("Name", exact=True).fill("anns-draft")
    first.reload()
    expect(first.get_by_label("Name", exact=True)).to_have_value("anns-draft")
    first.get_by_role("button", name="Sign out").click()
    sign_in(first, ben)
    for tab in (first, second):
        expect(tab.locator("#account a")).to_have_text("ben")
        expect(tab.get_by_label("Size")).to_contain_text("parameters")
        expect(tab.get_by_label("Author")).to_have_value("ben")
        expect(tab.get_by_label("Name", exact=True)).to_have_value("")
        assert "ann" not in tab.evaluate("JSON.stringify([Object.keys(localStorage), sessionStorage])")
    second.get_by_role("button", name="Sign out").click()
    expect(first.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_run_that_is_somebody_elses_has_its_curve_and_nothing_of_theirs(context, url, planted, tmp_path):
    page = opened(context, f"{url}/#/runs", token_of(planted.other))
    page.get_by_role("link", name="Queue").click()
    expect(page.get_by_text("Token cache")).to_be_visible()
    assert SECRET not in page.content()
    page.screenshot(path=tmp_path / "queue.png", full_page=True)
    for number, run in enumerate(planted.runs):
        page.goto(f"{url}/#/runs/{run}")
        expect(page.get_by_text(f"{run} · by")).to_be_visible()
        assert SECRET not in page.content()
        expect(page.get_by_text("for owner and the admins alone")).to_be_visible()
        expect(page.get_by_role("img", name="Loss").first).to_be_visible()
        expect(page.get_by_role("heading", name="Log")).to_be_hidden()
        expect(page.get_by_role("link", name="Start from it")).to_have_count(0)
        expect(page.locator("#trouble")).to_be_hidden()
        page.screenshot(path=tmp_path / f"run-{number}.png", full_page=True)


@pytest.mark.parametrize("way", ["token", "pass", "invite"])
def test_no_secret_goes_over_plain_http_to_another_host_until_the_user_says_so(
    context, url, api, home, way, tmp_path
):
    code = Client(url, home.token).sign_in_url().partition("pass=")[2]
    invitation = api.post("/invitations", json={}).json()["code"]
    place = {"token": "", "pass": f"#pass={code}", "invite": f"#invite={invitation}"}[way]
    sent = []
    context.on("request", lambda request: sent.append(request.method))
    page = opened(context, f"{url.replace('127.0.0.1', 'lab.test')}/{place}")
    expect(page.get_by_role("heading").first).to_have_text("This connection is not encrypted")
    assert set(sent) == {"GET"}
    page.screenshot(path=tmp_path / "http.png")
    page.get_by_label("I trust this network").check()
    page.get_by_role("button", name="Go on without encryption").click()
    if way == "token":
        sign_in(page, home.token)
    expect(page.get_by_role("heading").first).to_have_text(
        "You are invited" if way == "invite" else "Workers"
    )
