"""Fixes what a spec's data means now: which bytes, which tokenizer, which weights."""

from collections.abc import Callable
from dataclasses import dataclass

from raytrain.data.base_models import CONFIG, RUN_PREFIX, BaseModels, Origin, read_object, stored_id
from raytrain.data.confinement import Confinement
from raytrain.data.corpora import Corpora
from raytrain.data.cutting import shards_covering
from raytrain.data.index import CacheIndex
from raytrain.data.memos import Memos
from raytrain.data.plans import DataPlan, PlannedSource, validation_bytes_each
from raytrain.data.recipes import Corpus, Recipe, digest_of
from raytrain.data.tasks import Tasks
from raytrain.data.tokenizer_choice import TokenizerChooser
from raytrain.data.tokenizers import STORED_PREFIX, TokenizerStore
from raytrain.errors import DataError
from raytrain.spec import Source, Spec
from raytrain.spec.configs import adopt
from raytrain.spec.sources import TrainTokenizer
from raytrain.spec.values import Conflict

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
        self._index, self._tokenizers, self._bases = index, tokenizers, bases
        self._memos = Memos(index)
        self._corpora = Corpora(self._memos)
        self._chooser = TokenizerChooser(tokenizers, bases, tasks, self._memos)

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
            [self._corpora.pin(source, notes, confinement, is_tuning=bool(base)) for source in sources]
            for sources in data.sections.values()
        )
        if len(training) > 1 and data.sources[0].weight is None:
            doing("measuring its sources")
            for source, corpus in zip(data.sources, training, strict=True):
                source.weight = float(self._corpora.size_of(corpus))

        tokenizer, eos_id = self._chooser.choose(spec, base, training, validation + test, doing), None
        if tokenizer:
            has_chats = any(map(self._corpora.has_chats, training + validation + test))
            tokenizer = self._chooser.with_template(tokenizer, data.chat_template, has_chats)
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
        model_id = digest_of(self._memos.digests(files.values()) if origin.is_local else origin.name)
        with self._memos.lock_of(model_id):
            self._bases.add(model_id, files, immutable=not origin.is_local)
        return spec, model_id


def _validation_shards(corpus: Corpus) -> int:
    return HUB_VALIDATION_SHARDS if corpus.hub else FILE_VALIDATION_SHARDS


def _label(spec: Spec, recipe: Recipe) -> str | None:
    choice = spec.data.tokenizer
    if recipe.tokenizer is None:
        return None
    return f"trained, {choice.train:,}" if isinstance(choice, TrainTokenizer) else choice
