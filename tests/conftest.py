import gc
import os
import resource
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before anything imports the Hub's client: no test may leave this machine.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(XDG_CONFIG_DIRS="/nonexistent", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
for name in [
    name for name in os.environ if name.startswith(("RAYTRAIN_", "RAY_")) or name.lower().endswith("_proxy")
]:
    del os.environ[name]

# Tests run side by side, and a thread that spins while it waits takes a core from the others.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
# Or torch would try each of the CPU's instruction sets, in a process that imports torch again.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
# Or each of the hundreds of processes that the tests start would compile raytrain anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# With torch and transformers loaded, a full collection takes a second.
gc.set_threshold(50_000)

# The stores of earlier tests stay open until they are collected, and a shell may allow only 1,024 files.
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))

# A background job ignores Ctrl-C, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The slowest files go first, so that short ones are left to even out the test workers at the end.
# Those that need the shared service come late, since it costs CPU from its start on, even while idle.
FIRST = (
    "drill/",
    "e2e/test_selftest.py",
    "e2e/test_proofs.py",
    "e2e/test_hosts.py",
    "e2e/test_commands.py",
    "e2e/test_housekeeping.py",
    "e2e/test_tutorial.py",
    "training/",
    "server/",
    "evaluation/",
    "release/",
    "e2e/test_nodes.py",
    "e2e/test_lifecycle.py",
    "e2e/test_archive.py",
    "e2e/test_gpus.py",
    "e2e/test_memory.py",
    "e2e/test_a_run.py",
    "e2e/test_page.py",
    "e2e/test_scores.py",
    "e2e/test_faults.py",
    "e2e/test_fine_tuning.py",
    "e2e/test_recipes.py",
    "e2e/test_sweeps.py",
    "e2e/test_stopping.py",
)


def _place_of(item):
    for place, start in enumerate(FIRST):
        if item.nodeid.startswith(f"tests/{start}"):
            return place
    return len(FIRST)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """What starts Ray is long, but for one pass through a run's whole life."""
    for item in items:
        if item.path.parent.name in ("e2e", "drill") and not item.get_closest_marker("smoke"):
            item.add_marker(pytest.mark.long)
    items.sort(key=_place_of)


def pytest_collection_finish():
    gc.freeze()  # what the test modules imported is there to stay


def pytest_sessionfinish():
    gc.freeze()  # Or pytest would take seconds to look through it all, five times over.


def pytest_addoption(parser):
    parser.addoption("--histories", type=int, default=3, help="Histories of two homes and an archive to try.")
    parser.addoption("--requests", type=int, default=2, help="Good and bad requests that each route is sent.")
    parser.addoption(
        "--cut-seconds", type=int, default=0, help="Cut a host off this long, with Ray's own timeouts."
    )


@pytest.fixture(scope="session", autouse=True)
def _own_node_cache(tmp_path_factory):
    os.environ["RAYTRAIN_NODE_CACHE"] = str(tmp_path_factory.mktemp("node"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))  # for commands' handovers


@pytest.fixture(scope="session", autouse=True)
def _plants(tmp_path_factory):
    """For every process that a test starts."""
    folders = [str(Path(__file__).parent / "support/planted"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["PLANTED_HOLD"] = str(tmp_path_factory.mktemp("hold") / "step")
    os.environ.setdefault("PLANTED_LEAN_START", "1")


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_HOME", str(tmp_path / "home"))
