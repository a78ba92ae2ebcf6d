"""Commands and leases through a real service with two logical GPUs."""

import json
import os
import pty
import pwd
import select
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from raytrain import Client
from raytrain.runtime.service.processes import is_alive
from tests.support import accounts
from tests.support.commands import UNTIL_TOLD, begun, ended, output, sh
from tests.support.service import ENDLESS, NO_REAL_GPUS, RAYTRAIN, Service, eventually

TRAINER = Path(__file__).parents[1] / "support/trainer_script.py"
# It leaves its session and its parent, clears its environment, and ignores SIGTERM.
DAEMON = "(setsid env -i sh -c 'trap \"\" TERM; echo $$ > {0}.pid; while :; do sleep 0.1; done' &)"


@pytest.fixture(scope="module")
def _gpu_service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("commands"), env=NO_REAL_GPUS) as service:
        yield service.up("--cpus", 2, "--gpus", 2)


@pytest.fixture
def service(_gpu_service):
    _gpu_service.client.change_settings(
        grace_seconds=1, min_run_seconds=0, idle_lease_seconds=1800, warm_seconds=600
    )
    yield _gpu_service
    _gpu_service.clear()


def warm_no_worker(service):
    """Or each `up` would start one, which loads torch for nothing."""
    service.client.change_settings(warm_seconds=0)


def process_in(path):
    return psutil.Process(int(eventually(lambda: path.exists() and path.read_text())))


class Terminal:
    def __init__(self, service, *arguments):
        self.text, (self.pid, self._end) = "", pty.fork()
        if not self.pid:
            os.chdir(service.folder)
            os.execve(RAYTRAIN, [RAYTRAIN, *map(str, arguments)], service.env | {"SHELL": "/bin/bash"})

    def shows(self, text):
        def look():
            while text not in self.text and select.select([self._end], [], [], 0)[0]:
                self.text += os.read(self._end, 2**16).decode()
            return text in self.text

        return eventually(look, 60, 0.05)

    def type(self, keys):
        os.write(self._end, keys.encode())

    def close(self):
        os.close(self._end)

    def exit_code(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def test_a_command_has_its_callers_folder_arguments_and_environment_and_gives_its_exit_code(service):
    arguments, secret = ["a b", "", "$HOME", "*", "--json", "--", "é\udcff"], os.urandom(8).hex()
    code = (
        "import json, os, sys; names = 'CUDA_VISIBLE_DEVICES', 'OMP_NUM_THREADS', 'SECRET';"
        "print(json.dumps([sys.argv[1:], os.getcwd(), *map(os.getenv, names)])); 1 / 0"
    )
    service.env["SECRET"] = secret
    options = "--gpus", 2, "--cpus", 2, "--name", "exact", "--wait"
    done = service.cli("run", *options, "--", sys.executable, "-c", code, *arguments, code=1)
    del service.env["SECRET"]
    expected = [arguments, str(service.folder), "98,99", "2", secret]
    assert json.loads(done.stdout.splitlines()[0]) == expected
    shown = service.json("show", "exact")
    assert (shown["kind"], shown["state"], shown["exit_code"]) == ("command", "failed", 1)
    assert shown["reason"] == "exit code 1: ZeroDivisionError: division by zero"

    service.cli("retry", "exact")
    ended(service, "exact")
    service.client._call(dict, "POST", f"/runs/{shown['id']}/retry")  # as the page does
    ended(service, "exact")
    assert [json.loads(line) for line in output(service, "exact") if line[:1] == "["] == [expected] * 3


def test_its_environment_reaches_no_file_of_the_service(service):
    service.env["SECRET"] = secret = os.urandom(8).hex()
    run = service.json("run", "--wait", "--", "sh", "-c", 'test "${#SECRET}" = 16')
    del service.env["SECRET"]
    assert run["exit_code"] == 0
    files = [path for path in service.home.root.rglob("*") if path.is_file()]
    assert not any(secret.encode() in path.read_bytes() for path in files)
    eventually(lambda: not list(Path(os.environ["XDG_STATE_HOME"]).rglob(f"{run['id']}*")))


@pytest.mark.parametrize("how", ["cancel", "time", "exit", "keeper killed", "parent killed"])
def test_the_gpu_is_given_on_only_when_the_whole_tree_is_gone(service, how):
    name = how.replace(" ", "-")
    script = f"{DAEMON.format(name)}; {UNTIL_TOLD.format(name)}"
    first = sh(service, script, "--gpus", 2, "--time", "3s" if how == "time" else "1h")
    daemon, command = (
        process_in(service.folder / f"{name}.pid"),
        psutil.Process(begun(service, first).workers[0].pid),
    )
    second = sh(service, f"! grep -qs 'State:.[RS]' /proc/{daemon.pid}/status", "--gpus", 1)
    if how == "cancel":
        service.client.cancel(first)
    elif how == "exit":
        (service.folder / "exit.go").touch()
    elif how != "time":
        command.parents()[how == "keeper killed"].kill()
    assert ended(service, second).exit_code == 0
    assert not is_alive(daemon)
    assert not is_alive(command)
    run = ended(service, first)
    assert (run.state, run.exit_code, (run.reason or "")[:26]) == {
        "cancel": ("cancelled", 143, "cancelled on request"),
        "time": ("failed", 143, "it reached its time limit "),
        "exit": ("succeeded", 0, ""),
        "keeper killed": ("failed", None, "its keeper was killed, or "),
        "parent killed": ("failed", None, "its parent process was kil"),
    }[how]


def test_only_a_preemptible_command_makes_room_and_then_starts_again(service):
    script = "echo $RAYTRAIN_ATTEMPT >> {0}.starts; " + UNTIL_TOLD
    fixed = sh(service, script.format("fixed"), "--gpus", 1, "--priority", "low")
    loose = sh(service, script.format("loose"), "--gpus", 1, "--preemptible")
    begun(service, fixed), begun(service, loose)
    assert "is not --preemptible" in service.cli("pause", fixed, code=1).stderr
    assert ended(service, sh(service, "true", "--gpus", 1, "--priority", "high")).exit_code == 0
    service.until(loose, lambda run: run.attempts == 2 and run.workers)
    for name, run in (("fixed", fixed), ("loose", loose)):
        (service.folder / f"{name}.go").touch()
        assert ended(service, run).state == "succeeded"
    assert [(service.folder / f"{name}.starts").read_text() for name in ("fixed", "loose")] == [
        "1\n",
        "1\n2\n",
    ]


def test_a_restart_of_the_service_neither_kills_nor_repeats_it_nor_loses_its_exit_code(service):
    warm_no_worker(service)
    script = "echo once >> {0}.starts; " + UNTIL_TOLD + "; echo meanwhile; exit {1}"
    early, late = (sh(service, script.format(*each), "--gpus", 1) for each in (("early", 7), ("late", 8)))
    process = psutil.Process(begun(service, early).workers[0].pid)
    begun(service, late)
    waiting = sh(service, "echo $CUDA_VISIBLE_DEVICES", "--gpus", 2)
    assert "Still running: 2 commands" in service.cli("down").stderr
    (service.folder / "early.go").touch()
    eventually(lambda: not is_alive(process))
    gone_at = time.time() + 1
    service.up("--cpus", 2, "--gpus", 2)
    run = ended(service, early)
    assert (run.exit_code, output(service, early)) == (7, ["meanwhile"])
    assert run.finished_at < gone_at
    service.until(waiting, lambda run: run.place)
    assert [worker.runs for worker in service.client.status().workers if worker.runs] == [[late]]
    (service.folder / "late.go").touch()
    assert (ended(service, late).exit_code, ended(service, waiting).exit_code) == (8, 0)
    assert [(service.folder / f"{name}.starts").read_text() for name in ("early", "late")] == ["once\n"] * 2


def test_a_trainer_script_a_lease_and_six_specs_of_three_users_share_two_gpus(service):
    script = service.json("run", "--gpus", 1, "--", sys.executable, TRAINER, "trained")["id"]
    lease = Terminal(service, "lease", "--gpus", 0.5, "--time", "1h", "--user", "bob", "--name", "shell")
    lease.shows("or until /bin/bash ends")
    shares = zip(["alice", "bob", "carol"] * 2, [0.5, 1, 0.25, 0.75, 0.5, 1], strict=True)
    specs = [service.submit(f"resources={{gpu: {share}, cpus: 1}}", owner=owner) for owner, share in shares]
    lease.type("echo has-$CUDA_VISIBLE_DEVICES\n")
    lease.shows("has-99")
    assert "lease on gpu:1 until" in service.cli("status").stdout
    service.finish(script)
    lease.type("exit\n")
    assert lease.exit_code() == 0
    changes, asked = defaultdict(list), [1, 0.5, 0.5, 1, 0.25, 0.75, 0.5, 1]
    for run, share in zip([script, "shell", *specs], asked, strict=True):
        for attempt in (each for each in service.finish(run).history if each.workers):
            changes[attempt.workers[0].device] += [(attempt.started_at, share), (attempt.ended_at, -share)]
    assert changes.keys() == {"gpu:0", "gpu:1"}
    for each in map(sorted, changes.values()):
        assert max(sum(share for _, share in each[:n]) for n in range(len(each))) <= 1

    state = json.loads((service.folder / "trained/checkpoint-90/trainer_state.json").read_text())
    curve = service.client.metrics(script)
    for ours, theirs in (("loss", "loss"), ("val_loss", "eval_loss"), ("lr", "learning_rate")):
        logged = {each["step"]: each[theirs] for each in state["log_history"] if theirs in each}
        found = {each["step"]: each[ours] for each in curve if ours in each}
        assert len(logged) > 3
        assert found == pytest.approx(logged, rel=1e-3)  # it prints four digits
    assert service.client.diagnosis(script).headline.startswith("Finished at step 90")
    assert {each.user for each in service.client.usage() if each.gpu_hours} == {"alice", "bob", "carol"}


def test_json_lines_give_a_live_curve_a_time_left_and_a_comparison(service):
    line = '{"step": %d, "total_steps": 50, "loss": %s, "val_loss": %s, "reward": 1}\\n'
    script = f"for n in 1 2 3; do printf '{line}' $n $x.$n $x.$n; sleep 0.1; done"
    first = sh(service, f"x=2; {script}; {UNTIL_TOLD.format('lines')}")
    run = service.until(first, lambda run: run.loss == 2.3)
    assert (run.step, run.last_step) == (3, 50)
    assert 0 < run.seconds_left < 3600
    (service.folder / "lines.go").touch()
    second = ended(service, sh(service, f"x=1; {script}")).id
    ended(service, first)
    rows = service.json("compare", first, second)["rows"]
    assert [(row["runs"], row["score"]) for row in rows] == [([second], 1.3), ([first], 2.3)]
    assert "by step" in service.cli("compare", first, second).stdout


def test_a_script_is_swept_through_no_shell_and_its_code_is_recorded(service):
    source = (
        "import json, sys\n"
        "rate, seed, text = sys.argv[1:]\n"
        "print(json.dumps({'step': 1, 'eval_accuracy': float(rate) + int(seed) / 100, 'text': text}))\n"
    )
    (service.folder / "swept.py").write_text(source)
    options = ("--seeds", 2, "--metric", "eval_accuracy", "--tag", "tried", "--project", "scripts", "--wait")
    command = (sys.executable, "swept.py", "{lr}", "{seed}", "{text}")
    sweep = service.json("sweep", "lr=1e-1,0.5", "text=$HOME; a b", *options, "--", *command)
    assert sweep["best"]["overrides"] == {"lr": 0.5}
    assert [run["score"] for run in sweep["runs"]] == pytest.approx([0.5, 0.51, 0.1, 0.11])
    assert service.client.search(tags=["tried"], project="scripts").total == 4

    best = sweep["best"]["id"]
    assert json.loads(output(service, best)[0])["text"] == "$HOME; a b"
    assert service.client.provenance(best).libraries["pytest"] == pytest.__version__
    (fetched,) = service.client.fetch_code(best, service.folder / "swept")
    assert fetched.read_text() == source
    unrecorded = service.json("run", "--no-code", "--wait", "--", *command[:2], 1, 1, 1)["id"]
    assert "no code was recorded" in service.cli("code", unrecorded, code=2).stderr


def test_endless_and_binary_output_is_capped_and_its_end_is_kept(service):
    run = ended(service, sh(service, "head -c 12M /dev/urandom; yes | head -c 400M; echo; echo the end")).id
    lines = output(service, run)
    assert lines[-1] == "the end"
    assert sum(map(len, lines)) < 10 * 2**20
    assert any("bytes of output are left out" in line for line in lines[-110:])


def test_prepare_train_and_evaluate_are_queued_at_once(service):
    prepare = sh(service, f"{UNTIL_TOLD.format('prepare')}; cp corpus.txt later.txt")
    train = service.json("submit", service.spec, "data.sources=[later.txt]", "--after", prepare)["id"]
    evaluate = sh(service, f"{RAYTRAIN} export {train} later-model; exit 5", "--after", train)
    last = service.json("submit", service.spec, "--after", evaluate)["id"]
    assert service.client.show(train).reason == f"waiting for the end of {prepare}"
    (service.folder / "prepare.go").touch()
    assert service.json("wait", "--all")["waiting"] == 0
    assert (service.folder / "later-model/model.safetensors").exists()
    assert service.client.show(last).reason == f"it waited for run {evaluate}, which failed: exit code 5"


def test_a_lease_is_warned_extended_and_ended_and_what_it_queued_lives_on(service):
    lease = Terminal(service, "lease", "--time", "6s", "--name", "short")
    lease.shows("its time is up in under 3s")
    until = service.client.show("short").until
    assert service.client.extend("short", "4s").until == pytest.approx(until + 4)
    lease.type(f"{RAYTRAIN} run --name inner -- sh -c '{UNTIL_TOLD.format('inner')}'; sleep 100\n")
    lease.shows("it reached its time limit of 10s")
    assert lease.exit_code()
    assert time.time() > until + 3
    assert service.client.show("short").state == "stopped"
    (service.folder / "inner.go").touch()
    assert ended(service, "inner").state == "succeeded"


def test_a_lease_ends_when_it_idles_or_its_terminal_closes_and_ctrl_c_is_its_commands(service):
    service.cli("settings", "--idle-lease", "2s")
    idle = Terminal(service, "lease", "--name", "idle", "--", "sleep", 100)
    idle.shows("its GPU has been idle for 2s")
    assert ended(service, "idle").reason.startswith("its GPU was idle for")
    assert idle.exit_code() == 143
    service.cli("settings", "--idle-lease", "never")

    shell = Terminal(service, "lease", "--name", "closed", "--gpus", 2)
    shell.shows("or until")
    waiting = Terminal(service, "lease", "--name", "second")
    waiting.shows("queued: next in line")
    waiting.type("\x03")
    assert waiting.exit_code() == 130
    assert service.client.show("second").state == "cancelled"
    # One process prints and sleeps, since a shell may lose a Ctrl-C that comes as it starts a program.
    shell.type(f"{sys.executable} -c 'import time; print(6 * 7, 6 * 7); time.sleep(100)'\n")
    shell.shows("42 42")
    shell.type("\x03")
    shell.shows("^C")
    shell.type(f"{DAEMON.format('lease')}\n")
    daemon = process_in(service.folder / "lease.pid")
    shell.close()
    assert ended(service, "closed").state != "running"
    assert not is_alive(daemon)
    shell.exit_code()


def test_a_command_that_is_sent_runs_in_a_copy_and_outlives_the_service(service, tmp_path):
    warm_no_worker(service)
    (tmp_path / "sub").mkdir()
    (script := tmp_path / "sub/job.sh").write_text(
        f"#!/bin/sh\necho from the copy\n{UNTIL_TOLD.format(tmp_path / 's')}\nexit 4"
    )
    script.chmod(0o755)
    folder, service.folder = service.folder, tmp_path
    run = service.json("run", "--anywhere", "--gpus", 1, "--", "sub/job.sh")["id"]
    endless = service.json("run", "--anywhere", "--", "sleep", 100)["id"]
    service.folder = folder
    script.unlink()
    eventually(lambda: "from the copy" in output(service, run))
    begun(service, endless)
    service.cli("down")
    (tmp_path / "s.go").touch()
    service.up("--cpus", 2, "--gpus", 2)
    assert (ended(service, run).exit_code, output(service, run).count("from the copy")) == (4, 1)
    service.cli("down", "--end-commands")
    assert service.json("show", endless)["reason"] == "it was ended, because the service was stopped"
    service.up("--cpus", 2, "--gpus", 2)


def test_a_folder_that_is_gone_by_its_turn_fails_it_with_the_cause(service):
    blocker = service.submit(ENDLESS, "resources={gpu: 0, cpus: 2}")
    service.until(blocker, lambda run: run.state == "running")
    folder, service.folder = service.folder, Path(tempfile.mkdtemp(dir=service.folder))
    run = sh(service, "true")
    gone, service.folder = service.folder, folder
    gone.rmdir()
    service.client.cancel(blocker)
    assert ended(service, run).reason == f"exit code 127: its folder {gone}: No such file or directory"


@pytest.mark.skipif(os.getuid() != 0, reason="acting as other accounts needs root")
def test_each_command_runs_as_its_submitter_and_reaches_neither_the_token_nor_anothers_run(service):
    shared, members = Path(tempfile.mkdtemp(dir="/tmp")), {}
    shared.chmod(0o755)
    # The token is kept by its own mode and the home's, and not by a folder above.
    shutil.copytree(service.home.root, shared / "home", ignore=lambda _, names: set(names) - {"token"})
    for name in ("nobody", "daemon"):
        (folder := shared / name).mkdir()
        token = service.client.add_user(name).tokens[0].value
        own = {
            "HOME": folder,
            "XDG_STATE_HOME": folder,
            "RAYTRAIN_URL": service.client.url,
            "RAYTRAIN_TOKEN": token,
        }
        members[name] = Service(
            folder, env={k: str(v) for k, v in own.items()}, prefix=(*accounts.PREFIX, name)
        )
        members[name].client = Client(service.client.url, token)
        shutil.chown(folder, name)
    tokens = f"{service.home.token_file} {shared}/home/token"
    script = f"id -un; cat {tokens}; {UNTIL_TOLD.format(shared / 'all')}; exit 9"
    runs = {name: sh(member, script, "--gpus", 1) for name, member in members.items()}
    for (name, run), other in zip(runs.items(), reversed(members.values()), strict=True):
        pid = begun(service, run).workers[0].pid
        assert psutil.Process(pid).uids().real == pwd.getpwnam(name).pw_uid
        assert "only they and admins" in other.cli("cancel", run, code=1).stderr
        assert "--may-run-code" in other.cli("run", "--anywhere", "--", "true", code=1).stderr
    (shared / "all.go").touch()
    for name, run in runs.items():
        assert ended(service, run).exit_code == 9
        who, *refusals = output(service, run)
        assert who == name
        assert [line.rpartition(": ")[2] for line in refusals] == ["Permission denied"] * 2
    assert "from that account" in service.cli("retry", runs["nobody"], code=1).stderr
    members["nobody"].cli("retry", runs["nobody"])
    assert ended(service, runs["nobody"]).attempts == 2
    shutil.rmtree(shared)
