"""Scoring models."""

import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from raytrain.client.base import Base
from raytrain.types.runs import RunDetail
from raytrain.types.scores import Scores, WrittenAnswers
from raytrain.utils.formatting import shortened

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress
    from raytrain.spec.sections.evaluation import Evaluation

Named: TypeAlias = str | os.PathLike[str]


class EvaluationMethods(Base):
    def evaluate(
        self,
        models: Named | Sequence[Named],
        tasks: Named | Sequence[Named | Mapping[str, Any]],
        *,
        owner: str | None = None,
        after: Sequence[str] = (),
        progress: "Progress" = lambda *_: None,
        **settings: Any,
    ) -> RunDetail:
        """Queues it. The settings are the options of `raytrain eval`, such as `steps` and `limit`."""
        spec = evaluation_of(models, tasks, settings)
        if not self._connection.is_own:
            from raytrain.client.uploads import with_uploads

            spec = with_uploads(self._connection, spec, progress, {})
        body = {
            "spec": spec.to_json(),
            "owner": owner or self.own_name(),
            "after": after,
        }
        return self._call(RunDetail, "POST", "/evaluations", body, {"Idempotency-Key": secrets.token_hex(16)})

    def scores(self, run: str) -> Scores:
        """An evaluation's results so far, or every score of a run's own steps."""
        return self._call(Scores, "GET", self._path(run, "scores"))

    def answers(
        self,
        run: str,
        task: str | None = None,
        *,
        model: str | None = None,
        step: int | None = None,
        wrong: bool = False,
        limit: int | None = None,
    ) -> WrittenAnswers:
        """What a model wrote for each item of a task. Name the task or the model where there are several."""
        path = self._path(run, "answers")
        return self._call(
            WrittenAnswers, "GET", path, task=task, model=model, step=step, wrong=wrong, limit=limit
        )


def evaluation_of(
    models: Named | Sequence[Named],
    tasks: Named | Sequence[Named | Mapping[str, Any]],
    settings: Mapping[str, Any],
) -> "Evaluation":
    """A word is a file only if one has that name, and a folder only if that holds a model."""
    from raytrain.spec.loading import Origins, anchor_paths, parse_evaluation

    def task(given: Named | Mapping[str, Any]) -> Any:
        if isinstance(given, Mapping):
            return dict(given)
        is_local = os.path.lexists(given) and Path(given).suffix not in (".yaml", ".yml")
        return {"path": os.fspath(given)} if is_local else os.fspath(given)

    names = [os.fspath(each) for each in ([models] if isinstance(models, str | os.PathLike) else models)]
    values = {
        "name": shortened(f"eval-{Path(names[0]).name}", 100) if names else "eval",
        "models": [{"name": each} for each in names],
        "tasks": [task(each) for each in ([tasks] if isinstance(tasks, str | os.PathLike) else tasks)],
    }
    spec = parse_evaluation(values | {key: value for key, value in settings.items() if value is not None})
    anchor_paths(spec, Path.cwd(), Origins(""))
    for model, name in zip(spec.models, names, strict=True):
        if "/" not in name and not Path(name, "config.json").exists():
            model.name = name
    return spec
