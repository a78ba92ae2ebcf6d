"""`data.transform` and `data.special_tokens`, from the cache to the loss."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from raytrain.artifacts.code import transform_modules
from raytrain.data.cache.index import shard_path
from raytrain.data.preview import preview
from raytrain.errors import DataError
from raytrain.evaluation.reading import item_texts
from raytrain.training.building import build_learner
from raytrain.training.process_group import ProcessGroup
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET
from tests.support.samples import chats, documents, tiny_spec, write_records

PAUSE = 257


@pytest.fixture
def code(pytestconfig, tmp_path):
    return shutil.copytree(pytestconfig.rootpath / "examples/transforms", tmp_path / "code") / "transforms.py"


def pauses(code):
    return f"data.transform={code}:add_pauses", "data.special_tokens=[<pause>]"


def test_fill_in_the_middle_keeps_every_document_whole(code, tmp_path):
    texts = list(dict.fromkeys(documents(40)))
    path = write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    overrides = [
        f"data.transform={code}:fill_in_the_middle",
        "data.special_tokens=[<fim_prefix>, <fim_suffix>, <fim_middle>]",
        "data.validation=0",
    ]
    spec = tiny_spec(path, overrides=overrides)
    (source,) = preview(spec, item_texts, 100, transform_code=transform_modules(spec)).sources
    restored = []
    for document in source.documents:
        text = document.text.removesuffix("<|endoftext|>")
        prefix, _, rest = text.removeprefix("<fim_prefix>").partition("<fim_suffix>")
        suffix, _, middle = rest.partition("<fim_middle>")
        restored.append(prefix + middle + suffix)
    assert restored == texts
    assert 10 < sum(document.text.startswith("<fim_prefix>") for document in source.documents) < 30


def test_the_documents_of_a_text_file_end_at_its_end_tokens(code, tmp_path):
    code.write_text("backwards = lambda tokens, *_: tokens[::-1]")
    path = tmp_path / "a.txt"
    path.write_text("one two<|endoftext|>three four<|endoftext|>five")
    spec = tiny_spec(
        path, overrides=[f"data.transform={code}:backwards", "data.validation=0", "train.seq_len=4"]
    )
    (source,) = preview(spec, item_texts, 9, transform_code=transform_modules(spec)).sources
    assert source.documents[0].text.split("<|endoftext|>") == ["owt eno", "ruof eerht", "evif", ""]


def test_pauses_are_read_and_carry_no_loss_and_validation_has_none(bench, code):
    run = bench(*pauses(code)).train()
    loader = run.cache.loader(run.pinned)
    batch = loader.batch(1)
    is_pause = batch & ID_BITS == PAUSE
    assert is_pause.any()
    assert np.array_equal(is_pause, batch >= NOT_A_TARGET)
    rows = torch.from_numpy(batch & ID_BITS)
    logits = build_learner(run.resolved, 256, torch.device("cpu"), ProcessGroup()).model(rows[:, :-1]).logits
    wanted = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), rows[:, 1:].flatten(), ignore_index=PAUSE
    )
    assert run.records[0]["loss"] == pytest.approx(wanted.item())
    plain = bench()
    assert np.array_equal(
        loader.validation()[0].sequences, plain.cache.loader(plain.pinned).validation()[0].sequences
    )
    folder = run.cache.tokenizers.files(run.pinned.plan.tokenizer)[0].parent
    assert AutoTokenizer.from_pretrained(folder).encode("a<pause>") == [97, PAUSE]


def test_the_key_follows_the_function_its_options_and_the_seed_and_no_other_file(bench, code):
    def key(*overrides):
        return bench(*pauses(code), *overrides).pinned.plan.sources[0].key

    first = key()
    code.with_name("patch.py").write_text("x = 1")
    assert key() == first
    others = [key("data.options.rate=0.2"), key("train.seed=1"), bench().pinned.plan.sources[0].key]
    code.write_text(code.read_text().replace("rate=0.1", "rate=0.3"))
    assert len({first, key(), *others}) == 5


def test_a_damaged_shard_comes_out_the_same_again_after_the_code_has_gone(bench, code):
    code.write_text("import random\nshuffled = lambda tokens, *_: random.sample(tokens, len(tokens))")
    run = bench(f"data.transform={code}:shuffled")
    key = run.pinned.plan.sources[0].key
    shard = shard_path(run.cache.root, key, 0)
    before = shard.read_bytes()
    shard.unlink()
    code.unlink()
    run.cache.repair(key, 0)
    assert shard.read_bytes() == before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "transforms.py:2: ZeroDivisionError"),
        ("raise SystemExit(3)", "transforms.py:2: SystemExit"),
        ("return (", "transforms.py:2: SyntaxError"),
        ("pass", "gave None, not ids"),
        ("return [tokenizer.token_to_id('<x>'), *tokens]", "a list with None, not ids. data.special_tokens"),
        ("return [*tokens, 300]", "the id 300, and the tokenizer has 257"),
        ("return tokens, [True]", "a mask of 1"),
        ("return tokens * 200", "times as long"),
        ("return []", "too little is left|the source is empty"),
    ],
)
def test_a_faulty_transform_is_named(bench, code, body, message):
    code.write_text(f"def change(tokens, rng, tokenizer):\n    {body}")
    with pytest.raises(DataError, match=message):
        bench(f"data.transform={code}:change")


def test_chats_are_not_left_unchanged_in_silence(bench, code, tmp_path):
    path = write_records(tmp_path / "chats.jsonl", chats(9))
    with pytest.raises(DataError, match=r"is for documents of text, and .*chats.jsonl holds chats"):
        bench(*pauses(code), f"data.sources=[{path}]")
