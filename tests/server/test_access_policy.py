"""What a member's spec can reach."""

import hashlib
import json

import pytest

from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.tokenizers.store import load_pretrained
from raytrain.errors import DataError
from raytrain.spec import load_spec
from raytrain.spec.overrides import parse_override, with_override
from tests.support.homes import finish
from tests.support.local_cache import LocalCache
from tests.support.samples import tiny_values, write_corpus, write_megatron


@pytest.fixture
def places(tmp_path, api, home):
    allowed, private = tmp_path / "data", tmp_path / "data-private"
    for folder in (allowed / "plain", allowed / "mixed", allowed / "deep", allowed / "model", private):
        folder.mkdir(parents=True)
        write_corpus(folder / "text.txt", 5)
    (private / "hidden-name.txt").write_text("private")
    (allowed / "link.txt").symlink_to(private / "text.txt")
    (allowed / "inner.txt").symlink_to(allowed / "plain/text.txt")
    (allowed / "mixed/more.txt").symlink_to(private / "text.txt")
    (allowed / "deep/folder").symlink_to(private)
    (allowed / "model/config.json").symlink_to(private / "text.txt")
    write_megatron(private / "ids", list(range(100)), "<u2", 8)
    (allowed / "ids.bin").write_bytes((private / "ids.bin").read_bytes())
    (allowed / "ids.idx").symlink_to(private / "ids.idx")
    api.patch(
        "/settings", json={"allowed": [str(allowed), "s3://corpora/open", "hub:lab/*", "hub:pinned/x@*"]}
    )
    return {"allowed": allowed, "private": private, "home": home.root}


def with_change(places, change):
    return with_override(tiny_values(places["allowed"] / "plain"), *parse_override(change.format(**places)))


@pytest.mark.parametrize(
    "change",
    [
        *(
            f"data.sources.0={path}"
            for path in (
                *(
                    "{private}/text.txt",
                    "{private}/absent.txt",
                    "{allowed}/../data-private/text.txt",
                    "text.txt",
                ),
                *(
                    "{allowed}/link.txt",
                    "{allowed}/mixed",
                    "{allowed}/deep",
                    "{allowed}/deep/*/*.txt",
                    "{allowed}/ids",
                ),
                *("{allowed}/**/hidden*", "{allowed}*/text.txt", "{home}/token", "{home}/uploads/files"),
                *(
                    "s3://corpora/opened/x",
                    "s3://corpora/open/../closed",
                    "s3://other/x",
                    "http://127.0.0.1:1/x",
                ),
            )
        ),
        "data.validation=[{private}/text.txt]",
        "data.test=[{private}/text.txt]",
        "data.sources.0={{hub: other/stories}}",
        "data.sources.0={{hub: lab/stories, revision: refs/pr/1}}",
        "data.sources.0={{hub: lab/../other}}",
        *(
            f"data.tokenizer={name}"
            for name in ("{private}", "{allowed}/model", "other/x", "token", "stored:abc")
        ),
        *(
            f"model={{{{from: '{name}'}}}}"
            for name in ("{private}", "{allowed}/model", "other/x", "lab/x@pr", "stored:abc")
        ),
        "stop.file={private}/text.txt",
        "logging.tensorboard={allowed}",
        "logging.wandb={{}}",
    ],
)
def test_it_is_refused_wherever_a_spec_is_taken(places, as_user, change):
    ann, spec = as_user("ann"), with_change(places, change)
    for route in ("/runs", "/plan", "/cache/builds"):
        error = ann.post(route, json={"spec": spec}).json().get("error", "")
        assert "Members may use" in error or "no password and no options" in error, route
        assert "hidden-name" not in error and "no such" not in error


@pytest.mark.parametrize(
    "change",
    [
        *(
            f"data.sources.0={path}"
            for path in ("{allowed}/inner.txt", "{allowed}/pl*/*.txt", "s3://corpora/open/x")
        ),
        "data.sources.0={{hub: lab/stories}}",
        "data.sources.0={{hub: pinned/x, revision: v2}}",
        "data.tokenizer=lab/tokenizer",
        "stop.file={allowed}/stop",
        "logging.tensorboard=true",
    ],
)
def test_what_the_admin_allows_is_taken(places, as_user, change):
    assert as_user("ann").post("/runs", json={"spec": with_change(places, change)}).status_code == 201


def test_the_home_stays_closed_inside_an_allowed_folder(api, home, as_user):
    api.patch("/settings", json={"allowed": ["/"]})
    assert (
        "Members" in as_user("ann").post("/runs", json={"spec": tiny_values(home.token_file)}).json()["error"]
    )


def test_a_link_that_is_made_after_the_submit_is_not_followed(places, tmp_path):
    spec, confinement = (
        load_spec(tiny_values(places["allowed"] / "plain")).spec,
        AccessPolicy([str(places["allowed"])], [], places["home"]),
    )
    (places["allowed"] / "plain/late.txt").symlink_to(places["private"] / "text.txt")
    with pytest.raises(DataError, match="leads outside"):
        LocalCache(tmp_path).cache.pin(spec, access=confinement)


def test_uploads_and_runs_are_their_owners_alone(home, store, as_user, upload):
    ann, ben, digest = as_user("ann"), as_user("ben"), hashlib.sha256(b"some text").hexdigest()
    spec = tiny_values(upload(ann, {"a/b.txt": b"some text"}))
    run = finish(home, store, ann.post("/runs", json={"spec": spec}).json()["id"])
    assert "Members may use" in ben.post("/runs", json={"spec": spec}).json()["error"]
    assert [each.post("/uploads/missing", json={"sizes": {digest: 9}}).json() for each in (ann, ben)] == [
        [],
        [digest],
    ]
    assert ben.post("/uploads/bundles", json={"files": {"b.txt": digest}}).status_code == 400
    for change in ({"model": {"from": run}}, {"checkpoint": {"from": run}}):
        assert "belongs to ann" in ben.post("/runs", json={"spec": spec | change}).json()["error"]


@pytest.mark.parametrize(
    "names", [["../x"], ["/etc/x"], ["a//b"], ["."], ["a\0b"], ["a", "a/b"], ["x" * 300]]
)
def test_a_bundle_takes_only_plain_names(as_user, names):
    ann = as_user("ann")
    digest = ann.post("/uploads", content=b"text").json()["sha256"]
    assert ann.post("/uploads/bundles", json={"files": dict.fromkeys(names, digest)}).status_code == 400


def test_an_upload_past_the_storage_limit_is_refused_and_leaves_nothing(api, home, as_user):
    ann = as_user("ann")
    api.patch("/users/ann", json={"max_storage_bytes": 1000})
    assert [ann.post("/uploads", content=text * 600).status_code for text in (b"a", b"b")] == [201, 400]
    assert len(list(home.uploads.iterdir())) == 1 and not list(home.scratch.iterdir())


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_a_tokenizers_settings_cannot_name_another_file(tmp_path, file):
    (tmp_path / "private.txt").write_text("[UNK]\nprivateword\n")
    (folder := tmp_path / "tokenizer").mkdir()
    (folder / "vocab.txt").write_text("[UNK]\n[SEP]\n" + "\n".join("abcdefgh"))
    naming = dict.fromkeys(("vocab_file", "vocab"), str(tmp_path / "private.txt"))
    for name in {"tokenizer_config.json", file}:
        (folder / name).write_text(
            json.dumps({"tokenizer_class": "BertTokenizer"} | (naming if name == file else {}))
        )
    definition = load_pretrained(str(folder)).definition
    assert '"h"' in definition and "privateword" not in definition


def test_secrets_stay_out_of_the_store(api, home, values):
    api.patch("/settings", json={"webhook": "https://hooks.example.org/T0/verysecret"})
    with_password = tiny_values("s3://key:verysecret@bucket/x")
    assert "verysecret" not in api.post("/runs", json={"spec": with_password}).text
    run = api.post(
        "/runs", json={"spec": values | {"publish": {"repo": "a/b"}}, "hub_token": "verysecret"}
    ).json()
    assert (
        run["publishing"] == "to be published as a/b, in private"
        and next(home.root.glob("secrets/hub-*")).stat().st_mode & 0o077 == 0
    )
    assert not any(b"verysecret" in path.read_bytes() for path in home.root.glob("store.db*"))
