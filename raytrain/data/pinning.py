"""Fixes what a spec's data means now: which bytes, which tokenizer, which weights."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from raytrain.data.cutting import shards_covering
from raytrain.data.holdout import Holdout
from raytrain.data.index import CacheIndex
from raytrain.data.listing import SourceFile, find, list_files
from raytrain.data.plans import DataPlan, PlannedSource, validation_bytes_each
from raytrain.data.readers import all_pieces, tokenized
from raytrain.data.recipes import Corpus, PinnedFile, Recipe, digest_file, digest_of
from raytrain.data.tasks import Tasks
from raytrain.data.tokenizers import (
    StoredTokenizer,
    TokenizerStore,
    bytes_tokenizer,
    load_pretrained,
    train_bpe,
)
from raytrain.errors import DataError
from raytrain.spec import Source, Spec
from raytrain.spec.sources import TrainTokenizer
from raytrain.spec.values import Conflict

TOKENIZER_SAMPLE_CHARS = 16 * 2**20
# The first shuffle window in tokens, and the shards that validation draws on: about as much text.
FILE_WINDOW, FILE_VALIDATION_SHARDS = 32_000_000, 24
HUB_WINDOW, HUB_VALIDATION_SHARDS = 2_000_000, 8
_TOKENIZER_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


@dataclass(frozen=True)
class Pinned:
    spec: Spec  # with the vocabulary, the weights and Hub revisions filled in
    plan: DataPlan
    recipes: list[Recipe]
    notes: list[str]


class Pinner:
    def __init__(self, index: CacheIndex, tokenizers: TokenizerStore, tasks: Tasks) -> None:
        self._index, self._tokenizers, self._tasks = index, tokenizers, tasks
        self._locks: WeakValueDictionary[str, threading.Condition] = WeakValueDictionary()
        self._locks_guard = threading.Lock()

    def pin(self, spec: Spec, doing: Callable[[str], None] = lambda _: None) -> Pinned:
        spec, notes = spec.model_copy(deep=True), list[str]()
        data = spec.data
        doing("reading its sources")
        training = [self._corpus(source, notes) for source in data.sources]
        validation = [self._corpus(source, notes) for source in data.validation_sources]
        if len(training) > 1 and data.sources[0].weight is None:
            doing("measuring its sources")
            for source, corpus in zip(data.sources, training, strict=True):
                source.weight = float(self._size(corpus))

        tokenizer = self._tokenizer(spec, training, validation, doing)
        eos_id = None
        if tokenizer:
            size, eos_id = self._tokenizers.facts(tokenizer)
            try:
                spec.fit_vocabulary(size)
            except Conflict as conflict:
                raise DataError(f"model.vocab: {conflict}") from None

        recipes: list[Recipe] = []

        def planned(source: Source, corpus: Corpus, held_out: float, shards: int) -> PlannedSource:
            recipe = Recipe(corpus, None if corpus.tokenized else tokenizer, held_out)
            recipes.append(recipe)
            self._index.open_entry(recipe.key, corpus, _label(spec, recipe), new_user=True)
            window = source.shuffle_window or (HUB_WINDOW if corpus.hub else FILE_WINDOW)
            window_tokens = None if window == "all" else window
            return PlannedSource(source.name, recipe.key, recipe.id, window_tokens, shards, corpus.tokenized)

        share, whole_shards = data.held_out_share, shards_covering(validation_bytes_each(spec))
        sources = tuple(
            planned(source, corpus, share, _validation_shards(corpus) if share else 0)
            for source, corpus in zip(data.sources, training, strict=True)
        )
        held_out = tuple(
            planned(source, corpus, 0.0, whole_shards)
            for source, corpus in zip(data.validation_sources, validation, strict=True)
        )
        return Pinned(spec, DataPlan(tokenizer, eos_id, sources, held_out), recipes, notes)

    def _once(self, name: str, work: Callable[[], str], stamp: str = "") -> str:
        """Slow work is done once, also when several runs ask at the same moment."""
        with self._locks_guard:
            lock = self._locks.setdefault(name, threading.Condition())
        with lock:
            value = self._index.recall(name, stamp)
            if value is None or (name.startswith("tokenizer:") and value not in self._tokenizers):
                value = work()
                self._index.remember(name, value, stamp)
            return value

    def _corpus(self, source: Source, notes: list[str]) -> Corpus:
        if source.hub:
            from raytrain.data.readers import hub

            pinned = hub.pin(source)
            source.revision = pinned.revision
            return Corpus(source.location, hub=pinned, column=source.column)
        listing = list_files(source)
        if listing.note:
            notes.append(f"{source.location}: {listing.note}")
        files = tuple(self._file(file, source) for file in listing.files)
        return Corpus(source.location, files, None, source.column, source.documents, source.separator)

    def _file(self, file: SourceFile, source: Source) -> PinnedFile:
        dtype = tokenized.dtype_of(file, source.token_bytes)
        return PinnedFile(
            file.path, file.size, file.stamp, file.format, self._digest(file.path, file.stamp), dtype
        )

    def _digest(self, path: str, stamp: str) -> str:
        def digest() -> str:
            value, after = digest_file(path), find(path)
            if after is None or after.stamp != stamp:
                raise DataError(f"{path} is being written to; submit again when it is finished")
            return value

        # An S3 stamp has whole seconds, which is too coarse to trust, and an ETag is cheap.
        return digest_file(path) if path.startswith("s3://") else self._once(f"file:{path}", digest, stamp)

    def _size(self, corpus: Corpus) -> int:
        """Bytes of text, not of files, so that a source weighs the same in any format."""
        if corpus.tokenized:
            return sum(file.size for file in corpus.files)

        def measure() -> str:
            return str(sum(len(str(piece.content).encode()) for piece in all_pieces(corpus)))

        size = int(self._once(f"size:{corpus.key}", measure))
        if not size:
            raise DataError(f"{corpus.location}: the source is empty")
        return size

    def _tokenizer(
        self, spec: Spec, training: list[Corpus], validation: list[Corpus], doing: Callable[[str], None]
    ) -> str | None:
        choice = spec.data.tokenizer
        if choice == "none":
            for corpus in (*training, *validation):
                if not corpus.tokenized:
                    raise DataError(f"{corpus.location} is text, so data.tokenizer cannot be none")
            return None
        if isinstance(choice, TrainTokenizer):
            for corpus in (*training, *validation):
                if corpus.tokenized:
                    raise DataError(
                        f"{corpus.location} is tokenized already: set data.tokenizer to the tokenizer that "
                        "made it, or to none with a model.vocab"
                    )
            doing("training its tokenizer")
            share, size = spec.data.held_out_share, choice.train
            name = digest_of([corpus.key for corpus in training], share, size)
            return self._stored(name, lambda: self._run(train_bpe, list(_sample(training, share)), size))
        if choice == "bytes":
            return self._stored("bytes", bytes_tokenizer)
        doing("loading its tokenizer")
        return self._stored(self._tokenizer_identity(str(choice)), lambda: self._run(load_pretrained, choice))

    def _run(self, make: Callable[..., StoredTokenizer], *arguments: object) -> StoredTokenizer:
        tokenizer: StoredTokenizer = self._tasks.submit(make, *arguments).result()
        return tokenizer

    def _stored(self, name: str, make: Callable[[], StoredTokenizer]) -> str:
        def store() -> str:
            tokenizer = make()
            self._tokenizers.add(tokenizer)
            return tokenizer.id

        return self._once(f"tokenizer:{name}", store)

    def _tokenizer_identity(self, name: str) -> str:
        path = Path(name)
        if not path.is_absolute():
            return f"hub:{name}"
        if not path.exists():
            raise DataError(f"data.tokenizer: {name}: no such file or folder")
        folder = path.parent if path.name == "tokenizer.json" else path
        paths = (
            sorted(p for p in folder.iterdir() if p.suffix in _TOKENIZER_FILES) if folder.is_dir() else [path]
        )
        files = filter(None, (find(str(p)) for p in paths))
        return digest_of([(Path(file.path).name, self._digest(file.path, file.stamp)) for file in files])


def _validation_shards(corpus: Corpus) -> int:
    return HUB_VALIDATION_SHARDS if corpus.hub else FILE_VALIDATION_SHARDS


def _label(spec: Spec, recipe: Recipe) -> str | None:
    choice = spec.data.tokenizer
    if recipe.tokenizer is None:
        return None
    return f"trained, {choice.train:,}" if isinstance(choice, TrainTokenizer) else choice


def _sample(corpora: list[Corpus], held_out: float) -> Iterator[str]:
    """The start of each source, without its validation part."""
    for corpus in corpora:
        holdout, room = Holdout(held_out), TOKENIZER_SAMPLE_CHARS // len(corpora) // (2 if corpus.hub else 1)
        for piece in (marked for whole in all_pieces(corpus) for marked in holdout.mark(whole)):
            if not piece.held_out:
                yield str(piece.content)
                room -= len(piece.content)
            if room <= 0:
                break
