"""What `run --anywhere` sends, as the service receives it."""

import tarfile
from pathlib import Path

import pytest

from raytrain import BadInput, Client
from tests.support.folders import git, write
from tests.support.relay import served


@pytest.fixture
def send(home, store, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")

    def send(**options):
        run = Client(f"http://127.0.0.1:{port}", home.token).run(["true"], anywhere=True, **options)
        with tarfile.open(store.runs.spec(run.id)["snapshot"]) as archive:
            return {each.name: each.linkname for each in archive if not each.isdir()}

    with served(home) as port:
        yield send


@pytest.mark.parametrize("is_repository", [True, False])
def test_what_git_ignores_stays_here_and_is_named(send, caplog, is_repository):
    if is_repository:
        git("init")
    write("train.py", ".env", "data/big.bin", "sub/a.log", "sub/keep.log", "top.log")
    write(".gitignore", text=".env\ndata/\n")
    write("sub/.gitignore", text="*.log\n!keep.log\n")
    assert send().keys() == {".gitignore", "train.py", "top.log", "sub/.gitignore", "sub/keep.log"}
    assert caplog.messages == ["Left out what git ignores: .env, data, sub/a.log. `--include PATH` sends it."]


def test_secrets_stay_here_without_any_repository(send, caplog):
    write("train.py", ".env", "conf/prod.env", ".config/token", "server.key")
    assert send().keys() == {"train.py"}
    assert "may hold secrets: .config, .env, server.key, conf/prod.env" in caplog.text


def test_a_file_that_git_tracks_is_sent_and_an_untracked_secret_is_not(send):
    git("init")
    write(".env", ".env.example", "forced.log", ".python-version")
    write(".git/info/exclude", text="*.log")
    git("add", "--force", ".env.example", "forced.log")
    assert send().keys() == {".env.example", "forced.log", ".python-version"}


def test_a_subfolder_obeys_the_ignores_above_it(send, monkeypatch):
    git("init")
    write("src/train.py", "src/private.txt")
    write(".gitignore", text="private.txt")
    monkeypatch.chdir("src")
    assert send().keys() == {"train.py"}


def test_submodules_and_nested_repositories_obey_their_own_ignores(send):
    for name in ("../library", "nested"):
        write(f"{name}/code.py")
        write(f"{name}/.gitignore", text="private.txt")
        git("-C", name, "init")
        git("-C", name, "add", ".")
        git("-C", name, "commit", "-m", "first")
    git("init")
    git("submodule", "add", str(Path("../library").resolve()), "module")
    write("module/private.txt", "nested/private.txt")
    inner = {f"{folder}/{name}" for folder in ("module", "nested") for name in ("code.py", ".gitignore")}
    assert send().keys() == {".gitmodules", *inner}


def test_a_link_goes_without_its_content_unless_it_is_included(send, tmp_path, caplog):
    write("train.py", "../shared/a.txt", "../shared/b.txt")
    Path("data").symlink_to("../shared")
    Path("main.py").symlink_to(Path("train.py").resolve())
    assert send() == {"train.py": "", "main.py": "train.py", "data": str(tmp_path / "shared")}
    assert "outside this folder: data." in caplog.text
    assert send(include=["data"]).keys() == {"train.py", "main.py", "data/a.txt", "data/b.txt"}
    assert send(include=["data/a.txt"]).keys() == {"train.py", "main.py", "data/a.txt"}


def test_include_sends_what_it_names_and_no_more(send):
    write(".env", "data/small.txt", "data/private.txt", "vocab/a/b.txt")
    write(".gitignore", text="data\nvocab\n")
    sent = send(include=[".env", "data/small.txt", "vocab/"])
    assert sent.keys() == {".gitignore", ".env", "data/small.txt", "vocab/a/b.txt"}
    for wrong in ("missing", "../home"):
        with pytest.raises(BadInput, match=f"--include {wrong}"):
            send(include=[wrong])


def test_nothing_is_sent_if_git_cannot_say_what_it_ignores(send, home):
    write("train.py")
    write(".git", text="gitdir: nowhere")
    with pytest.raises(BadInput, match="cannot learn what git ignores"):
        send()
    assert not home.uploads.exists()
