"""Checks a teacher at the submit, with no weights read. Pinning checks it again, when all is known."""

from pathlib import Path
from typing import NamedTuple

from raytrain.archive.fetching import Fetcher
from raytrain.control.models.lineage import Planned
from raytrain.control.specs import spec_of
from raytrain.data.base_models import ModelOrigin, blaming
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.choice import require_teachers_ids
from raytrain.data.tokenizers.store import STORED_PREFIX, TokenizerStore, bytes_tokenizer
from raytrain.errors import SpecError
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.spec.configs import adopt_teacher
from raytrain.spec.sections.objectives import TEACHER_KEY
from raytrain.spec.sections.references import RUN_PREFIX, RunReference
from raytrain.spec.sections.sources import TrainTokenizer
from raytrain.store import Store


class _Tokenizer(NamedTuple):
    """What can be told of one now. Both parts may be unknown."""

    ids: dict[str, int] | None = None
    training: tuple[int, list[str]] | None = None  # its size and its sources, if raytrain trains it


class Teachers:
    def __init__(self, home: Home, store: Store, planned: Planned) -> None:
        self._home = home
        self._store = store
        self._planned = planned

    def checked(self, spec: Spec) -> Spec:
        """Returns the spec with the size of a teacher from a folder or the Hub. Check the access first."""
        if not spec.distill or spec.distill.teacher.startswith(STORED_PREFIX):
            return spec
        teacher = spec.distill.teacher
        with blaming("distill.teacher"):
            theirs = self._of_a_model(teacher)
            if not teacher.startswith(RUN_PREFIX):
                spec = adopt_teacher(spec, ModelOrigin(teacher).config())
        ours = self._of_a_spec(spec)
        if ours.ids and theirs.ids:
            # transformers may add tokens at the end of a tokenizer.json, which only pinning will see.
            size = min(len(ours.ids), len(theirs.ids))
            require_teachers_ids(_first(ours.ids, size), _first(theirs.ids, size))
        elif any(ours) and any(theirs) and ours.training != theirs.training:
            raise SpecError.at(
                TEACHER_KEY,
                "its tokenizer is not the student's, since one is trained anew. A new student takes the "
                "teacher's if data.tokenizer is left out",
            )
        return spec

    def _of_a_spec(self, spec: Spec) -> _Tokenizer:
        choice = spec.data.tokenizer
        if spec.checkpoint.start:
            return self._of_a_model(spec.checkpoint.start)
        if isinstance(choice, TrainTokenizer):
            return _Tokenizer(training=(choice.train, [source.location for source in spec.data.sources]))
        if choice == "bytes":
            return _Tokenizer(bytes_tokenizer().vocabulary)
        if choice is None:
            return self._of_a_model(spec.model.base or (spec.distill.teacher if spec.distill else ""))
        if choice == "none" or choice.startswith(STORED_PREFIX):
            return _Tokenizer()
        return self._of_a_model(str(Path(choice).parent) if choice.endswith("/tokenizer.json") else choice)

    def _of_a_model(self, name: str) -> _Tokenizer:
        if not name.startswith(RUN_PREFIX):
            return _Tokenizer(None if name.startswith(STORED_PREFIX) else ModelOrigin(name).vocabulary())
        run_id = RunReference.parse(name).name
        if run_id in self._planned:
            return self._of_a_spec(self._planned[run_id])
        if not self._store.runs.exists(run_id):
            return _Tokenizer()
        spec = spec_of(self._store, run_id)
        stored_plan = self._store.runs.data_plan(run_id)
        if not stored_plan:
            return self._of_a_spec(spec)
        tokenizer = DataPlan.from_json(stored_plan).tokenizer
        if not tokenizer:
            return _Tokenizer()
        Fetcher(self._home, self._store).under(run_id, self._home.tokenizers)
        ids = TokenizerStore(self._home.tokenizers).get(tokenizer).vocabulary
        return _Tokenizer(ids, self._training_behind(spec))

    def _training_behind(self, spec: Spec) -> tuple[int, list[str]] | None:
        """It follows runs alone, since a folder that one of them named may be gone."""
        if isinstance(spec.data.tokenizer, TrainTokenizer):
            return self._of_a_spec(spec).training
        parent = spec.checkpoint.start or spec.model.base or (spec.distill.teacher if spec.distill else "")
        return self._of_a_model(parent).training if parent.startswith(RUN_PREFIX) else None


def _first(ids: dict[str, int], size: int) -> dict[str, int]:
    return {token: number for token, number in ids.items() if number < size}
