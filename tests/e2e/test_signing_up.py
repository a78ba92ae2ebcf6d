"""Newcomers in Chromium, behind a real TLS proxy, with a real OpenID provider."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from raytrain import Client
from raytrain.runtime.service.launcher import why_unreachable
from tests.support.ports import free_port
from tests.support.service import eventually
from tests.support.tools import needs

ROOT = Path(__file__).parents[2]
has_a_provider = (ROOT / ".tools/node_modules/oidc-provider").exists() or os.environ.get("CI")
pytestmark = [
    needs("chromium"),
    needs("caddy"),
    pytest.mark.skipif(not has_a_provider, reason="needs oidc-provider"),
]
CADDYFILE = """{{
admin off
auto_https disable_redirects
skip_install_trust
}}
https://127.0.0.1:{port} {{
bind 127.0.0.1
tls internal
reverse_proxy {service}
}}
"""


@pytest.fixture(scope="module")
def site(_shared_service, tmp_path_factory):
    service, folder, (port, issuer_port) = (
        _shared_service,
        tmp_path_factory.mktemp("site"),
        (free_port(), free_port()),
    )
    (folder / "Caddyfile").write_text(CADDYFILE.format(port=port, service=service.client.url))
    url, env = (
        f"https://127.0.0.1:{port}/",
        os.environ | dict.fromkeys(("XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(folder)),
    )
    with ExitStack() as servers:
        for command in (
            ["caddy", "run"],
            ["node", ROOT / "tests/support/provider.mjs", ROOT / ".tools", str(issuer_port), url],
        ):
            servers.callback(servers.enter_context(subprocess.Popen(command, cwd=folder, env=env)).terminate)
        eventually(lambda: not any(why_unreachable(f"127.0.0.1:{each}") for each in (port, issuer_port)))
        service.cli(
            *(
                "provider",
                f"http://127.0.0.1:{issuer_port}",
                "--client-id",
                "raytrain",
                "--client-secret",
                "of-the-tests",
            ),
            *("--url", url, "--admit", "email:*@lab.example", "--limit", "max-tokens=10k"),
        )
        yield url
        service.cli("provider", "none")


@pytest.fixture
def new_page(browser):
    with ExitStack() as contexts:
        yield lambda: contexts.enter_context(browser.new_context(ignore_https_errors=True)).new_page()


def sign_in_as(page, email):
    page.get_by_role("button", name="Continue with 127.0.0.1").click()
    page.locator("[name=login]").fill(email)
    page.locator("[name=password]").fill("any")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Continue", exact=True).click()


def test_a_newcomer_lands_where_they_were_going_and_trains_within_the_limits(site, service, new_page):
    (page := new_page()).goto(f"{site}#/new")
    with page.expect_request("**/provider/answer") as answer:
        sign_in_as(page, "noor@lab.example")
    expect(page.get_by_label("Author")).to_have_value("noor")
    assert page.url == f"{site}#/new"
    assert next(each for each in page.context.cookies() if "raytrain" in each["name"])["secure"]
    page.get_by_role("combobox").first.select_option("spec")
    refusal = page.locator(".problem", has_text="noor's limit max-tokens is 10,000")
    for tokens, outcome in (("20k", refusal), ("2k", page.get_by_text("succeeded").first)):
        spec = {
            "model": {"layers": 1, "hidden": 32},
            "train": {"tokens": tokens, "seq_len": 32, "batch_size": 4},
        }
        data = {"sources": [{"builtin": "python-stdlib"}], "tokenizer": "bytes", "validation": 0}
        page.locator("textarea.code").first.fill(json.dumps(spec | {"data": data, "resources": {"cpus": 1}}))
        page.get_by_role("button", name="Submit").click()
        expect(outcome).to_be_visible()

    replayed = new_page().request.post(answer.value.url, data=answer.value.post_data_json)
    assert replayed.status == 403
    assert "used or too old" in replayed.json()["error"]

    page.locator("#account").get_by_role("link", name="noor").click()
    expect(page.locator(".tiles")).to_contain_text("Core hours")
    page.get_by_role("button", name="Make a token").click()
    assert Client(service.client.url, page.get_by_label("Your token").input_value()).identity().name == "noor"

    page.route(
        "**/session", lambda route: route.abort() if route.request.method == "DELETE" else route.continue_()
    )
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("You are still signed in")).to_be_visible()
    page.get_by_role("link", name="New run").click()
    spec_field = page.get_by_label("Spec", exact=True).element_handle()
    service.cli("user", "token", "noor", "--revoke", "all")
    # A request of the form's own may have ended the session already, and taken the form away.
    spec_field.evaluate("field => { field.value += ' '; field.dispatchEvent(new Event('input')); }")
    expect(page.get_by_role("alert")).to_contain_text("Your session has ended")
    expect(page.locator("#account")).to_be_empty()
    service.cli("user", "rm", "noor")


def test_an_answer_for_another_browser_signs_nobody_in(site, service, new_page):
    (thief := new_page()).goto(f"{site}#/new")
    thief.route("**/provider/answer", lambda route: route.abort())
    with thief.expect_request(lambda each: each.url.startswith(f"{site}?code=")) as callback:
        sign_in_as(thief, "thief@lab.example")
    (victim := new_page()).goto(f"{site}#/new")
    victim.get_by_role("button", name="Continue with").click()  # so that it has a secret of its own
    victim.locator("[name=login]").wait_for()
    victim.goto(callback.value.url)
    expect(victim.get_by_role("alert")).to_contain_text("not begun in this browser")
    assert "thief" not in [user.name for user in service.client.users()]


def test_an_outsider_needs_an_invitation_which_also_works_with_no_provider(site, service, new_page):
    (page := new_page()).goto(f"{site}#/new")
    sign_in_as(page, "eve@elsewhere.example")
    expect(page.get_by_role("alert")).to_contain_text("may not join")
    link = service.json("invite", "--uses", 2, "--limit", "max-queued=1")["url"]
    assert link.startswith("https://")

    # On a phone, with a reload and a change of mind at the provider.
    page = new_page()
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(link)
    expect(page.get_by_role("heading", name="You are invited")).to_be_visible()
    page.reload()
    page.get_by_role("button", name="Continue with 127.0.0.1").click()
    page.get_by_role("link", name="Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("cancelled or refused there")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.reload()
    sign_in_as(page, "eve@elsewhere.example")
    expect(page.locator("#account")).to_contain_text("eve")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    (page := new_page()).goto(link)
    page.get_by_label("Name").fill("finn")
    page.keyboard.press("Enter")
    expect(page.get_by_text("shown only once")).to_be_visible()
    (page := new_page()).goto(link)
    expect(page.get_by_text("used up")).to_be_visible()
    for name in ("eve", "finn"):
        assert service.client.remove_user(name).policy.max_queued == 1
