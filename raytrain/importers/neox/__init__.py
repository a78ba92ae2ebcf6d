"""GPT-NeoX. A default that is spelled out in this package is GPT-NeoX's, or DeepSpeed's."""

from raytrain.importers.draft import SpecDraft
from raytrain.importers.neox.data import carry_data
from raytrain.importers.neox.model import carry_model
from raytrain.importers.neox.other_keys import judge_other_keys
from raytrain.importers.neox.training import carry_training


def convert(draft: SpecDraft) -> None:
    carry_model(draft)
    carry_data(draft)
    carry_training(draft)
    judge_other_keys(draft.config)
