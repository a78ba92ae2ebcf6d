"""What is recorded of a command's folder, and what never is."""

import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from raytrain.client.folders.code_record import record_code
from raytrain.keeper.libraries import libraries_of
from raytrain.keeper.subreaper import Program
from raytrain.types.commands import CodeFiles
from tests.support.folders import commit_all, git, write


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")


def recorded(*arguments):
    record = record_code(arguments or ["python", "train.py"], Path.cwd())
    return record, CodeFiles.unpack(record.packed)


def test_the_commit_and_the_diff_give_the_working_tree_again(tmp_path):
    write("train.py", "conf/a b.yaml", "gone.py", "prompts.txt", text="old\n")
    commit = commit_all()
    assert recorded()[0].is_dirty is False
    write("train.py", "conf/a b.yaml", "prompts.txt", "staged.py", text="new\n")
    git("add", "staged.py")
    Path("gone.py").unlink()
    git("config", "diff.noprefix", "true")

    record, code = recorded()
    assert (record.commit, record.is_dirty) == (commit, True)
    assert code.files == dict.fromkeys(["conf/a b.yaml", "staged.py", "train.py"], b"new\n")
    git("clone", ".", "../clone")
    subprocess.run(["git", "apply"], cwd="../clone", input=b"".join(code.diffs.values()), check=True)
    assert (tmp_path / "clone/prompts.txt").read_text() == "new\n"
    assert not (tmp_path / "clone/gone.py").exists()


@pytest.mark.parametrize("is_repository", [True, False])
def test_no_secret_is_recorded_even_if_the_script_uses_it(is_repository):
    secrets = (".env", "secrets.yaml", ".hidden/a.py", "credentials/b.py", "server.key")
    write(".gitignore", text="keys.py\n")
    write("train.py", text="import keys, linked, helper, credentials.b, nested.own\n")
    write(*secrets, text="before")
    if is_repository:
        commit_all()
    write(*secrets, "keys.py", "unused.py", "../outside.py", "nested/own.py", text="HUNTER2")
    write("helper.py")
    Path("linked.py").symlink_to("../outside.py")
    git("init", "nested")
    write("nested/.git/info/exclude", text="own.py")

    record, code = recorded("python", "train.py", "--config=secrets.yaml", ".hidden/a.py", "../outside.py")
    assert code.files.keys() == {"train.py", "helper.py"}
    assert code.diffs == {}
    assert "Left out what git ignores: keys.py, nested/own.py." in record.notes


def test_of_the_rest_of_a_repository_only_what_the_script_imports_is_recorded(monkeypatch):
    write("mine/train.py", text="from lib import used\n")
    write("lib/used.py", "other/plans.py")
    commit_all()
    write("lib/used.py", "other/plans.py", text="changed")
    monkeypatch.chdir("mine")
    record, code = recorded()
    assert code.files.keys() == {"mine/train.py", "lib/used.py"}
    assert code.diffs.keys() == {"lib/used.py"}
    assert record.notes == ["Left out changes outside the command's folder: other/plans.py."]


def test_a_repository_that_tracks_nothing_of_the_folder_is_not_its_project(monkeypatch):
    write("diary.py")
    commit_all()
    write("work/train.py")
    monkeypatch.chdir("work")
    record, code = recorded()
    assert record.commit is None
    assert code.files.keys() == {"train.py"}


@pytest.mark.parametrize(
    "command", [["python", "-m", "pkg.main"], ["sh", "go.sh"], ["sh", "-c", "python pkg/main.py"]]
)
def test_the_hash_follows_the_script_and_its_imports_and_nothing_else(command):
    write("go.sh", text="python -m pkg.main\n")
    write("pkg/main.py", text="from .inner import x\n")
    write("pkg/__init__.py", "pkg/inner.py", "plot.py")
    commit_all()
    before = recorded(*command)[0].script_hash
    write("plot.py", text="edited")
    assert recorded(*command)[0].script_hash == before
    write("pkg/inner.py", text="edited")
    assert recorded(*command)[0].script_hash != before


def test_a_large_project_is_cut_down_to_what_the_command_uses():
    write("train.py")
    for name in "abc":
        write(f"{name}.json", text=random.Random(name).randbytes(500_000).hex())
    commit_all()
    record, code = recorded()
    assert code.files.keys() == {"train.py"}
    assert "too large" in record.notes[0]


def test_nothing_is_recorded_if_git_cannot_say_what_it_ignores():
    write("train.py")
    write(".git", text="gitdir: nowhere")
    record, code = recorded()
    assert code.files == {}
    assert record.notes[0].startswith("No code was recorded")


@pytest.mark.parametrize("is_behind_a_shell", [False, True])
def test_the_libraries_are_those_of_the_commands_own_python(tmp_path, is_behind_a_shell):
    (tmp_path / "site/My_Lib-1.2+cpu.dist-info").mkdir(parents=True)
    (tmp_path / "site/torch-0.1.dist-info").mkdir()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", "input()"]
    program = Program(command, ".", environment, None)
    if is_behind_a_shell:
        program = Program(["sh", "-c", '"$@"; :', "sh", *command], ".", dict(os.environ), None)
    with subprocess.Popen(program.command, env=environment, stdin=subprocess.PIPE) as process:
        libraries = libraries_of(program, process.pid, threading.Event())
        process.communicate(b"\n")
    assert libraries["my-lib"] == "1.2+cpu"
    assert libraries["torch"] == "0.1"
    assert libraries["python"] == sys.version.split()[0]
