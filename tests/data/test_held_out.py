"""Held out means held out: files, documents and copies."""

import csv
import json
import shutil
import struct
import unicodedata
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain.control.specs import scoring_keys
from raytrain.data.selection import survey
from raytrain.data.sources.held_out_files import check_something_is_left
from raytrain.errors import DataError, SpecError
from tests.support.local_cache import LocalCache
from tests.support.samples import chats, numbered, tiny_spec, write_records, write_texts
from tests.support.sides import counts_of, sides_of


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    write_texts(tmp_path / "data/train.jsonl", numbered(40))
    return tmp_path / "data"


@pytest.mark.parametrize("key", ["data.validation", "data.test", "eval.tasks"])
@pytest.mark.parametrize("source", ["", "*.jsonl"])
def test_a_file_that_is_scored_is_left_out_of_a_source_that_covers_it(cache, folder, key, source):
    held = write_texts(folder / "held.jsonl", numbered(10, first=100))
    pinned = cache.build(tiny_spec(folder / source, overrides=["data.validation=0", f"{key}=[{held}]"]))
    assert sides_of(cache, pinned).trained == numbered(40)
    assert pinned.notes == [f"{folder / source}: left out held.jsonl, which {key} names"]


def test_a_link_and_a_copy_count_as_the_file_and_a_task_may_have_other_fields(cache, folder, tmp_path):
    task = write_records(tmp_path / "quiz.jsonl", [{"query": "a b", "choices": ["c", "d"], "gold": 0}])
    (folder / "link.jsonl").symlink_to(task)
    shutil.copy(task, folder / "copy.jsonl")
    pinned = cache.build(tiny_spec(folder, overrides=["data.validation=0", f"eval.tasks=[{task}]"]))
    assert sides_of(cache, pinned).trained == numbered(40)


def test_a_source_with_nothing_left_is_refused(cache, folder):
    spec = tiny_spec(folder / "train.jsonl", overrides=[f"data.validation=[{folder}]"])
    with pytest.raises(SpecError, match=r"data\.validation names all of it too"):
        check_something_is_left(spec)
    with pytest.raises(DataError, match="nothing is left to train on"):
        cache.pin(spec)
    with pytest.raises(SpecError, match="nothing is left to train on"):
        check_something_is_left(tiny_spec({"hub": "a/b"}, overrides=["data.test=[{hub: a/b, split: train}]"]))


def test_a_validation_document_is_left_out_of_every_source_and_counted(cache, tmp_path):
    texts = numbered(30)
    held = write_texts(tmp_path / "held.jsonl", texts[:5])
    resaved = [unicodedata.normalize("NFD", text).replace(" ", "  ") for text in texts[:3]]
    records = write_texts(tmp_path / "a.jsonl", [*texts, *resaved])
    (tmp_path / "b.txt").write_text("\n".join(texts[3:]))
    pinned = cache.build(tiny_spec(records, tmp_path / "b.txt", overrides=[f"data.validation=[{held}]"]))
    sides = sides_of(cache, pinned)
    assert sides.trained == [*texts[5:], "\n".join(texts[5:])]
    assert sides.validation == texts[:5]
    assert [counts["overlapping"] for counts in counts_of(cache, pinned)] == [8, 1]


def test_an_excerpt_of_a_long_text_is_cut_out_of_it_but_a_shared_template_stays(cache, tmp_path):
    lines = numbered(3000)
    (tmp_path / "all.txt").write_text("\n".join(lines))
    (tmp_path / "excerpt.txt").write_text("\n".join(["A heading of its own", *lines[500:900]]))
    pinned = cache.build(
        tiny_spec(tmp_path / "all.txt", overrides=[f"data.validation=[{tmp_path}/excerpt.txt]"])
    )
    assert sides_of(cache, pinned).trained == ["\n".join(lines[:500] + lines[900:])]

    texts = [f"{'Answer the question that follows with care. ' * 9}\n{line}" for line in lines[:20]]
    held = write_texts(tmp_path / "held.jsonl", texts[:4])
    pinned = cache.build(
        tiny_spec(write_texts(tmp_path / "a.jsonl", texts[4:]), overrides=[f"data.validation=[{held}]"])
    )
    assert sides_of(cache, pinned).trained == texts[4:]


def write_any(path, texts, kind):
    if kind == "jsonl":
        return write_texts(path.with_suffix(".jsonl"), texts)
    if kind == "csv":
        with path.with_suffix(".csv").open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([["text"], *([text] for text in texts)])
        return None
    return path.with_suffix(".txt").write_text("\r\n".join(texts), encoding="utf-8")


_FILES = st.tuples(
    st.sampled_from(["jsonl", "csv", "txt"]), st.lists(st.integers(0, 59), min_size=15, max_size=80)
)


@settings(max_examples=40)
@given(
    sources=st.lists(st.lists(_FILES, min_size=1, max_size=3), min_size=1, max_size=3),
    validation=st.sampled_from([0.02, 0.1, 0.3]) | st.lists(st.integers(0, 59), min_size=1, max_size=9),
    test=st.sampled_from([0, 0.1]),
    surveyed=st.sampled_from([0, 1500, 10**6]),
    deduplicate=st.sampled_from(["none", "exact"]),
)
def test_no_held_out_document_is_trained_on(
    tmp_path_factory, sources, validation, test, surveyed, deduplicate
):
    """Small sources are surveyed and large ones draw, and a mixture may have both."""
    folder = tmp_path_factory.mktemp("copies")
    texts = numbered(60)
    listed = []
    for number, files in enumerate(sources):
        (folder / str(number)).mkdir()
        for index, (kind, picks) in enumerate(files):
            own = numbered(6, first=1000 + 100 * number + 10 * index)
            write_any(folder / f"{number}/{index}", [*(texts[pick] for pick in picks), *own], kind)
        listed.append({"path": str(folder / str(number)), "documents": "line", "deduplicate": deduplicate})
    if isinstance(validation, list):
        validation = f"[{write_texts(folder / 'held.jsonl', [texts[pick] for pick in validation])}]"
    cache = LocalCache(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(survey, "MAX_SOURCE_LENGTH", surveyed)
        pinned = cache.build(
            tiny_spec(*listed, overrides=[f"data.validation={validation}", f"data.test={test}"])
        )
    sides = sides_of(cache, pinned)
    assert not set(sides.trained) & {*sides.validation, *sides.test}
    if isinstance(validation, float):
        assert not set(sides.validation) & set(sides.test)
    everything = {texts[pick] for files in sources for _, picks in files for pick in picks}
    assert everything <= {*sides.trained, *sides.validation, *sides.test}


@pytest.mark.parametrize("surveyed", [0, 10**6])
def test_the_share_is_near_what_was_asked_and_the_same_in_any_order(tmp_path, monkeypatch, surveyed):
    monkeypatch.setattr(survey, "MAX_SOURCE_LENGTH", surveyed)
    cache = LocalCache(tmp_path)
    found = []
    for name, texts in (("a", numbered(4000)), ("b", numbered(4000)[::-1])):
        path = write_texts(tmp_path / f"{name}.jsonl", texts)
        sides = sides_of(
            cache, cache.build(tiny_spec(path, overrides=["data.validation=0.1", "data.test=0.05"]))
        )
        found.append((set(sides.validation), set(sides.test)))
    assert found[0] == found[1]
    assert [len(each) for each in found[0]] == pytest.approx([400, 200], rel=0.02 if surveyed else 0.2)


@pytest.mark.parametrize("documents", ["line", "file"])
def test_a_few_texts_with_many_copies_give_up_one_with_all_its_copies(cache, tmp_path, documents):
    texts = numbered(12)
    (tmp_path / "a.txt").write_text("\n".join(texts[number * number % 101 % 12] for number in range(720)))
    source = {"path": str(tmp_path / "a.txt"), "documents": documents}
    sides = sides_of(cache, cache.build(tiny_spec(source, overrides=["data.validation=0.1"])))
    held = {text.strip() for text in sides.validation}
    assert held
    assert held < set(texts)
    assert not [text for text in held if text in "".join(sides.trained)]


def test_a_corpus_that_cannot_spare_a_text_trains_on_all_and_says_so(cache, tmp_path):
    pinned = cache.build(tiny_spec(write_texts(tmp_path / "a.jsonl", numbered(3) * 200)))
    assert Counter(sides_of(cache, pinned).trained) == dict.fromkeys(numbered(3), 200)
    assert cache.warnings == [
        "the data is too short or too repetitive to hold any out, so there is no validation loss"
    ]


def test_a_long_passage_has_the_same_stripes_wherever_it_stands(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SOURCE_LENGTH", 0)
    passage = " ".join(f"w{number}" for number in range(60_000))
    path = write_texts(
        tmp_path / "a.jsonl", [passage, f"Another start. {passage}", f"A third. {passage} And an end."]
    )
    sides = sides_of(cache, cache.build(tiny_spec(path, overrides=["data.validation=0.1"])))
    held = {word for text in sides.validation for word in text.split() if word.startswith("w")}
    assert 3000 < len(held) < 9000
    assert not held & {word for text in sides.trained for word in text.split()}
    assert len(sides.trained) == 3


def test_copies_of_a_chat_fall_on_one_side(cache, tmp_path):
    path = write_records(
        tmp_path / "a.jsonl", [{"prompt": text, "completion": " Yes."} for text in numbered(30)] * 9
    )
    sides = sides_of(
        cache, cache.build(tiny_spec(path, overrides=["data.validation=0.2", "train.seq_len=128"]))
    )
    held = {text for text in numbered(30) if text in "".join(sides.validation)}
    assert len(held) == 6
    assert not [text for text in held if text in "".join(sides.trained)]


def test_a_validation_chat_is_left_out_of_training_in_another_form(cache, tmp_path):
    records = chats(40)
    shared = [
        {"conversations": [{"from": m["role"], "value": m["content"]} for m in r["messages"]]}
        for r in records[:7]
    ]
    held = write_records(tmp_path / "held.jsonl", shared)
    spec = tiny_spec(
        write_records(tmp_path / "a.jsonl", records),
        overrides=[f"data.validation=[{held}]", "train.seq_len=256"],
    )
    (counts,) = counts_of(cache, cache.build(spec))
    assert (counts["trained"], counts["overlapping"]) == (33, 7)


@pytest.mark.parametrize("kind", ["megatron", "datatrove"])
def test_copies_in_tokenized_data_fall_on_one_side(cache, tmp_path, kind):
    documents = [[*text.encode(), 256] for text in numbered(20) * 30]
    lengths = list(map(len, documents))
    ends = np.cumsum(lengths)
    path = tmp_path / ("a.bin" if kind == "megatron" else "a.ds")
    path.write_bytes(np.concatenate(documents).astype("<u2").tobytes())
    if kind == "megatron":
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), 0)
        arrays = np.array(lengths, "<i4").tobytes() + (2 * (ends - lengths)).astype("<i8").tobytes()
        (tmp_path / "a.idx").write_bytes(header + arrays)
    else:
        (tmp_path / "a.ds.index").write_bytes(ends.astype("<u8").tobytes())
    sides = sides_of(cache, cache.build(tiny_spec(path, overrides=["data.validation=0.1"])))
    assert Counter(sides.trained + sides.validation) == dict.fromkeys(numbered(20), 30)
    assert len(set(sides.validation)) == 2
    assert not set(sides.validation) & set(sides.trained)


def test_runs_of_two_preparations_compare_only_where_they_score_the_same_text(cache, folder, tmp_path):
    held = tmp_path / "held.jsonl"
    held.write_text(json.dumps({"text": "Some other text."}))
    for validation, are_the_same in (("0.1", False), (f"[{held}]", True)):
        keys = []
        for preparation in (2, None):
            spec = tiny_spec(folder, overrides=[f"data.validation={validation}"])
            for source in (*spec.data.sources, *spec.data.validation_sources):
                source.preparation = preparation
            pinned = cache.pin(spec)
            keys.append(scoring_keys(pinned.spec, pinned.plan)[0])
        assert (keys[0] == keys[1]) == are_the_same
