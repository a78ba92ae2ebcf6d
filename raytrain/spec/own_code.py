"""What goes with a spec's own code, and what does not."""

from typing import TYPE_CHECKING

from raytrain.spec.sections.optimizer import SCALES
from raytrain.spec.values import Conflict

if TYPE_CHECKING:
    from raytrain.spec.schema import Spec

KEYS = (
    ("model", "factory"),
    ("model", "patch"),
    ("optimizer", "factory"),
    ("loss", "factory"),
    ("data", "transform"),
)
_FIRST_WEIGHTS = ("embedding_init", "embedding_offset", "head_init")


def check(spec: "Spec") -> None:
    model = spec.model
    train = spec.train
    optimizer = spec.optimizer
    if model.factory and model.patch:
        raise Conflict(("model", "patch"), "the spec has a model.factory: call the patch in there")
    if model.options and not (model.factory or model.patch):
        raise Conflict(
            ("model", "options"), "they are for a function, and there is no model.patch or factory"
        )
    for name in ("optimizer", "loss"):
        section = getattr(spec, name)
        if section and section.options and not section.factory:
            raise Conflict((name, "options"), f"they are for a factory, and there is no {name}.factory")

    has_own_loss = spec.loss and spec.loss.factory
    ruled_out = {
        ("train", "cuda_graph"): spec.has_factories and train.cuda_graph is True,
        ("train", "sparse_attention"): spec.has_factories and train.sparse_attention is True,
        ("train", "fused_loss"): (model.has_a_factory or has_own_loss) and train.fused_loss is True,
        ("train", "activation_checkpointing"): model.has_a_factory and train.activation_checkpointing,
        ("model", "lora"): model.has_a_factory and model.lora,
        ("optimizer", "shard"): optimizer.factory and optimizer.shard,
    }
    for key in _FIRST_WEIGHTS:
        ruled_out["model", key] = model.factory and getattr(model, key) is not None
    for key in (*SCALES, "muon_head"):
        ruled_out["optimizer", key] = optimizer.factory and getattr(optimizer, key)
    for full_key, is_ruled_out in ruled_out.items():
        if is_ruled_out:
            raise Conflict(full_key, "does not go with the spec's own factory")
    if model.factory and model.base:
        raise Conflict(
            ("model", "from"), "a factory builds new weights: leave model.factory out, or use model.patch"
        )


def what_cannot_apply(spec: "Spec") -> list[str]:
    """The defaults that a spec loses through its factories, for its user to be told at the submit."""
    notes = []
    if spec.recipe == "tuned" and spec.optimizer.factory and not spec.model.base:
        notes.append(
            "with optimizer.factory, the recipe `tuned` does not apply, and the defaults are classic's"
        )
    if spec.model.factory and spec.is_tuned:
        notes.append(
            "model.factory draws its own first weights, so the recipe's do not apply. model.patch keeps them"
        )
    automatic = [key for key in ("compile", "fused_loss", "cuda_graph") if getattr(spec.train, key) == "auto"]
    if spec.has_factories and automatic:
        paths = ", ".join(f"train.{key}" for key in automatic)
        advice = ". model.patch keeps the fast paths" if spec.model.factory else ""
        notes.append(f"with a factory, `auto` leaves these off: {paths}{advice}")
    return notes
