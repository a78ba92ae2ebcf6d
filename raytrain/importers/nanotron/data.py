"""nanotron's stages of data, or the single dataset of older configs."""

from raytrain.importers.config import ANY, COUNT, FLAG, NUMBERS, TEXT, WHOLE, Config
from raytrain.importers.draft import SpecDraft
from raytrain.importers.mixtures import (
    ImportedMixture,
    set_sources,
    set_split,
    source,
    take_paths,
    take_texts,
)
from raytrain.spec.sections.sources import MAX_SOURCES

DEFAULT_SEED = 42
MAX_STAGES = 100
_SOURCES = "data.sources"
_LOADING = """
    index_mapping_dir skip_warmup validation_drop_last pad_samples_to_global_batch_size dataset_read_path
    dataset_processing_num_proc_per_process dataset_overwrite_cache vocab_size tokenizer_name dataloader_type
    return_positions shuffle_files skip_in_stream use_old_brrr_dataloader"""
_PACKED = "every next token of plain packed text is predicted"
# For each key: what happens without it, and the values at which it does nothing.
_FEATURES = {
    "fim_rate": ("no fill-in-the-middle: " + _PACKED, 0),
    "no_seqlen_plus_one_input_tokens": (_PACKED, False),
    "dataset_max_tokens": ("all of each source is used", 0),
    "debug_max_samples": ("all of each source is used", 0),
}


def carry_data(draft: SpecDraft) -> None:
    config = draft.config
    sections = _sections(config)
    first, *later = sections.values()
    keys = ["tokenizer.tokenizer_name_or_path", "model.tokenizer_name_or_path", "model.hf_gpt2_model_name"]
    key = config.first(*keys, f"{first}.dataset.tokenizer_name", "model.hf_model_name")
    draft.set_tokenizer(config.take(key, TEXT, None, "data.tokenizer"))
    config.lose_if_on("tokenizer.tokenizer_revision", "the tokenizer's main branch is used", "main")
    stages = {step: _mixture(config, at, is_staged=bool(later)) for step, at in sections.items()}
    set_sources(draft, stages)
    if config.has(f"{first}.dataset.splits_string"):
        set_split(draft, f"{first}.dataset.splits_string", "1")
    else:
        draft.set("data.validation", 0, "the config holds nothing out")
    draft.carry(f"{first}.seed", WHOLE, DEFAULT_SEED, "data.seed")
    draft.carry(f"{first}.dataset.eod_mask_loss", FLAG, None, "train.mask_end_tokens")
    for at in later:
        for name in ("seed", "dataset.splits_string", "dataset.eod_mask_loss"):
            value = config.take(f"{at}.{name}", ANY, None, "as in the first stage")
            if value not in (None, config.get(f"{first}.{name}", ANY, None)):
                config.lose(f"{at}.{name}", "the first stage's value holds for the whole run")


def _sections(config: Config) -> dict[int, str]:
    """The key of each stage's data, by the steps done when it begins, in order."""
    stages = config.get("data_stages", ANY, None) or []
    if not (isinstance(stages, list) and all(isinstance(each, dict) for each in stages)):
        raise config.fault("data_stages", "expected a list of stages")
    if len(stages) > MAX_STAGES:
        raise config.fault("data_stages", f"{MAX_STAGES} stages at most are imported")
    sections = {}
    for index in range(len(stages)):
        at = f"data_stages.{index}"
        done = max(0, config.take(f"{at}.start_training_step", WHOLE, 1, "data.stages") - 1)
        if done in sections:
            raise config.fault(f"{at}.start_training_step", "two stages begin at this step")
        sections[done] = f"{at}.data"
        config.ignore(f"{at}.name", "a label")
        config.lose_if_on(
            f"{at}.sequence_length",
            "the whole run has one sequence length",
            config.get("tokens.sequence_length", COUNT, None),
        )
    return dict(sorted(sections.items())) or {0: config.first("data", "brrr_data")}


def _mixture(config: Config, section: str, is_staged: bool) -> ImportedMixture:
    at = f"{section}.dataset"
    config.ignore(f"{section}.num_loading_workers", "data loading")
    if not config.is_on(at):
        return ImportedMixture()
    names = ("dataset_folder", "data_prefix", "dataset_path")
    hub_key = config.first(f"{at}.hf_dataset_or_datasets", f"{at}.hf_dataset_name", f"{at}.hf_dataset_mixer")
    if config.has(hub_key):
        mixture = _hub_mixture(config, at, hub_key)
    elif config.has(f"{at}.datasets"):
        mixture = _listed_folders(config, at)
    else:
        key = config.first(*(f"{at}.{name}" for name in names))
        width = config.take(f"{at}.token_size_in_bytes", COUNT, None, _SOURCES)
        mixture = take_paths(config, key, f"{at}.dataset_weights", _SOURCES, token_bytes=width)
        if is_staged and mixture.weights is None and len(mixture.sources) > 1:
            config.lose(key, "nanotron weighs these by size, but a stage needs numbers: they are equal here")
    for name, (why, *off) in _FEATURES.items():
        config.lose_if_on(f"{at}.{name}", why, *off)
    for name in _LOADING.split():
        config.ignore_unless_judged(f"{at}.{name}", "data loading")
    for name in ("fim_spm_rate", "fim_split_sample", "fragment_fim_rate", "no_fim_prefix"):
        config.ignore(f"{at}.{name}", "settings of fim_rate")
    return mixture


def _listed_folders(config: Config, at: str) -> ImportedMixture:
    """brrr's `datasets`: a mapping for each folder or file."""
    folders = config.get(f"{at}.datasets", ANY, None)
    if not isinstance(folders, list) or len(folders) > MAX_SOURCES:
        raise config.fault(f"{at}.datasets", f"expected a list of {MAX_SOURCES:,} datasets at most")
    sources = []
    for index in range(len(folders)):
        item = f"{at}.datasets.{index}"
        path = config.take(config.first(f"{item}.folder", f"{item}.filepath"), TEXT, None, _SOURCES)
        if path is None:
            raise config.fault(item, "needs a folder or a filepath")
        sources.append(source(path=path))
        for name in ("filename_pattern", "shuffle", "seed", "original_folder"):
            config.ignore(f"{item}.{name}", "data loading")
        config.lose_if_on(f"{item}.skip_tokens", "all of each source is used", 0)
    weights = config.take(f"{at}.dataset_weights", NUMBERS, None, _SOURCES)
    if weights and len(weights) != len(sources):
        raise config.fault(f"{at}.dataset_weights", f"expected a weight for each of {len(sources)} datasets")
    return ImportedMixture(sources, weights)


def _hub_mixture(config: Config, at: str, key: str) -> ImportedMixture:
    splits_key = config.first(f"{at}.hf_dataset_splits", f"{at}.hf_dataset_split")
    splits = take_texts(config, splits_key, _SOURCES) or ["train"]
    training = [split for split in splits if "train" in split] or splits[:1]
    if len(splits) > 1:
        config.lose(splits_key, f"only {training[0]} is used")
    subset = config.take(f"{at}.hf_dataset_config_name", TEXT, None, _SOURCES)
    is_chat = config.take(f"{at}.sft_dataloader", FLAG, False, _SOURCES)
    column = config.take(f"{at}.text_column_name", TEXT, None if is_chat else "text", _SOURCES)
    sources = [
        source(path=name, column=column, examples=is_chat or None)
        if name.startswith(("/", ".", "~"))
        else source(hub=name, subset=subset, split=training[0], column=column, examples=is_chat or None)
        for name in take_texts(config, key, _SOURCES)
    ]
    given = config.get(key, ANY, None)
    weights = config.checked(key, NUMBERS, list(given.values())) if isinstance(given, dict) else None
    if len(sources) > 1 or weights not in (None, [1]):
        config.lose(key, "nanotron joins a share of each dataset; here the shares are sampling weights")
    return ImportedMixture(sources, weights or [1.0] * len(sources))
