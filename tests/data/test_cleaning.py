"""De-duplication, bounds on length and decontamination."""

import numpy as np
import pytest

from raytrain.control.specs import scoring_keys
from raytrain.data.cache.index import shard_path
from raytrain.data.loading.plans import needs_to_finish
from raytrain.data.preview import preview
from raytrain.data.selection.contamination import ItemIndex
from raytrain.errors import DataError, SpecError
from raytrain.evaluation.reading import item_texts
from tests.support.local_cache import LocalCache
from tests.support.samples import essays, numbered, tiny_spec, write_megatron, write_records, write_texts
from tests.support.sides import counts_of, sides_of


def spec_of(path, *overrides, **keys):
    return tiny_spec({"path": str(path), **keys}, overrides=["data.validation=0", *overrides])


def edited(text):
    words = text.split()
    return " ".join([*words[:50], "changed", *words[51:]]).upper()


def test_exact_keeps_the_first_of_each_text_over_all_files(cache, tmp_path):
    texts = essays(30)
    (tmp_path / "d").mkdir()
    write_texts(tmp_path / "d/a.jsonl", [*texts[:20], texts[0], edited(texts[1])])
    write_texts(tmp_path / "d/b.jsonl", texts[10:])
    pinned = cache.build(spec_of(tmp_path / "d", deduplicate="exact"))
    assert sides_of(cache, pinned).trained == [*texts[:20], edited(texts[1]), *texts[20:]]
    (counts,) = counts_of(cache, pinned)
    assert (counts["read"], counts["trained"], counts["duplicates"]) == (42, 31, 11)


def test_near_also_drops_edited_copies_and_keeps_texts_that_share_a_part(cache, tmp_path):
    texts = essays(40)
    half_new = [f"{text[:200]} {other}" for text, other in zip(texts, essays(10, seed=1), strict=False)]
    path = write_texts(tmp_path / "a.jsonl", [*texts, *map(edited, texts), *half_new, "!!", "!!", "??"])
    assert sides_of(cache, cache.build(spec_of(path, deduplicate="near"))).trained == [
        *texts,
        *half_new,
        "!!",
        "??",
    ]


def test_near_leaves_out_the_edited_copy_of_a_held_out_text_even_if_it_comes_first(cache, tmp_path):
    texts = essays(60)
    path = write_texts(tmp_path / "a.jsonl", [*texts, *map(edited, texts)])
    sides = sides_of(cache, cache.build(spec_of(path, "data.validation=0.2", deduplicate="near")))
    assert len(sides.validation) > 20
    assert not {text.lower()[:40] for text in sides.validation} & {
        text.lower()[:40] for text in sides.trained
    }


def test_bounds_count_characters_and_hold_for_a_document_of_many_pieces(cache, tmp_path):
    texts = ["é" * 9, "é" * 10, "long " * 19_999 + "words", "long " * 20_001]
    pinned = cache.build(spec_of(write_texts(tmp_path / "a.jsonl", texts), min_chars=10, max_chars="100k"))
    assert sides_of(cache, pinned).trained == texts[1:3]
    (counts,) = counts_of(cache, pinned)
    assert (counts["too_short"], counts["too_long"]) == (1, 1)


def test_decontamination_drops_what_quotes_an_item_however_it_is_written(cache, tmp_path):
    long, short, clean = essays(1)[0], "Which gas do green plants give off", essays(20, seed=1)
    items = [
        {"query": f"Question: {long}?\nAnswer:", "choices": ["yes", "no"], "gold": 0},
        {"query": f"Question: {short}?\nAnswer:", "choices": ["oxygen", "neon"], "gold": 0},
        {"query": "山上有一只", "choices": ["猫", "鱼"], "gold": 0},
    ]
    task = write_records(tmp_path / "quiz.jsonl", items)
    words = long.split()
    quoting = [
        f"See: {', '.join(words[30:43]).upper()}!",
        f"Quiz 3.\n{short.lower()}? Who knows.",
        "听说山上有一只猫。",
    ]
    near_misses = [" ".join(words[30:42]), "Which gas do green plants need", "山上有一只狗。"]
    path = write_texts(tmp_path / "a.jsonl", [*quoting, *near_misses, *clean])
    for spec in (
        spec_of(path, decontaminate=str(task)),
        spec_of(path, f"eval.tasks=[{task}]", decontaminate=True),
    ):
        pinned = cache.build(spec)
        assert sides_of(cache, pinned).trained == [*near_misses, *clean]
        assert counts_of(cache, pinned)[0]["contaminated"] == 3


def test_records_that_cannot_be_scored_can_still_be_kept_out(cache, tmp_path):
    texts = essays(9)
    task = write_records(tmp_path / "sums.jsonl", [{"problem": texts[0], "working": "2 + 2"}])
    pinned = cache.build(spec_of(write_texts(tmp_path / "a.jsonl", texts), decontaminate=[str(task)]))
    assert sides_of(cache, pinned).trained == texts[1:]


def test_a_tasks_instructions_are_no_item():
    instructions = essays(1, words=20)[0]
    questions = essays(30, words=15, seed=1)
    index = ItemIndex([(f"{instructions} {question}", " yes") for question in questions * 2])
    assert index.items_in([instructions]) == set()
    assert index.items_in(["other words", questions[3]]) == {3, 33}


def test_a_task_that_changes_before_the_build_fails_it(cache, tmp_path):
    task = write_texts(tmp_path / "task.jsonl", essays(2))
    pinned = cache.pin(spec_of(write_texts(tmp_path / "a.jsonl", essays(9)), decontaminate=str(task)))
    write_texts(task, essays(3))
    with pytest.raises(DataError, match="the task task changed"):
        cache.wait_for(needs_to_finish(pinned.spec, pinned.plan))


@pytest.mark.usefixtures("small_shards")
def test_each_cleaning_has_its_own_entry_and_all_are_scored_on_the_same_text(cache, tmp_path):
    path = write_texts(tmp_path / "a.jsonl", [*essays(150, words=30), *numbered(300)] * 2)
    task = write_texts(tmp_path / "task.jsonl", essays(20, words=30))
    common = "data.validation=0.1", "data.validation_bytes=3000", "data.tokenizer={train: 300}"
    keys = [{}, {"deduplicate": "exact"}, {"deduplicate": "near"}, {"min_chars": 60}, {"max_chars": 60}]
    runs = [cache.build(spec_of(path, *common, **each)) for each in (*keys, {"decontaminate": str(task)})]
    assert len({run.plan.sources[0].key for run in runs}) == 6
    assert len({(run.plan.tokenizer, *scoring_keys(run.spec, run.plan)) for run in runs}) == 1
    assert len({cache.loader(run).validation()[0].sequences.tobytes() for run in runs}) == 1
    assert (
        cache.pin(spec_of(path, *common, deduplicate=False)).plan.sources[0].key
        == runs[0].plan.sources[0].key
    )


@pytest.mark.usefixtures("small_shards")
def test_a_build_that_goes_on_or_is_repaired_drops_the_same_duplicates(cache, tmp_path):
    (tmp_path / "d").mkdir()
    for number in range(3):
        write_texts(tmp_path / f"d/{number}.jsonl", numbered(600, first=200 * number))
    spec = spec_of(tmp_path / "d", deduplicate="exact", shuffle_window=2000)
    cache.build(spec, to_the_end=False)
    cache.stop()
    assert not cache.index.summaries()[0].complete
    restarted = LocalCache(tmp_path)
    pinned = restarted.build(spec)
    key = pinned.plan.sources[0].key
    last = len(restarted.layout(key).shards) - 1
    shard_path(cache.root, key, last).unlink()
    restarted.repair(key, last)
    assert sides_of(restarted, pinned).trained == numbered(1000)


def test_preview_counts_what_is_left_out(tmp_path):
    path = write_texts(tmp_path / "a.jsonl", [*numbered(20), *numbered(5), "Hi"])
    (source,) = preview(spec_of(path, deduplicate="exact", min_chars=3), item_texts, 100).sources
    assert len(source.documents) == 20
    assert {fate: count for fate, count in source.counts.items() if count} == {
        "read": 26,
        "trained": 20,
        "duplicates": 5,
        "too_short": 1,
    }


def test_what_cannot_be_cleaned_is_refused(cache, tmp_path):
    path = write_texts(tmp_path / "a.jsonl", numbered(20))
    with pytest.raises(DataError, match=r"too little is left.*20 as too short"):
        cache.build(spec_of(path, min_chars=500))
    with pytest.raises(SpecError, match="only what is trained on is cleaned"):
        spec_of(path, "data.validation=[{path: b, deduplicate: exact}]")
    with pytest.raises(SpecError, match="the tasks of the eval section"):
        spec_of(path, decontaminate=True)
    with pytest.raises(DataError, match="its only cleaning is"):
        cache.pin(spec_of(write_megatron(tmp_path / "ids", np.arange(99), "<u2", 8), deduplicate="near"))
