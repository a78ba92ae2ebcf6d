"""How much a run takes from each source, from samples alone: nothing is cached and no cluster is needed."""

from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from raytrain.data.base_models import ModelOrigin, blaming
from raytrain.data.cache.readiness import MAX_QUIET_EPOCHS, repeat_warning
from raytrain.data.loading.plans import mixture_of
from raytrain.data.sources.files import compression_of
from raytrain.data.sources.held_out_files import HeldOutFiles
from raytrain.data.sources.listing import ListedFile, Listing, list_files
from raytrain.data.sources.pieces import Piece
from raytrain.data.sources.readers import first_example, parts_of
from raytrain.data.sources.readers.tokenized import dtype_of
from raytrain.data.sources.recipes import PREPARATION, Corpus, PinnedFile
from raytrain.data.tokenizers.store import StoredTokenizer, bytes_tokenizer, load_pretrained, train_bpe
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError
from raytrain.spec import Source, Spec, cost
from raytrain.spec.budgets import with_samples
from raytrain.spec.configs import adopt, adopt_teacher
from raytrain.spec.sections.references import RUN_PREFIX
from raytrain.spec.sections.sources import BYTES_PER_TOKEN, PLACEHOLDER, TrainTokenizer

MAX_MISSING = 3  # sources that get a warning each
READ_BYTES = 64 * 2**20  # over all sources; the rest is judged by the sizes of the files
SAMPLE_BYTES = 4 * 2**20
ASSUMED_COMPRESSION = 2.5


@dataclass(frozen=True)
class SourceEstimate:
    name: str
    tokens: int | None  # that the run draws
    available_tokens: int | None  # about; unknown for a stream, or for files that are not there
    epochs: float | None


@dataclass(frozen=True)
class DataEstimate:
    spec: Spec  # with the tokenizer's vocabulary
    sources: list[SourceEstimate]
    warnings: list[str]


@dataclass
class _Look:
    size: int | None = None  # in bytes: of its text, or of tokenized files
    tokens: int | None = None  # exact, for tokenized data
    sample: list[Piece] = field(default_factory=list)


def estimate(spec: Spec) -> DataEstimate:
    spec = spec.model_copy(deep=True)
    warnings = list[str]()
    base = spec.model.base
    if base and not spec.model.is_known:
        with blaming("model.from"):
            spec = adopt(spec, ModelOrigin(base).config())
    if spec.distill and not spec.distill.size and not spec.distill.teacher.startswith(RUN_PREFIX):
        with blaming("distill.teacher"):
            spec = adopt_teacher(spec, ModelOrigin(spec.distill.teacher).config())
    sources = spec.data.sources
    held_out = HeldOutFiles(spec)
    looks = [_look_at(spec, source, held_out, len(sources), warnings) for source in sources]
    if len(warnings) > MAX_MISSING:
        warnings[MAX_MISSING:] = [f"{len(warnings) - MAX_MISSING:,} more sources cannot be read either"]
    tokenizer = _tokenizer(spec, looks, warnings)
    kept = 1 - spec.data.held_out_share
    wholes = [look.tokens or _tokens_in(look, tokenizer) for look in looks]
    sizes = [whole and max(1, round(whole * kept)) for whole in wholes]
    if spec.train.epochs and all(sizes):
        spec = with_samples(spec, [(size or 0) // spec.train.seq_len for size in sizes])
        sources = spec.data.sources
    is_weighed_by_size = len(sources) > 1 and sources[0].weight is None
    if not spec.has_a_last_step or (is_weighed_by_size and not all(look.size for look in looks)):
        unknown = [
            SourceEstimate(each.name, None, size, None) for each, size in zip(sources, sizes, strict=True)
        ]
        return DataEstimate(spec, unknown, warnings)
    if is_weighed_by_size:
        for source, look in zip(sources, looks, strict=True):
            source.weight = float(look.size or 0)
    draws = mixture_of(spec).counts(spec.last_step * spec.train.batch_size)
    estimates = []
    for source, available, drawn in zip(sources, sizes, draws, strict=True):
        tokens = drawn * spec.train.seq_len
        epochs = tokens / available if available else None
        if epochs and epochs > MAX_QUIET_EPOCHS and not spec.train.epochs:
            warnings.append(repeat_warning(source.name, epochs))
        estimates.append(SourceEstimate(source.name, tokens, available, epochs))
    return DataEstimate(spec, estimates, warnings)


def _look_at(spec: Spec, source: Source, held_out: HeldOutFiles, sharing: int, warnings: list[str]) -> _Look:
    if source.hub:
        return _Look()
    try:
        listing = Listing(held_out.without_them(source, list_files(source))[0])
    except DataError as error:
        warnings.append(str(error))
        return _Look()
    if listing.tokenized:
        widths = [np.dtype(dtype_of(file, source.token_bytes)).itemsize for file in listing.files]
        tokens = sum(file.size // width for file, width in zip(listing.files, widths, strict=True))
        return _Look(sum(file.size for file in listing.files), tokens)
    files = tuple(PinnedFile(file.path, file.size, file.stamp, file.format, "") for file in listing.files)
    corpus = Corpus.of(source, files)
    if spec.dpo:
        corpus = corpus.as_preferences(skips_ties=spec.dpo.skip_ties)
    elif source.examples is not False and first_example(corpus, required=bool(source.examples)):
        corpus = replace(corpus, examples=True)
    size = 0
    sample = []
    for piece in chain.from_iterable(part.pieces() for part in parts_of(corpus)):
        if not isinstance(piece, Piece):
            continue
        if size < SAMPLE_BYTES // sharing:
            sample.append(piece)
        size += len(str(piece.content).encode())
        if size > READ_BYTES // sharing:
            return _Look(max(size, sum(map(_text_bytes, listing.files))), None, sample)
    return _Look(size, None, sample)


def _text_bytes(file: ListedFile) -> int:
    is_packed = file.format == "parquet" or compression_of(file.path)
    return int(file.size * (ASSUMED_COMPRESSION if is_packed else 1))


def _tokenizer(spec: Spec, looks: list[_Look], warnings: list[str]) -> StoredTokenizer | None:
    choice = spec.data.tokenizer
    if isinstance(choice, TrainTokenizer):
        texts = [str(piece.content) for look in looks for piece in look.sample]
        return train_bpe(texts, choice.train) if texts else None
    if choice == "bytes":
        return bytes_tokenizer()
    if choice in ("none", None) or spec.model.vocab is not None:  # then nothing has to be downloaded
        return None
    if choice == PLACEHOLDER or (str(choice).startswith("/") and not Path(str(choice)).exists()):
        warnings.append(_assumed_vocabulary(spec, f"there is no tokenizer at {choice}"))
        return None
    try:
        tokenizer = load_pretrained(str(choice))
        spec.fit_vocabulary(tokenizer.with_special_tokens(spec.data.special_tokens or ()).size)
    except DataError as error:
        warnings.append(_assumed_vocabulary(spec, str(error)))
        return None
    return tokenizer


def _assumed_vocabulary(spec: Spec, cause: str) -> str:
    return f"{cause}. The figures assume a vocabulary of {cost.vocabulary(spec):,}: model.vocab sets another"


def _tokens_in(look: _Look, tokenizer: StoredTokenizer | None) -> int | None:
    if not look.size:
        return None
    if tokenizer is None:
        return look.size // BYTES_PER_TOKEN
    pieces = look.sample[:: max(1, len(look.sample) // 32)]
    tokens = sum(map(len, encoder_of(tokenizer).piece_ids(pieces, PREPARATION)))
    return look.size * tokens // max(1, sum(len(str(piece.content).encode()) for piece in pieces))
