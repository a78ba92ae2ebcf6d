"""What the views read: thinned curves, findings, passes and the webhook."""

import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raytrain.control.upkeep.webhook import RETRY_SECONDS, send_due_notices
from raytrain.server.auth import tickets
from raytrain.server.routes.page import FOLDER
from raytrain.store.attempts import Report
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Sample, Slot
from tests.support.ports import free_port

NO_TOKEN = {"Authorization": ""}


@pytest.fixture
def attempt(api, store, values):
    run = api.post("/runs", json={"spec": values | {"name": "<!channel> & *me*"}}).json()["id"]
    store.runs.transition(run, Trigger.READY, None)
    return store.attempts.start(run, "worker", [Slot("node", 1)], "here")


def test_a_thinned_curve_keeps_its_ends_its_spike_its_nan_and_its_validations(api, store, attempt):
    records = {step: {"step": step, "loss": 3 - step / 1e5, "grad_norm": 1.0} for step in range(1, 50_001)}
    records[12_347]["loss"], records[23_457]["grad_norm"], records[34_567]["loss"] = 9.0, 500.0, math.nan
    records[45_679]["val_loss"] = 2.6
    store.attempts.report(attempt, Report(1, 50_000, 1, list(records.values())))
    insight = api.get(f"/runs/{attempt.run}/insight").json()
    steps, diagnosis = [record["step"] for record in insight["curve"]], insight["diagnosis"]
    assert 500 < len(steps) < 1100 and steps == sorted(steps)
    assert {1, 12_347, 23_457, 34_567, 45_679, 50_000} <= set(steps)
    assert (diagnosis["train_records"], diagnosis["eval_records"], diagnosis["eval_loss"]) == (50_000, 1, 2.6)
    codes = {finding["code"] for finding in diagnosis["findings"]}
    assert codes == {"loss_nan", "loss_spike", "gradients_exploding", "loss_falling"}


def test_a_resumed_run_forgets_the_best_loss_and_the_samples_of_the_steps_that_it_takes_again(store, attempt):
    records = [{"step": step, "loss": loss} for step, loss in enumerate([3.0, 2.0, 1.0], start=1)]
    store.attempts.report(attempt, Report(1, 3, 1, records, samples=[Sample(2, "kept"), Sample(3, "gone")]))
    store.attempts.begin(attempt, 2)
    store.attempts.report(attempt, Report(2, 3, 2, [{"step": 3, "loss": 2.5}]))
    assert store.curves.last(attempt.run)["best_loss"] == 2.0
    assert store.history.samples(attempt.run) == [Sample(2, "kept")]


def test_a_pass_opens_one_path_once_and_not_for_long(api, home, monkeypatch):
    def issued(path="/usage"):
        return {"pass": api.post("/passes", json={"path": path}).json()["value"]}

    code = issued()
    assert api.get("/usage", params=code, headers=NO_TOKEN).status_code == 200
    refused = [
        api.get("/usage", params=code, headers=NO_TOKEN),
        api.get("/usage", params=issued("/status"), headers=NO_TOKEN),
        api.patch("/settings", params=issued("/settings"), json={}, headers=NO_TOKEN),
        api.post("/passes", json={"path": "/usage"}, headers=NO_TOKEN),
    ]
    monkeypatch.setattr(tickets, "SECONDS", 0)
    refused.append(api.get("/usage", params=issued(), headers=NO_TOKEN))
    assert [answer.status_code for answer in refused] == [401] * 5


def test_the_pages_files_need_no_token_and_may_load_nothing_from_outside(api):
    page = api.get("http://test/", headers=NO_TOKEN)
    assert "<title>raytrain" in page.text and "default-src 'self'" in page.headers["content-security-policy"]
    assert api.get(f"http://test/{FOLDER}/..%2Fguard.py").status_code == 404


def test_a_browser_keeps_the_pages_files_but_asks_each_time_which_they_are(api):
    page = api.get("http://test/")
    links = re.findall(r'"(page/[0-9a-f]{12}/.+?)"', page.text)
    files = [api.get(f"http://test/{link}", headers=NO_TOKEN) for link in links]
    assert page.headers["cache-control"] == "no-cache" and len(links) == page.text.count("page/") > 0
    assert all(file.status_code == 200 and "immutable" in file.headers["cache-control"] for file in files)


def test_the_cost_has_a_time_once_a_run_was_measured(api, store, values, attempt):
    assert api.post("/plan", json={"spec": values}).json()["seconds"] is None
    store.attempts.report(attempt, Report(1, 1, 1, [{"step": 1, "loss": 1, "tokens_per_second": 128}]))
    cost = api.post("/plan", json={"spec": values}).json()
    assert (cost["steps"], cost["tokens"], cost["needs"]) == (20, 2560, "1 core")
    assert cost["seconds"] == pytest.approx(22, abs=1)


@pytest.fixture
def hook():
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", heard
        server.shutdown()


def test_the_webhook_hears_once_of_a_run_that_fails_and_its_name_stays_text(api, home, store, attempt, hook):
    url, heard = hook
    assert api.patch("/settings", json={"webhook": url}).json()["webhook"] == "http://127.0.0.1/…"
    store.runs.transition(attempt.run, Trigger.FAIL, "no data")
    for _ in range(2):
        send_due_notices(home, store, math.inf)
    (message,) = heard
    assert "(&lt;!channel&gt; &amp; *me*, by anonymous) failed at step 0: no data" in message["text"]
    assert message["run"]["state"] == "failed"


def test_a_dead_webhook_is_tried_a_few_times_and_then_left(api, home, store, attempt):
    api.patch("/settings", json={"webhook": f"http://127.0.0.1:{free_port()}"})
    api.post(f"/runs/{attempt.run}/cancel")
    for tries in range(len(RETRY_SECONDS) + 1):
        assert store.notices.due(math.inf) == [(attempt.run, tries)]
        send_due_notices(home, store, math.inf)
    assert not store.notices.due(math.inf)
    assert api.patch("/settings", json={"webhook": "file:///etc/passwd"}).status_code == 400


def test_a_groups_webhook_hears_no_more_than_another_member_sees(api, home, store, as_user, attempt, hook):
    url, heard = hook
    as_user("ann")
    api.patch("/settings", json={"webhook": url})
    store.runs.transition(attempt.run, Trigger.FAIL, "line 3 of patients.csv is no record")
    send_due_notices(home, store, math.inf)
    assert "patients" not in json.dumps(heard)
    assert heard[0]["run"]["state"] == "failed"
