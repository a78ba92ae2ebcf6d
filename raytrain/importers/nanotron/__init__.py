"""nanotron, and brrr before it. A default that is spelled out in this package is nanotron's."""

from raytrain.importers.config import NO_EFFECT
from raytrain.importers.draft import SpecDraft
from raytrain.importers.nanotron.data import carry_data
from raytrain.importers.nanotron.model import carry_model
from raytrain.importers.nanotron.training import carry_training

_IRRELEVANT = {
    "tensor and pipeline layout": """
        parallelism.pp parallelism.pp_engine parallelism.tp parallelism.tp_* parallelism.*_parallel_size
        parallelism.moe_layer_recompute""",
    "fusion flags and bucket sizes": """
        model.ddp_bucket_cap_mb optimizer.torch_adam_is_fused optimizer.*.torch_adam_is_fused""",
    "gradients are always summed in fp32": "optimizer.accumulate_grad_in_fp32",
    "raytrain stores and resumes checkpoints itself": """
        checkpoints.checkpoints_path* checkpoints.save_final_state checkpoints.load_lr_scheduler
        checkpoints.load_optimizer checkpoints.s3 s3_upload general.step general.consumed_train_*""",
    "logging, profiling and benchmarks": """
        general.project general.ignore_sanity_checks general.benchmark_csv_path logging.log_level*
        logging.tensorboard_logger logging.wandb_logger experiment_logger metrics_logging lighteval
        checkpoints.lighteval profile profiler""",
    NO_EFFECT: "tokenizer.tokenizer_max_length",
}


def convert(draft: SpecDraft) -> None:
    carry_model(draft)
    carry_data(draft)
    carry_training(draft)
    for section in ("tokenizer", "checkpoints", "logging", "optimizer", "data_stages", "data"):
        draft.config.is_on(section)  # an empty one is known, and says nothing
    draft.config.ignore_all(_IRRELEVANT)
