"""GPT-NeoX's data and tokenizer."""

from pathlib import PurePosixPath
from typing import Any

from raytrain.importers.config import FLAG, NUMBER, TEXT
from raytrain.importers.draft import GPT2_TOKENIZER, SpecDraft
from raytrain.importers.mixtures import ImportedMixture, listed, set_sources, set_split, source, take_paths

GPT2_VOCAB = 50257
HELD_OUT_SHARE = 0.001
_UNUSED = "not read with this kind of data"


def carry_data(draft: SpecDraft) -> None:
    config = draft.config
    _carry_tokenizer(draft)
    draft.carry("eod_mask_loss", FLAG, None, "train.mask_end_tokens")
    training = _mixture(draft, "train", "data.sources")
    if not training.sources:
        path = config.take("data_path", TEXT, None, "data.sources")
        set_sources(draft, {0: ImportedMixture([source(path=path)] if path else [])})
        set_split(draft, "split", "969,30,1")
        config.ignore_all({_UNUSED: "valid_data_paths valid_data_weights test_data_paths test_data_weights"})
        return
    set_sources(draft, {0: training})
    draft.set("data.validation", _held_out(draft, "valid", "data.validation", training) or 0)
    draft.set("data.test", _held_out(draft, "test", "data.test", training) or None)
    config.ignore_all({_UNUSED: "data_path split"})


def _held_out(
    draft: SpecDraft, part: str, to: str, training: ImportedMixture
) -> list[dict[str, Any]] | float:
    """Pythia's configs score the data that they train on, which would leave nothing to train on here."""
    mixture = _mixture(draft, part, to)
    if set(mixture.sources).isdisjoint(training.sources):
        return listed(mixture)
    draft.warn(f"{part}_data_paths names data that is trained on, so a share is held out instead.", at=to)
    return HELD_OUT_SHARE


def _mixture(draft: SpecDraft, part: str, to: str) -> ImportedMixture:
    config = draft.config
    mixture = take_paths(config, f"{part}_data_paths", f"{part}_data_weights", to)
    if len(mixture.sources) > 1 and config.get("weight_by_num_documents", FLAG, False):
        config.lose("weight_by_num_documents", "sources are weighted by their size in bytes")
        config.ignore(f"{part}_data_weights", "overridden by weight_by_num_documents")
        if config.get("weighted_sampler_alpha", NUMBER, 1) != 1:
            config.lose("weighted_sampler_alpha", "sources are weighted by their size in bytes")
        return ImportedMixture(mixture.sources)
    return ImportedMixture(mixture.sources, mixture.weights or [1.0] * len(mixture.sources))


def _carry_tokenizer(draft: SpecDraft) -> None:
    config = draft.config
    to = "data.tokenizer"
    kind = config.take("tokenizer_type", TEXT, "GPT2BPETokenizer", to).lower()
    file = config.take("vocab_file", TEXT, None, to)
    file_name = PurePosixPath(file or "").name.lower()
    is_gpt2 = {
        "gpt2bpetokenizer": "gpt2" in file_name,
        "hfgpt2tokenizer": file in (None, "gpt2"),
        "tiktokentokenizer": file == "gpt2",
    }
    if is_gpt2.get(kind):
        config.take("merge_file", TEXT, None, to)
        draft.set_tokenizer(GPT2_TOKENIZER)
        draft.set("model.vocab", draft.values.get("model.vocab", GPT2_VOCAB))
        draft.warn(f"The tokenizer is taken to be GPT-2's own, {GPT2_TOKENIZER}.", at=to)
    elif kind in ("hftokenizer", "hfgpt2tokenizer"):
        draft.set_tokenizer(file)
    else:
        draft.set_tokenizer(None)
        if file or kind != "gpt2bpetokenizer":
            for key in filter(config.has, ("tokenizer_type", "vocab_file", "merge_file")):
                config.lose(key, "raytrain needs this tokenizer as a tokenizer.json or a Hub id")
