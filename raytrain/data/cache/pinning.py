"""Fixes what a spec's data means now: which bytes, which tokenizer, which weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from raytrain.data.base_models import (
    CONFIG,
    BaseModels,
    ModelOrigin,
    blaming,
    read_object,
    stored_id,
)
from raytrain.data.cache import coverage
from raytrain.data.cache.corpora import Corpora
from raytrain.data.cache.entries import CacheEntrySpec, Transform
from raytrain.data.cache.example_lengths import ExampleLengths
from raytrain.data.cache.index import CacheIndex
from raytrain.data.cache.memos import Memos
from raytrain.data.cache.tasks import Tasks
from raytrain.data.loading.plans import DataPlan, PlannedSource, validation_bytes_each
from raytrain.data.selection.cleaning import cleaning_of
from raytrain.data.selection.contamination import TaskReader
from raytrain.data.selection.rules import Exceptions, HeldOutSource, Selection, Shares
from raytrain.data.selection.survey import exceptions_for
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.held_out_files import HeldOutFiles
from raytrain.data.sources.recipes import Corpus, digest_of
from raytrain.data.tokenizers.chat import TURNS_TEMPLATE
from raytrain.data.tokenizers.choice import TokenizerChooser, require_teachers_ids
from raytrain.data.tokenizers.store import STORED_PREFIX, TokenizerStore
from raytrain.errors import DataError
from raytrain.spec import Source, Spec
from raytrain.spec.configs import adopt, adopt_teacher
from raytrain.spec.sections.references import RUN_PREFIX
from raytrain.spec.sections.sources import TrainTokenizer
from raytrain.spec.values import Conflict


@dataclass(frozen=True)
class Pinned:
    spec: Spec  # with the vocabulary, the weights, the sequence length and Hub revisions filled in
    plan: DataPlan
    recipes: list[CacheEntrySpec]
    notes: list[str]
    warnings: list[str]


class _Chosen(NamedTuple):
    """A source with all that is decided before its tokenizer is."""

    name: str
    entry: CacheEntrySpec
    coverage: coverage.Coverage


class Pinner:
    def __init__(
        self,
        index: CacheIndex,
        tokenizers: TokenizerStore,
        bases: BaseModels,
        tasks: Tasks,
        read_task: TaskReader,
        *,
        is_preview: bool = False,
        measured_shards: int | None = None,
    ) -> None:
        self._index = index
        self._tokenizers = tokenizers
        self._bases = bases
        self._read_task = read_task
        self._is_preview = is_preview  # It reads no weights, and hashes no file.
        self._memos = Memos(index)
        self._corpora = Corpora(self._memos, is_preview)
        self._chooser = TokenizerChooser(tokenizers, bases, tasks, self._memos)
        self._lengths = ExampleLengths(tokenizers, tasks, self._memos, read_task, measured_shards)

    def pin(
        self,
        spec: Spec,
        doing: Callable[[str], None] = lambda _: None,
        access: AccessPolicy | None = None,
        transform_code: Mapping[str, bytes] | None = None,
    ) -> Pinned:
        """Links may have changed since the submit, so a member's paths are checked again."""
        if access:
            access.require_folders(spec)
        spec = spec.model_copy(deep=True)
        notes: list[str] = []
        warnings: list[str] = []
        base = None
        if spec.model.base:
            doing("fetching the model that it starts from")
            with blaming("model.from"):
                spec, base = self._base_model(spec, spec.model.base)
        teacher = None
        if spec.distill:
            doing("fetching its teacher")
            with blaming("distill.teacher"):
                spec, teacher = self._teacher(spec, spec.distill.teacher)

        doing("reading its sources")
        validation = self._scored(spec, spec.data.validation_sources, notes, access)
        test = self._scored(spec, spec.data.test_sources, notes, access)
        training = self._trained(spec, [*validation, *test], notes, access)
        notes += [each.coverage.note for each in training if each.coverage.note]
        warnings += [each.coverage.warning for each in training if each.coverage.warning]
        if len(training) > 1 and spec.data.sources[0].weight is None and not spec.train.epochs:
            doing("measuring its sources")
            for source, each in zip(spec.data.sources, training, strict=True):
                source.weight = float(self._corpora.size_of(each.entry.corpus))

        entries = [each.entry for each in (*training, *validation, *test)]
        scored_corpora = [entry.corpus for entry in entries[len(training) :]]
        tokenizer = self._chooser.choose(spec, base, entries[: len(training)], scored_corpora, doing)
        chosen = tokenizer
        if tokenizer and spec.data.special_tokens:
            tokenizer = self._chooser.with_special_tokens(tokenizer, spec.data.special_tokens)
        if chosen and tokenizer and base and not spec.checkpoint.start:
            self._fit_base(spec, base, chosen, tokenizer, notes, warnings)
        if tokenizer:
            tokenizer = self._settle_tokenizer(spec, tokenizer, [entry.corpus for entry in entries], notes)
        if teacher:
            self._check_teacher(spec, teacher, tokenizer, warnings)
        if spec.is_length_open:
            doing("measuring its examples")
            spec = self._lengths.fitted(spec, entries, tokenizer, notes)

        recipes = [_with_tokens(entry, spec, tokenizer) for entry in entries]
        if spec.data.transform:
            count = len(training)
            recipes[:count] = [_with_transform(each, spec, transform_code or {}) for each in recipes[:count]]
        planned = iter(self._planned(spec, [*training, *validation, *test], recipes))
        plan = DataPlan(
            tokenizer=tokenizer,
            eos_id=self._tokenizers.facts(tokenizer)[1] if tokenizer else None,
            sources=tuple(next(planned) for _ in training),
            validation=tuple(next(planned) for _ in validation),
            test=tuple(next(planned) for _ in test),
            base_model=base,
            teacher=teacher,
            stop_ids=self._chooser.stop_ids(tokenizer) if tokenizer else (),
        )
        return Pinned(spec, plan, recipes, notes, warnings)

    def _scored(
        self, spec: Spec, sources: Sequence[Source], notes: list[str], access: AccessPolicy | None
    ) -> list[_Chosen]:
        chosen = []
        for source in sources:
            corpus = self._corpora.pin(spec, source, notes, access, None)
            covered = coverage.of_scored(corpus, validation_bytes_each(spec, len(sources)), len(sources))
            selection = Selection(covered.blocks) if corpus.preparation > 2 else None
            chosen.append(_Chosen(source.name, CacheEntrySpec(corpus, None, 0.0, None, selection), covered))
        return chosen

    def _trained(
        self, spec: Spec, scored: Sequence[_Chosen], notes: list[str], access: AccessPolicy | None
    ) -> list[_Chosen]:
        data = spec.data
        held_out_files = HeldOutFiles(spec, access)
        corpora = [self._corpora.pin(spec, source, notes, access, held_out_files) for source in data.sources]
        held_out_sources = tuple(
            HeldOutSource(each.entry.corpus, each.coverage.blocks, each.coverage.scored_shards)
            for each in scored
        )
        shares = Shares(data.validation_share, data.test_share)
        chosen = []
        for source, corpus, exceptions in zip(
            data.sources, corpora, self._survey(corpora, shares), strict=True
        ):
            covered = coverage.of_training(source, corpus)
            if not shares.total:
                covered = covered._replace(scored_shards=0)
            selection = None
            if corpus.preparation > 2:
                cleaning = cleaning_of(source, corpus, self._read_task, access)
                listed = tuple(sorted(exceptions.items()))
                selection = Selection(covered.blocks, shares, listed, held_out_sources, cleaning)
            entry = CacheEntrySpec(corpus, None, data.held_out_share, None, selection)
            chosen.append(_Chosen(source.name, entry, covered))
        return chosen

    def _survey(self, corpora: Sequence[Corpus], shares: Shares) -> list[Exceptions]:
        if not shares.total:
            return [{} for _ in corpora]
        name = f"survey:{digest_of([corpus.key for corpus in corpora], shares)}"
        text = self._memos.once(name, lambda: msgspec.json.encode(exceptions_for(corpora, shares)).decode())
        return msgspec.json.decode(text, type=list[Exceptions])

    def _settle_tokenizer(
        self, spec: Spec, tokenizer: str, corpora: Sequence[Corpus], notes: list[str]
    ) -> str:
        """Gives it the chat template that the data needs, and the model a row for each of its ids."""
        chats = list(filter(self._corpora.has_chats, corpora))
        had_a_template = self._tokenizers.has_template(tokenizer)
        tokenizer = self._chooser.with_template(tokenizer, spec.data.chat_template, chats)
        lora = spec.model.lora
        is_first_chat = not had_a_template and self._tokenizers.get(tokenizer).chat_template == TURNS_TEMPLATE
        if is_first_chat and lora and lora.embeddings is None and not spec.checkpoint.start:
            lora.embeddings = True
            notes.append("LoRA trains the embeddings too, since the tokens for turns have yet to be learnt")
        try:
            spec.fit_vocabulary(self._tokenizers.facts(tokenizer)[0])
        except Conflict as conflict:
            raise DataError(f"model.vocab: {conflict}") from None
        return tokenizer

    def _planned(
        self, spec: Spec, sources: Sequence[_Chosen], recipes: Sequence[CacheEntrySpec]
    ) -> Iterator[PlannedSource]:
        for chosen, recipe in zip(sources, recipes, strict=True):
            corpus = recipe.corpus
            key = recipe.key
            self._index.open_entry(key, corpus, _label(spec, recipe), new_user=True)
            yield PlannedSource(
                name=chosen.name,
                key=key,
                recipe=recipe.id,
                window_tokens=chosen.coverage.window_tokens,
                validation_shards=chosen.coverage.scored_shards,
                tokenized=corpus.tokenized,
                examples=corpus.examples,
                corpus=corpus.content_key,
                preparation=corpus.preparation,
                reading=corpus.reading,
                scored_part=_scored_part(spec, recipe.selection, chosen.coverage),
            )

    def _fit_base(
        self, spec: Spec, base: str, chosen: str, tokenizer: str, notes: list[str], warnings: list[str]
    ) -> None:
        """Refuses a tokenizer that is not the model's, and makes room for tokens that were added to it.

        `chosen` is the tokenizer before it got the spec's special tokens.
        """
        model = spec.model
        size = self._tokenizers.facts(tokenizer)[0]
        is_own = spec.data.tokenizer in (None, model.base)
        own = chosen if is_own else self._chooser.own_of(base, str(model.base))
        if own is None:
            warnings.append(
                "model.from has no tokenizer, so nothing shows that data.tokenizer fits its weights"
            )
        elif own != chosen:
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

    def _check_teacher(self, spec: Spec, teacher: str, tokenizer: str | None, warnings: list[str]) -> None:
        assert spec.distill and spec.distill.size
        own = self._chooser.own_of(teacher, spec.distill.teacher)
        if own and tokenizer:
            require_teachers_ids(self._chooser.vocabulary(tokenizer), self._chooser.vocabulary(own))
        else:
            warnings.append(
                "one of the two has no tokenizer, so nothing shows that the teacher has these ids"
            )
        size = self._tokenizers.facts(tokenizer)[0] if tokenizer else spec.model.rows
        if size > spec.distill.size.vocab:
            raise DataError(f"distill.teacher: it has {spec.distill.size.vocab:,} ids, and the data {size:,}")

    def _base_model(self, spec: Spec, name: str) -> tuple[Spec, str]:
        """The weights of a run were put among the base models when this one was submitted."""
        if name.startswith((RUN_PREFIX, STORED_PREFIX)):
            config = self._stored_config(name)
            # A fork's model is its parent's, and that of own code has no stock config. Both are resolved.
            if spec.checkpoint.start or spec.model.inherited:
                return spec, stored_id(name)
            return adopt(spec, config), stored_id(name)
        origin = ModelOrigin.pinned(name)
        spec.model.base = origin.name
        spec.data.tokenizer = spec.data.tokenizer or origin.name
        return adopt(spec, origin.config()), self._copy_of(origin)

    def _teacher(self, spec: Spec, name: str) -> tuple[Spec, str]:
        """A new student takes its teacher's tokenizer, unless the spec names one."""
        assert spec.distill
        if name.startswith((RUN_PREFIX, STORED_PREFIX)):
            model_id = stored_id(name)
            config = self._stored_config(name)
            stored = self._bases.tokenizer_of(model_id)
            tokenizer = f"{STORED_PREFIX}{stored}" if stored else "none"
        else:
            origin = ModelOrigin.pinned(name)
            spec.distill.teacher = origin.name
            model_id = self._copy_of(origin)
            config = origin.config()
            tokenizer = origin.name
        spec = adopt_teacher(spec, config)
        if not (spec.data.tokenizer or spec.model.base):
            spec.data.tokenizer = tokenizer
        return spec, model_id

    def _stored_config(self, name: str) -> dict[str, Any]:
        path = self._bases.folder(stored_id(name)) / CONFIG
        if not path.exists():
            raise DataError(f"this service no longer has {name}")
        return read_object(path)

    def _copy_of(self, origin: ModelOrigin) -> str:
        """Returns its id among the base models."""
        if self._is_preview:
            return digest_of(sorted(origin.files()) if origin.is_local else origin.name)
        files = origin.files()
        model_id = digest_of(self._memos.digests(files.values()) if origin.is_local else origin.name)
        with self._memos.lock_of(model_id):
            self._bases.add(model_id, files, immutable=not origin.is_local)
        return model_id


def _with_tokens(entry: CacheEntrySpec, spec: Spec, tokenizer: str | None) -> CacheEntrySpec:
    return replace(
        entry,
        tokenizer=None if entry.corpus.tokenized else tokenizer,
        row_length=spec.train.seq_len if entry.corpus.examples else None,
    )


def _with_transform(entry: CacheEntrySpec, spec: Spec, code: Mapping[str, bytes]) -> CacheEntrySpec:
    corpus = entry.corpus
    if corpus.examples or corpus.tokenized:
        form = "chats or examples" if corpus.examples else "tokens"
        raise DataError(f"data.transform is for documents of text, and {corpus.location} holds {form}")
    data = spec.data
    function = str(data.transform).rpartition("/")[2]
    options = dict(sorted((data.options or {}).items()))
    return replace(entry, transform=Transform(function, options, spec.data_seed, dict(code)))


def _scored_part(spec: Spec, selection: Selection | None, covered: coverage.Coverage) -> str:
    """It is empty where older preparations score the same text, so that their runs can be compared."""
    if selection is None or (covered.is_scored_whole and not spec.train.eval_batches):
        return ""
    return digest_of(selection.blocks, selection.exceptions, covered.scored_shards)


def _label(spec: Spec, recipe: CacheEntrySpec) -> str | None:
    choice = spec.data.tokenizer
    if recipe.tokenizer is None:
        return None
    return f"trained, {choice.train:,}" if isinstance(choice, TrainTokenizer) else choice
