"""Fixes what a spec's data means now: which bytes, which tokenizer, which weights."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from raytrain.data.base_models import CONFIG, RUN_PREFIX, BaseModels, Origin, read_object, stored_id
from raytrain.data.chat import DEFAULT_TEMPLATE
from raytrain.data.confinement import Confinement
from raytrain.data.cutting import shards_covering
from raytrain.data.holdout import Holdout
from raytrain.data.index import CacheIndex
from raytrain.data.listing import TOKENIZER_SUFFIXES, SourceFile, find, list_files
from raytrain.data.plans import DataPlan, PlannedSource, validation_bytes_each
from raytrain.data.readers import all_pieces, first_example, tokenized
from raytrain.data.recipes import Corpus, PinnedFile, Recipe, digest_file, digest_of
from raytrain.data.tasks import Tasks
from raytrain.data.tokenizers import (
    STORED_PREFIX,
    StoredTokenizer,
    TokenizerStore,
    bytes_tokenizer,
    load_pretrained,
    train_bpe,
)
from raytrain.errors import DataError
from raytrain.spec import Source, Spec
from raytrain.spec.configs import adopt
from raytrain.spec.sources import TrainTokenizer
from raytrain.spec.values import Conflict

TOKENIZER_SAMPLE_CHARS = 16 * 2**20
# The first shuffle window in tokens, and the shards that validation draws on: about as much text.
FILE_WINDOW, FILE_VALIDATION_SHARDS = 32_000_000, 24
HUB_WINDOW, HUB_VALIDATION_SHARDS = 2_000_000, 8


@dataclass(frozen=True)
class Pinned:
    spec: Spec  # with the vocabulary, the weights and Hub revisions filled in
    plan: DataPlan
    recipes: list[Recipe]
    notes: list[str]


class Pinner:
    def __init__(
        self, index: CacheIndex, tokenizers: TokenizerStore, bases: BaseModels, tasks: Tasks
    ) -> None:
        self._index, self._tokenizers, self._bases, self._tasks = index, tokenizers, bases, tasks
        self._locks: WeakValueDictionary[str, threading.Condition] = WeakValueDictionary()
        self._locks_guard = threading.Lock()

    def pin(
        self,
        spec: Spec,
        doing: Callable[[str], None] = lambda _: None,
        confinement: Confinement | None = None,
    ) -> Pinned:
        """Links may have changed since the submit, so a member's paths are checked again."""
        if confinement:
            confinement.require_folders(spec)
        spec, notes, base = spec.model_copy(deep=True), list[str](), None
        if spec.model.base:
            doing("fetching the model that it starts from")
            spec, base = self._base_model(spec, spec.model.base)
        data = spec.data
        doing("reading its sources")
        training, validation, test = (
            [self._corpus(source, notes, confinement, is_tuning=bool(base)) for source in sources]
            for sources in data.sections.values()
        )
        if len(training) > 1 and data.sources[0].weight is None:
            doing("measuring its sources")
            for source, corpus in zip(data.sources, training, strict=True):
                source.weight = float(self._size(corpus))

        tokenizer, eos_id = self._tokenizer(spec, base, training, validation + test, doing), None
        if tokenizer:
            tokenizer = self._with_template(tokenizer, spec, training + validation + test)
            size, eos_id = self._tokenizers.facts(tokenizer)
            try:
                spec.fit_vocabulary(size)
            except Conflict as conflict:
                raise DataError(f"model.vocab: {conflict}") from None

        recipes: list[Recipe] = []

        def planned(source: Source, corpus: Corpus, held_out: float, shards: int) -> PlannedSource:
            row_length = spec.train.seq_len if corpus.examples else None
            recipe = Recipe(corpus, None if corpus.tokenized else tokenizer, held_out, row_length)
            recipes.append(recipe)
            self._index.open_entry(recipe.key, corpus, _label(spec, recipe), new_user=True)
            window = source.shuffle_window or (HUB_WINDOW if corpus.hub else FILE_WINDOW)
            window_tokens = None if window == "all" else window
            kind = corpus.tokenized, corpus.examples, corpus.key
            return PlannedSource(source.name, recipe.key, recipe.id, window_tokens, shards, *kind)

        def scored_whole(sources: list[Source], corpora: list[Corpus]) -> tuple[PlannedSource, ...]:
            shards = shards_covering(validation_bytes_each(spec, len(sources)))
            return tuple(planned(*pair, 0.0, shards) for pair in zip(sources, corpora, strict=True))

        share = data.held_out_share
        sources = tuple(
            planned(source, corpus, share, _validation_shards(corpus) if share else 0)
            for source, corpus in zip(data.sources, training, strict=True)
        )
        scored = scored_whole(data.validation_sources, validation), scored_whole(data.test_sources, test)
        return Pinned(spec, DataPlan(tokenizer, eos_id, sources, *scored, base), recipes, notes)

    def _base_model(self, spec: Spec, name: str) -> tuple[Spec, str]:
        """The weights of a run were put among the base models when this one was submitted."""
        if name.startswith((RUN_PREFIX, STORED_PREFIX)):
            if not (config := self._bases.folder(stored_id(name)) / CONFIG).exists():
                raise DataError(f"model.from: this service no longer has {name}")
            return adopt(spec, read_object(config)), stored_id(name)
        origin = Origin.pinned(name)
        spec.model.base = origin.name
        spec.data.tokenizer = spec.data.tokenizer or origin.name
        spec, files = adopt(spec, origin.config()), origin.files()
        model_id = digest_of(self._digests(files.values()) if origin.is_local else origin.name)
        with self._lock_of(model_id):
            self._bases.add(model_id, files, immutable=not origin.is_local)
        return spec, model_id

    def _lock_of(self, name: str) -> threading.Condition:
        with self._locks_guard:
            return self._locks.setdefault(name, threading.Condition())

    def _once(self, name: str, work: Callable[[], str], stamp: str = "") -> str:
        """Slow work is done once, also when several runs ask at the same moment."""
        with self._lock_of(name):
            value = self._index.recall(name, stamp)
            if value is None or (name.startswith("tokenizer:") and value not in self._tokenizers):
                value = work()
                self._index.remember(name, value, stamp)
            return value

    def _corpus(
        self, source: Source, notes: list[str], confinement: Confinement | None, *, is_tuning: bool
    ) -> Corpus:
        """A stream's first record costs a download, so it is looked at only where examples are likely."""
        corpus = self._content(source, notes, confinement)
        if source.examples is None and (is_tuning or not source.hub):
            return replace(corpus, examples=self._kind_of(corpus, required=False) != "text")
        return replace(corpus, examples=bool(source.examples and self._kind_of(corpus, required=True)))

    def _kind_of(self, corpus: Corpus, *, required: bool) -> str:
        def look() -> str:
            example = first_example(corpus, required=required)
            return "text" if example is None else "pairs" if example.is_pair else "chats"

        return self._once(f"kind:{replace(corpus, examples=required).key}", look)

    def _content(self, source: Source, notes: list[str], confinement: Confinement | None) -> Corpus:
        if source.hub:
            from raytrain.data.readers import hub

            pinned = hub.pin(source)
            source.revision = pinned.revision
            return Corpus(source.location, hub=pinned, column=source.column)
        listing = list_files(source, confinement)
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
        self,
        spec: Spec,
        base: str | None,
        training: list[Corpus],
        validation: list[Corpus],
        doing: Callable[[str], None],
    ) -> str | None:
        choice = spec.data.tokenizer
        if choice is None and base and (inherited := self._bases.tokenizer_of(base)):
            return inherited
        if isinstance(choice, str) and choice.startswith(STORED_PREFIX):
            if (stored := choice.removeprefix(STORED_PREFIX)).isalnum() and stored in self._tokenizers:
                return stored
            raise DataError(f"data.tokenizer: this service has no {choice}")
        if choice in ("none", None):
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

    def _with_template(self, tokenizer_id: str, spec: Spec, corpora: list[Corpus]) -> str:
        """The template is stored with the tokenizer, so that an export is prompted as it was trained."""
        template = spec.data.chat_template
        has_chats = any(each.examples and self._kind_of(each, required=True) == "chats" for each in corpora)
        if not (template or has_chats):
            return tokenizer_id
        plain = self._tokenizers.get(tokenizer_id)
        tokenizer = plain.with_chat_template(template or plain.chat_template or DEFAULT_TEMPLATE)
        self._tokenizers.add(tokenizer)
        return tokenizer.id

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
            sorted(p for p in folder.iterdir() if p.suffix in TOKENIZER_SUFFIXES)
            if folder.is_dir()
            else [path]
        )
        return digest_of(self._digests(paths))

    def _digests(self, paths: Iterable[Path]) -> list[tuple[str, str]]:
        files = filter(None, (find(str(path)) for path in paths))
        return [(Path(file.path).name, self._digest(file.path, file.stamp)) for file in files]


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
