"""An export's tokenizer, as plain `AutoTokenizer` loads it, is the one that the model was trained with."""

import io

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, GPT2Tokenizer

from raytrain.artifacts.export import Export, with_its_own_tokenizer
from raytrain.data.tokenizers.store import bytes_tokenizer, load_pretrained, train_bpe
from raytrain.spec.families import FAMILIES
from tests.support.samples import documents

TEXT = "The  miller's 2024 maps of Zürich,\n\n cafe\u0301 हिन्दी."


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    trained = train_bpe([*documents(50), *[TEXT] * 50], 400)
    of_a_class = tmp_path_factory.mktemp("gpt2")
    bpe = Tokenizer.from_str(trained.definition).model
    GPT2Tokenizer(*models.BPE.read_file(*bpe.save(str(of_a_class)))).save_pretrained(of_a_class)
    spaced = Tokenizer(models.BPE({piece: n for n, piece in enumerate(sorted({*TEXT, "▁", "</s>"}))}, []))
    spaced.pre_tokenizer = pre_tokenizers.Metaspace()
    spaced.decoder = decoders.Metaspace()
    spaced.save(str(file := tmp_path_factory.mktemp("spaced") / "tokenizer.json"))
    loaded = [load_pretrained(str(each)) for each in (of_a_class, file)]
    return [bytes_tokenizer(), trained.with_special_tokens(["Zürich"]), *loaded]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_the_trained_ids_and_their_text(tmp_path, tokenizers, family):
    for number, stored in enumerate(tokenizers):
        folder = tmp_path / str(number)
        AutoConfig.for_model(family).save_pretrained(folder)
        files = {name: io.BytesIO(text.encode()) for name, text in stored.files.items()}
        for name, file in with_its_own_tokenizer(Export(0, files), family).files.items():
            (folder / name).write_bytes(file.read())
        trained = Tokenizer.from_str(stored.definition)
        ids = trained.encode(TEXT).ids
        loaded = AutoTokenizer.from_pretrained(folder)
        assert loaded.encode(TEXT) == ids
        assert loaded.decode(ids) == trained.decode(ids, skip_special_tokens=False)
        assert len(loaded) == stored.size
        if family == "qwen2":  # A run that starts from the folder, and a score of it, get the same.
            assert Tokenizer.from_str(load_pretrained(str(folder)).definition).encode(TEXT).ids == ids
