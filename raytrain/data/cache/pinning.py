"""Fixes what a spec's data means now: which bytes, which tokenizer, which weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from raytrain.data.base_models import CONFIG, RUN_PREFIX, BaseModels, ModelOrigin, read_object, stored_id
from raytrain.data.cache.cutting import shards_covering
from raytrain.data.cache.index import CacheIndex
from raytrain.data.cache.memos import Memos
from raytrain.data.cache.tasks import Tasks
from raytrain.data.loading.plans import DataPlan, PlannedSource, validation_bytes_each
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.listing import ListedFile, list_files
from raytrain.data.sources.readers import all_pieces, first_example, tokenized
from raytrain.data.sources.recipes import CacheEntrySpec, Corpus, PinnedFile, digest_of
from raytrain.data.tokenizers.choice import TokenizerChooser
from raytrain.data.tokenizers.store import STORED_PREFIX, TokenizerStore
from raytrain.errors import DataError
from raytrain.spec import Source, Spec
from raytrain.spec.configs import adopt
from raytrain.spec.sections.sources import TrainTokenizer
from raytrain.spec.values import Conflict


class Corpora:
    def __init__(self, memos: Memos, is_preview: bool) -> None:
        self._memos, self._is_preview = memos, is_preview

    def pin(
        self, source: Source, notes: list[str], access: AccessPolicy | None, *, is_tuning: bool
    ) -> Corpus:
        """A stream's first record costs a download, so it is looked at only where examples are likely."""
        corpus = self._content(source, notes, access)
        if source.prompt:
            return replace(corpus, examples=True)
        if source.examples is None and (is_tuning or not source.hub):
            return replace(corpus, examples=self._kind_of(corpus, required=False) != "text")
        return replace(corpus, examples=bool(source.examples and self._kind_of(corpus, required=True)))

    def has_chats(self, corpus: Corpus) -> bool:
        return corpus.examples and self._kind_of(corpus, required=True) == "chats"

    def _kind_of(self, corpus: Corpus, *, required: bool) -> str:
        def look() -> str:
            example = first_example(corpus, required=required)
            return "text" if example is None else "pairs" if example.is_pair else "chats"

        return self._memos.once(f"kind:{replace(corpus, examples=required).key}", look)

    def _content(self, source: Source, notes: list[str], access: AccessPolicy | None) -> Corpus:
        if source.hub:
            from raytrain.data.sources.readers import hub

            pinned = hub.pin(source)
            source.revision = pinned.revision
            return Corpus.of(source, hub=pinned)
        listing = list_files(source, access)
        if listing.note:
            notes.append(f"{source.location}: {listing.note}")
        files = tuple(self._file(file, source) for file in listing.files)
        return Corpus.of(source, files)

    def _file(self, file: ListedFile, source: Source) -> PinnedFile:
        dtype = tokenized.dtype_of(file, source.token_bytes)
        is_passed_over = self._is_preview and not file.path.startswith("s3://")
        digest = f"{file.path}:{file.stamp}" if is_passed_over else self._memos.digest(file.path, file.stamp)
        return PinnedFile(file.path, file.size, file.stamp, file.format, digest, dtype)

    def size_of(self, corpus: Corpus) -> int:
        """Bytes of text, not of files, so that a source weighs the same in any format."""
        if corpus.tokenized or self._is_preview:
            return sum(file.size for file in corpus.files)

        def measure() -> str:
            return str(sum(len(str(piece.content).encode()) for piece in all_pieces(corpus)))

        size = int(self._memos.once(f"size:{corpus.key}", measure))
        if not size:
            raise DataError(f"{corpus.location}: the source is empty")
        return size


# The first shuffle window in tokens, and the shards that validation draws on: about as much text.
FILE_WINDOW, FILE_VALIDATION_SHARDS = 32_000_000, 24
HUB_WINDOW, HUB_VALIDATION_SHARDS = 2_000_000, 8


@dataclass(frozen=True)
class Pinned:
    spec: Spec  # with the vocabulary, the weights and Hub revisions filled in
    plan: DataPlan
    recipes: list[CacheEntrySpec]
    notes: list[str]
    warnings: list[str]


class Pinner:
    def __init__(
        self,
        index: CacheIndex,
        tokenizers: TokenizerStore,
        bases: BaseModels,
        tasks: Tasks,
        *,
        is_preview: bool = False,
    ) -> None:
        self._index, self._tokenizers, self._bases = index, tokenizers, bases
        self._is_preview = is_preview  # it reads no weights, and no file to its end
        self._memos = Memos(index)
        self._corpora = Corpora(self._memos, is_preview)
        self._chooser = TokenizerChooser(tokenizers, bases, tasks, self._memos)

    def pin(
        self,
        spec: Spec,
        doing: Callable[[str], None] = lambda _: None,
        access: AccessPolicy | None = None,
    ) -> Pinned:
        """Links may have changed since the submit, so a member's paths are checked again."""
        if access:
            access.require_folders(spec)
        spec, notes, base = spec.model_copy(deep=True), list[str](), None
        if spec.model.base:
            doing("fetching the model that it starts from")
            spec, base = self._base_model(spec, spec.model.base)
        data = spec.data
        doing("reading its sources")
        training, validation, test = (
            [self._corpora.pin(source, notes, access, is_tuning=bool(base)) for source in sources]
            for sources in data.sections.values()
        )
        if len(training) > 1 and data.sources[0].weight is None:
            doing("measuring its sources")
            for source, corpus in zip(data.sources, training, strict=True):
                source.weight = float(self._corpora.size_of(corpus))

        tokenizer, eos_id = self._chooser.choose(spec, base, training, validation + test, doing), None
        warnings, stop_ids = list[str](), tuple[int, ...]()
        if tokenizer and base and not spec.checkpoint.start:
            self._fit_base(spec, base, tokenizer, notes, warnings)
        if tokenizer:
            chats = list(filter(self._corpora.has_chats, training + validation + test))
            tokenizer = self._chooser.with_template(tokenizer, data.chat_template, chats)
            stop_ids = self._chooser.stop_ids(tokenizer)
            size, eos_id = self._tokenizers.facts(tokenizer)
            try:
                spec.fit_vocabulary(size)
            except Conflict as conflict:
                raise DataError(f"model.vocab: {conflict}") from None

        recipes: list[CacheEntrySpec] = []

        def planned(source: Source, corpus: Corpus, held_out: float, shards: int) -> PlannedSource:
            row_length = spec.train.seq_len if corpus.examples else None
            recipe = CacheEntrySpec(corpus, None if corpus.tokenized else tokenizer, held_out, row_length)
            recipes.append(recipe)
            self._index.open_entry(recipe.key, corpus, _label(spec, recipe), new_user=True)
            window = source.shuffle_window or (HUB_WINDOW if corpus.hub else FILE_WINDOW)
            window_tokens = None if window == "all" else window
            return PlannedSource(
                name=source.name,
                key=recipe.key,
                recipe=recipe.id,
                window_tokens=window_tokens,
                validation_shards=shards,
                tokenized=corpus.tokenized,
                examples=corpus.examples,
                corpus=corpus.content_key,
                preparation=corpus.preparation,
                reading=corpus.reading,
            )

        def scored_whole(sources: list[Source], corpora: list[Corpus]) -> tuple[PlannedSource, ...]:
            shards = shards_covering(validation_bytes_each(spec, len(sources)))
            return tuple(planned(*pair, 0.0, shards) for pair in zip(sources, corpora, strict=True))

        share = data.held_out_share
        sources = tuple(
            planned(source, corpus, share, _validation_shards(corpus) if share else 0)
            for source, corpus in zip(data.sources, training, strict=True)
        )
        plan = DataPlan(
            tokenizer=tokenizer,
            eos_id=eos_id,
            sources=sources,
            validation=scored_whole(data.validation_sources, validation),
            test=scored_whole(data.test_sources, test),
            base_model=base,
            stop_ids=stop_ids,
        )
        return Pinned(spec, plan, recipes, notes, warnings)

    def _fit_base(self, spec: Spec, base: str, tokenizer: str, notes: list[str], warnings: list[str]) -> None:
        """Refuses a tokenizer that is not the model's, and makes room for tokens that were added to it."""
        model, size = spec.model, self._tokenizers.facts(tokenizer)[0]
        is_own = spec.data.tokenizer in (None, model.base)
        own = tokenizer if is_own else self._chooser.own_of(base, str(model.base))
        if own is None:
            warnings.append(
                "model.from has no tokenizer, so nothing shows that data.tokenizer fits its weights"
            )
        elif own != tokenizer:
            self._chooser.require_same_ids(tokenizer, own)
        rows = model.vocab or size
        if size > rows:
            notes.append(
                f"the embedding grows from {rows:,} to {size:,} rows, for the tokenizer's added tokens"
            )
            model.vocab = size
        if model.lora and size > min(rows, self._tokenizers.facts(own or tokenizer)[0]):
            if model.lora.embeddings is None:
                model.lora.embeddings = True
                notes.append("LoRA trains the embeddings too, since added tokens have yet to be learnt")
            elif not model.lora.embeddings:
                warnings.append("model.lora.embeddings is false, so the added tokens cannot be learnt")

    def _base_model(self, spec: Spec, name: str) -> tuple[Spec, str]:
        """The weights of a run were put among the base models when this one was submitted."""
        if name.startswith((RUN_PREFIX, STORED_PREFIX)):
            if not (config := self._bases.folder(stored_id(name)) / CONFIG).exists():
                raise DataError(f"model.from: this service no longer has {name}")
            # A fork's model is its parent's, as that was resolved.
            return spec if spec.checkpoint.start else adopt(spec, read_object(config)), stored_id(name)
        origin = ModelOrigin.pinned(name)
        spec.model.base = origin.name
        spec.data.tokenizer = spec.data.tokenizer or origin.name
        spec = adopt(spec, origin.config())
        if self._is_preview:
            return spec, digest_of(sorted(origin.files()) if origin.is_local else origin.name)
        files = origin.files()
        model_id = digest_of(self._memos.digests(files.values()) if origin.is_local else origin.name)
        with self._memos.lock_of(model_id):
            self._bases.add(model_id, files, immutable=not origin.is_local)
        return spec, model_id


def _validation_shards(corpus: Corpus) -> int:
    return HUB_VALIDATION_SHARDS if corpus.hub else FILE_VALIDATION_SHARDS


def _label(spec: Spec, recipe: CacheEntrySpec) -> str | None:
    choice = spec.data.tokenizer
    if recipe.tokenizer is None:
        return None
    return f"trained, {choice.train:,}" if isinstance(choice, TrainTokenizer) else choice
