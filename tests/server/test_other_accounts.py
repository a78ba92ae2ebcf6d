"""No other account of the machine, or of a share, can read what a home or its archive holds."""

import stat

import pytest

from raytrain.archive.restoring import connect
from raytrain.data.loading.supply import CopyingSupply
from raytrain.errors import BadInput
from raytrain.home import Home
from tests.release.stored import RELEASES, unpacked
from tests.support.homes import finish


def readable_by_others(folder):
    """The files under it, if it is open itself, that another account could read."""
    if not folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        return []
    found = []
    for path in folder.iterdir():
        if path.is_dir():
            found += readable_by_others(path)
        elif path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            found.append(path.name)
    return sorted(found)


def test_a_folder_that_was_made_for_the_home_is_closed(tmp_path):
    (tmp_path / "made").mkdir(mode=0o755)
    (tmp_path / "made" / "store.db").touch(mode=0o644)
    Home(tmp_path / "made").create()
    assert readable_by_others(tmp_path / "made") == []


def test_a_folder_that_all_accounts_share_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    with pytest.raises(BadInput, match="Set RAYTRAIN_HOME to a folder of its own"):
        Home(tmp_path / "shared").create()
    assert stat.S_IMODE((tmp_path / "shared").stat().st_mode) == 0o1777
    assert list((tmp_path / "shared").iterdir()) == []


def test_an_archive_shows_only_that_it_is_one(home, store, submit, send, archive, as_user):
    as_user("alice")
    finish(home, store, submit())
    send()
    assert list(archive.glob("runs/*/checkpoints/*/model.safetensors"))
    assert readable_by_others(archive) == ["raytrain-archive.json", "raytrain-lease.json"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_an_older_releases_archive_is_closed_once(release, tmp_path):
    stored = unpacked(release, tmp_path)
    home = Home(stored / "home")
    home.create()
    assert "model.safetensors" in readable_by_others(stored / "archive")
    connect(home, str(stored / "archive"))
    assert readable_by_others(stored / "archive") == ["raytrain-archive.json", "raytrain-lease.json"]
    (stored / "archive" / "runs").chmod(0o750)
    connect(home, str(stored / "archive"))
    assert "model.safetensors" in readable_by_others(stored / "archive")


def test_a_nodes_copies_of_shards_are_closed(tmp_path):
    (tmp_path / "shards").mkdir(mode=0o755)
    (tmp_path / "shards" / "tokens.arrow").touch(mode=0o644)
    CopyingSupply(None, tmp_path / "shards", print, 10**9)
    assert readable_by_others(tmp_path / "shards") == []
