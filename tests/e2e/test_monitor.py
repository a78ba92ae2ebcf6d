"""`raytrain monitor`, with a real Prometheus."""

import base64
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import psutil
import pytest

from raytrain.runtime.worker.meter import Meter
from raytrain.store import Store
from raytrain.store.attempts import AttemptId
from tests.support import nvml_stand_in
from tests.support.samples import questions, write_records
from tests.support.service import ENDLESS, eventually
from tests.support.tools import needs

BOARDS = sorted(Path(__file__).parents[2].glob("dashboards/grafana/boards/*.json"))
NAME = '[red]"x"\n<script>alert(1)</script>'
# No Grafana server can be installed where the tests run. This one answers with what it was started with.
GRAFANA_STAND_IN = f"""#!{sys.executable}
import http.server, json, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200), self.end_headers(), self.wfile.write(json.dumps(dict(os.environ)).encode())
address = os.environ["GF_SERVER_HTTP_ADDR"], int(os.environ["GF_SERVER_HTTP_PORT"])
http.server.HTTPServer(address, Handler).serve_forever()
"""


def scraped(service):
    request = Request(
        f"{service.client.url}/metrics", headers={"Authorization": f"Bearer {service.home.token}"}
    )
    return urlopen(request).read().decode()


@needs("prometheus")
def test_every_panel_has_data_from_a_real_run(service, tmp_path, monkeypatch, pytestconfig):
    # As the .deb lays it out: the program on the path is a wrapper that fails for an ordinary user.
    layout = {
        "usr/sbin/grafana": "#!/bin/sh\nexit 1",
        "usr/share/grafana/bin/grafana": GRAFANA_STAND_IN,
        "usr/share/grafana/conf/defaults.ini": "",
        "var/lib/grafana/plugins-bundled/prometheus/plugin.json": "",
    }
    for name, text in layout.items():
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_text(text), path.chmod(0o755)
    monkeypatch.setitem(service.env, "PATH", f"{tmp_path}/usr/sbin:{os.environ['PATH']}")
    example = pytestconfig.rootpath / "examples/own_code/my_model.py"  # it logs a metric of its own
    own_loss = f"loss.factory={example}:loss", "loss.options={z_weight: 0}"
    scored = f"eval={{tasks: [{write_records(tmp_path / 'quiz.jsonl', questions(3))}], every: 20}}"
    run = service.submit(
        ENDLESS, f"name={NAME}", "train.log_every=5", "train.eval_every=20", scored, *own_loss
    )
    service.reach(run, 1)
    service.until(service.submit("resources.cpus=2"), lambda waiting: waiting.place)
    nvml_stand_in.install(monkeypatch)
    meter, attempts = Meter(0, print), Store(service.home.store_file).attempts
    variables = {"$run": run, "$__rate_interval": "1m"}
    targets = [
        t for path in BOARDS for panel in json.loads(path.read_text())["panels"] for t in panel["targets"]
    ]
    silent = {target["expr"] for target in targets} - {'raytrain_run_mfu_ratio{run="$run"}'}  # it needs a GPU

    with service.popen("monitor", "--json") as monitor:
        try:
            urls = json.loads("".join(iter(monitor.stdout.readline, "}\n")) + "}")
            with pytest.raises(HTTPError, match="401"):  # as another account of this machine would ask
                urlopen(f"{urls['prometheus']}/api/v1/query?query=up")
            password = service.cli("monitor", "--password").stdout.strip()
            signed_in = {"Authorization": "Basic " + base64.b64encode(f"admin:{password}".encode()).decode()}

            def query(expression):
                for variable, value in variables.items():
                    expression = expression.replace(variable, value)
                url = f"{urls['prometheus']}/api/v1/query?{urlencode({'query': expression})}"
                answer = urlopen(Request(url, headers=signed_in))
                return json.load(answer)["data"]["result"]

            def all_have_answered():
                attempts.note_readings(AttemptId(run, 1), 0, meter.read())
                silent.difference_update([expression for expression in silent if query(expression)])
                time.sleep(0.3)
                return not silent

            eventually(all_have_answered)
            (series,) = query(f'raytrain_run_loss{{run="{run}"}}')
            assert series["metric"]["name"] == NAME
            assert 0 < float(series["value"][1]) < 6
            assert [each["metric"]["metric"] for each in query("raytrain_run_custom")] == ["mean_z"]
            grafana = json.load(urlopen(urls["grafana"]))
            assert grafana["RAYTRAIN_PROMETHEUS"] == urls["prometheus"]
            assert Path(grafana["GF_PATHS_BUNDLED_PLUGINS"], "prometheus").is_dir()
            assert grafana["GF_AUTH_ANONYMOUS_ENABLED"] == "false"
            assert grafana["GF_SECURITY_ADMIN_PASSWORD"] == password
            assert Path(grafana["RAYTRAIN_BOARDS"], "run.json").exists()
            servers = psutil.Process(monitor.pid).children()
            assert not any(password in " ".join(server.cmdline()) for server in servers)
            assert {each.laddr.ip for server in servers for each in server.net_connections()} == {"127.0.0.1"}
        finally:
            monitor.terminate()
            monitor.communicate()
    assert monitor.returncode == 0
    assert len(servers) == 2
    assert not any(each.is_running() for each in servers)

    naming = subprocess.run(
        ["promtool", "check", "metrics"], input=scraped(service), capture_output=True, text=True
    )
    assert naming.returncode == 0, naming.stdout + naming.stderr
    service.clear()
    assert run not in scraped(service)


def test_without_prometheus_it_says_how_to_get_it(service, monkeypatch):
    monkeypatch.setitem(service.env, "PATH", "")
    assert "apt install prometheus" in service.cli("monitor", code=1).stderr
