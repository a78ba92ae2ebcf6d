import json
import subprocess
import urllib.request
from pathlib import Path

from tests.support.ray_cluster import free_port
from tests.support.service import ENDLESS, eventually
from tests.support.tools import needs


@needs("prometheus")
def test_a_real_prometheus_scrapes_a_run_with_the_bundled_config(service, tmp_path):
    config = (Path(__file__).parents[2] / "dashboards/prometheus.yml").read_text()
    (tmp_path / "prometheus.yml").write_text(
        config.replace("127.0.0.1:8400", service.client.url.removeprefix("http://"))
    )
    (tmp_path / "token").symlink_to(service.home.token_file)
    run, address = service.submit(ENDLESS), f"127.0.0.1:{free_port()}"

    def losses():
        try:
            return json.load(
                urllib.request.urlopen(f"http://{address}/api/v1/query?query=raytrain_run_loss")
            )["data"]["result"]
        except OSError:
            return None

    with subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=tmp_path) as prometheus:
        try:
            (series,) = eventually(losses)
        finally:
            prometheus.kill()
    assert series["metric"]["run"] == run and 0 < float(series["value"][1]) < 6
