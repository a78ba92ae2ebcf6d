"""Training sees the ids of inference, and no character is lost in silence."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from raytrain.data.cache.index import shard_path
from raytrain.data.cache.shards import map_shard
from raytrain.data.preview import preview
from raytrain.data.selection.version2 import PositionalHoldout
from raytrain.data.sources import pieces
from raytrain.data.tokenizers.store import load_pretrained
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError
from raytrain.evaluation.reading import item_texts
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET
from tests.support.local_cache import LocalCache
from tests.support.previews import seen_in
from tests.support.samples import documents, tiny_spec, write_records

RANDOM = random.Random(0)
DIGITS, UNSPACED = (
    "".join(RANDOM.choices("0123456789", k=9000)),
    "".join(RANDOM.choices("漢字かな。", k=9000)),
)
PROSE = "\n".join(documents(150))
SPACES = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
IN_THREES = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\w+|[^\w\s]+\n*|\s+"), "isolated")
KINDS = {
    "prepends a space, and has tokens across words": (normalizers.Sequence(SPACES), None),
    "metaspace": (None, pre_tokenizers.Metaspace(prepend_scheme="first")),
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "plain": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "digits in threes": (None, IN_THREES),
    "strips": (normalizers.Strip(), pre_tokenizers.Metaspace()),
}


def saved(folder, normalizer=None, splitter=None, begins=False, texts=(PROSE, DIGITS[:900], UNSPACED[:900])):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, splitter, decoders.Fuse()
    special = ["<s>", "</s>", "<unk>"]
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=400, special_tokens=special, show_progress=False)
    )
    if begins:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "t.json"))
    return str(folder / "t.json")


@pytest.mark.parametrize("kind", KINDS)
def test_cutting_a_long_document_changes_no_id(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_LENGTH", 1000)
    tokenizer = load_pretrained(saved(tmp_path, *KINDS[kind], begins=True))
    whole = Tokenizer.from_str(tokenizer.definition)
    for text, share in ((PROSE, 0), (PROSE, 0.2), (f"{PROSE[:999]}{DIGITS} {UNSPACED}\n{PROSE}", 0)):
        fragments = [*((text[at : at + 777], False) for at in range(0, len(text), 777)), ("", True)]
        cut = list(pieces.text_pieces([(text, True)]))
        assert list(pieces.text_pieces(fragments)) == cut
        holdout = PositionalHoldout(share)
        marked = [part for piece in cut for part in holdout.mark(piece)]
        ids = np.concatenate(encoder_of(tokenizer).piece_ids(marked, 2)).tolist()
        assert len(marked) > 10 and ids == [*whole.encode(text).ids, tokenizer.eos_id]


def test_a_cut_inside_one_endless_word_loses_no_character(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_LENGTH", 1000)
    monkeypatch.setattr(pieces, "MAX_UNBROKEN", 101)
    encoder = encoder_of(load_pretrained(saved(tmp_path, None, IN_THREES)))
    assert len(cut := list(pieces.text_pieces([(DIGITS, True)]))) > 5
    assert encoder.decode(np.concatenate(encoder.piece_ids(cut, 2)).tolist()) == f"{DIGITS}</s>"


@pytest.mark.parametrize(
    "record",
    [
        {"text": "The miller counts"},
        {"text": "<s>The miller counts</s>"},
        {"prompt": "The miller", "completion": " counts"},
        {"prompt": "The miller", "completion": " counts</s>"},
        {"instruction": "The miller", "output": "counts"},
    ],
)
def test_one_beginning_and_one_end_as_the_exported_tokenizer_has_them(record, tmp_path, cache):
    name = saved(tmp_path, None, pre_tokenizers.Metaspace(prepend_scheme="never"), begins=True)
    changes = [f"data.tokenizer={name}", "data.validation=0"]
    spec = tiny_spec(write_records(tmp_path / "d.jsonl", [record] * 20), overrides=changes)
    exported = AutoTokenizer.from_pretrained(tmp_path / "tokenizers" / cache.pin(spec).plan.tokenizer)
    expected = [*exported.encode("The miller counts"), exported.eos_token_id]
    if "instruction" in record:
        chat = [{"role": "user", "content": "The miller"}, {"role": "assistant", "content": "counts"}]
        expected = exported.apply_chat_template(chat, return_dict=False)
    assert (
        preview(spec, item_texts, 1).sources[0].documents[0].ids == expected
        and expected[0] == 0 != expected[1]
    )


def test_what_a_tokenizer_cannot_write_is_counted(tmp_path):
    name = saved(tmp_path, None, pre_tokenizers.WhitespaceSplit())
    _, warnings = seen_in(tmp_path, [{"text": "The {miller}\ncounts"}] * 9, f"data.tokenizer={name}")
    assert warnings == [
        "d.jsonl: text that the tokenizer does not know becomes <unk> (18 tokens)",
        'd.jsonl: the tokenizer drops "\\n", or puts a space there (9 places)',
    ]


def test_an_answer_that_shares_a_token_with_its_prompt_is_told_of(tmp_path):
    records = [{"prompt": "Name the river by ", "completion": "the river"}] * 30
    (warning,) = seen_in(tmp_path, records, "data.tokenizer={train: 300}", "train.seq_len=16")[1]
    assert "first token holds the end of its prompt" in warning and "(30 answers)" in warning


def test_a_trained_tokenizer_can_pad(cache, tmp_path):
    spec = tiny_spec(
        write_records(tmp_path / "d.jsonl", documents(20)), overrides=["data.tokenizer={train: 300}"]
    )
    exported = AutoTokenizer.from_pretrained(tmp_path / "tokenizers" / cache.pin(spec).plan.tokenizer)
    assert exported(["a", "a 1"], padding=True).attention_mask[0][-1] == 0


WORDS = st.lists(
    st.sampled_from(["a", "b c", "é", "漢", "\n", " ", '"', "\t", "{x}", "d" * 40]), max_size=9
).map("".join)
ANSWER = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": WORDS},
    optional={"weight": st.sampled_from([0, 1]), "reasoning_content": WORDS},
)
OTHER = st.fixed_dictionaries({"role": st.sampled_from(["user", "system", "bot"]), "content": WORDS})
RECORDS = [
    st.fixed_dictionaries({"body": st.none() | WORDS}, optional={"url": st.just("https://site.example")}),
    st.fixed_dictionaries({"prompt": WORDS, "completion": WORDS}),
    st.fixed_dictionaries(
        {"instruction": WORDS, "output": WORDS}, optional={"input": WORDS, "system": WORDS}
    ),
    st.fixed_dictionaries(
        {"messages": st.lists(st.tuples(OTHER, ANSWER), min_size=1, max_size=3).map(lambda p: [*sum(p, ())])}
    ),
]


def to_learn(record):
    answers = [m for m in record.get("messages", []) if m["role"] == "assistant" and m.get("weight", 1)]
    texts = [m.get(key, "") for m in answers for key in ("reasoning_content", "content")]
    return "".join([*texts, *(record.get(key) or "" for key in ("body", "completion", "output"))])


@settings(max_examples=120, deadline=None)
@given(st.one_of(st.lists(each, min_size=1, max_size=12) for each in RECORDS), st.sampled_from([0, 0.3]))
def test_each_character_is_trained_on_held_out_or_counted(tmp_path_factory, records, share):
    folder = tmp_path_factory.mktemp("records")
    source = {
        "path": str(write_records(folder / "d.jsonl", records)),
        "column": "body" * ("body" in records[0]) or None,
    }
    seq_len = 2 if source["column"] else 300
    cache = LocalCache(folder)
    try:
        pinned = cache.build(
            tiny_spec(source, overrides=[f"data.validation={share}", f"train.seq_len={seq_len}"])
        )
    except DataError as refusal:
        assert "d.jsonl" in str(refusal)
        return
    layout, learnt = cache.layout(key := pinned.plan.sources[0].key), Counter()
    shard = map_shard(shard_path(cache.root, key, 0), None)
    for ids in (shard.train.ids.astype(int), shard.validation.ids.astype(int)):
        learnt.update((ids[ids < NOT_A_TARGET] & ID_BITS).tolist())
    wanted = [Counter("".join(to_learn(record).split()).encode()) for record in records]
    missing, invented = sum(wanted, Counter()) - learnt, learnt - sum(wanted, Counter())
    assert invented.keys() <= {*b" \t\n", 256}, json.dumps(records)
    # No more may be missing than the records that the warnings count can hold.
    losing = [n for note, n in layout.notes if "leaves out" in note.text or "no prompt" in note.text]
    counted = sum(losing) + layout.shards[0].cut_examples
    assert missing.total() <= sum(sorted((each.total() for each in wanted), reverse=True)[:counted])
    assert not counted or any("is repeated" not in warning for warning in cache.warnings)
