import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from raytrain.data.cache.index import shard_path
from raytrain.data.cache.shards import map_shard
from raytrain.data.sources.pieces import text_pieces
from raytrain.data.tokenizers.store import TokenizerStore, bytes_tokenizer, load_pretrained, train_bpe
from raytrain.data.tokenizers.text import encoder_of
from raytrain.data.tokenizers.words import token_sizes, tokenize_by_words, word_ends_of
from raytrain.errors import DataError
from tests.support.samples import documents, tiny_spec, write_corpus

PARTS = [*"ab.'s12 \n\t\r\x1c\x7f\x85\xa0\u0301\u3000é漢🙂", " ", " ", "  ", "'ll", "<|endoftext|>", "<mask>"]
TEXT = "Ünïcode 漢字 🙂\n\ttabs  and <|endoftext|> spaces"


def cached_ids(tokenizer, text):
    return np.concatenate(encoder_of(tokenizer).piece_ids(list(text_pieces([(text, True)])), 2)).tolist()


@pytest.mark.parametrize("make", [bytes_tokenizer, lambda: train_bpe(documents(200), 330)])
def test_transformers_loads_it_and_agrees_with_the_cache_even_on_a_long_document(make, tmp_path):
    tokenizer, text = make(), " ".join([*documents(1000), TEXT])
    TokenizerStore(tmp_path).add(tokenizer)
    loaded = AutoTokenizer.from_pretrained(tmp_path / tokenizer.id)
    assert cached_ids(tokenizer, text) == [*loaded.encode(text), loaded.eos_token_id]
    assert loaded.decode(loaded.encode(TEXT)) == TEXT and len(loaded) == tokenizer.size

    loaded.save_pretrained(tmp_path / "saved")
    for name in ("saved", "saved/tokenizer.json"):
        assert cached_ids(load_pretrained(str(tmp_path / name)), TEXT) == cached_ids(tokenizer, TEXT)


@pytest.fixture(scope="module", params=["its own", "like GPT-2", "like GPT-NeoX", "like StarCoder"])
def word_tokenizer(request):
    rng = random.Random(0)
    tokenizer = Tokenizer.from_str(train_bpe(["".join(rng.choices(PARTS, k=20_000))], 900).definition)
    if request.param != "its own":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if request.param == "like GPT-NeoX":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens(["  ", "   ", AddedToken("<mask>", lstrip=True)])
    elif request.param == "like StarCoder":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), tokenizer.pre_tokenizer]
        )
    return tokenizer


@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=150).map("".join), max_size=6))
def test_going_by_words_gives_the_tokenizers_own_ids(word_tokenizer, texts):
    def plainly(texts):
        return [word_tokenizer.encode(text).ids for text in texts]

    word_ends = word_ends_of(word_tokenizer.to_str())
    assert [
        ids.tolist() for ids in tokenize_by_words(texts, word_ends, plainly, token_sizes(word_tokenizer))
    ] == plainly(texts)


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["New York"]),
        lambda tokenizer: tokenizer.add_tokens([AddedToken("<x>", rstrip=True)]),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Strip()),
        lambda tokenizer: setattr(
            tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False)
        ),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Metaspace()),
    ],
)
def test_a_tokenizer_that_may_look_across_words_is_given_whole_texts(change):
    change(tokenizer := Tokenizer.from_str(bytes_tokenizer().definition))
    assert word_ends_of(tokenizer.to_str()) is None


def test_training_a_tokenizer_is_repeatable():
    assert train_bpe(documents(300), 340).id == train_bpe(documents(300), 340).id


def test_ids_above_65535_survive(cache, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(8)  # as saved for inference
    tokenizer.save(str(tmp_path / "words.json"))
    (tmp_path / "corpus.txt").write_text(" ".join(f"w{n}" for n in range(65_520, 65_552)))
    changes = [f"data.tokenizer={json.dumps(str(tmp_path / 'words.json'))}", "data.validation=0"]
    pinned = cache.build(tiny_spec(tmp_path / "corpus.txt", overrides=changes))
    assert cache.batches(pinned)[0, 0].tolist() == [*range(65_520, 65_552), 70_000]
    assert pinned.spec.model.vocab == 70_001


def test_small_ids_take_two_bytes(cache, tmp_path):
    key = cache.build(tiny_spec(write_corpus(tmp_path / "corpus.txt"))).plan.sources[0].key
    assert map_shard(shard_path(cache.root, key, 0), None).train.ids.itemsize == 2


def test_a_broken_tokenizer_file_is_named(tmp_path):
    (tmp_path / "broken.json").write_text("{")
    with pytest.raises(DataError, match=r"broken\.json"):
        load_pretrained(str(tmp_path / "broken.json"))
