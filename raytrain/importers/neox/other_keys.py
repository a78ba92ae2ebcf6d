"""The keys of GPT-NeoX and DeepSpeed that have no place in a spec. One that is not here is unknown."""

from typing import Any

from raytrain.importers.config import NO_EFFECT, Config

_NEXT_TOKEN = "the run predicts every next token of plain packed text"
_TRANSFORM = "data.transform makes pause tokens, as in examples/transforms/pause.yaml"
_DEEPSPEED = "this DeepSpeed feature has no counterpart"

# For each key: what happens without it, and the values at which it does nothing.
_FEATURES: dict[str, tuple[Any, ...]] = {
    "dataset_type": (f"a fork's own kind of dataset; {_NEXT_TOKEN}. {_TRANSFORM}",),
    "dataset_cfg": ("a setting of dataset_type",),
    "dataset_impl": (_NEXT_TOKEN, "gpt2"),
    "train_impl": (_NEXT_TOKEN, "normal"),
    "pack_impl": (_NEXT_TOKEN, "packed"),
    **{
        f"{side}{part}_{kind}data_paths": (_NEXT_TOKEN,)
        for side, kinds in (("", ("label_", "reward_")), ("pos_", ("", "label_")), ("neg_", ("", "label_")))
        for kind in kinds
        for part in ("train", "valid", "test")
    },
    "label_data_paths": (_NEXT_TOKEN,),
    "train_epochs": ("the length is train_iters",),
    "iteration": ("the run starts at step 0", 0),
    "z_loss": ("the loss has no such term", 0),
    "use_mup": ("the standard parametrisation is used", False),
    "use_bnb_optimizer": ("AdamW keeps its state in fp32, not in 8 bits", False),
    "fp16_lm_cross_entropy": ("the loss is computed in fp32", False),
    "opt_pos_emb_offset": ("positions start at 0", 0),
    "te_fp8_mha": ("nothing is computed in fp8", False),
    "sparse_attention": ("attention is dense",),
    "scheduler": ("the schedule comes from lr_decay_style",),
    "optimizer.params.bias_correction": ("AdamW always corrects its bias", True),
    "optimizer.params.adam_w_mode": ("weight decay is always decoupled", True),
    "optimizer.params.amsgrad": ("AdamW is used instead", False),
}
# Sections with a switch `enabled`.
_SECTIONS = {
    "soft_prompt_tuning": "all weights are trained, and no prompt",
    "curriculum_learning": "every step has the full sequence length",
    **dict.fromkeys(("amp", "data_efficiency", "compression_training", "elasticity"), _DEEPSPEED),
}
_ZERO_TUNING = """
    allgather_partitions *_bucket_size overlap_comm reduce_scatter contiguous_gradients cpu_offload* offload_*
    stage3_* sub_group_size round_robin_gradients load_from_fp32_weights elastic_checkpoint"""
_IRRELEVANT = {
    "fusion flags and kernels": """
        *_fusion use_flashattn_swiglu te_columnparallel te_rowparallel te_layernorm_mlp te_mha onnx_safe
        apply_query_key_layer_scaling attention_softmax_in_fp32 rotary_save_freqs_buffer
        use_cpu_initialization lazy_mpu_init""",
    "tensor and pipeline layout": """
        pipe_parallel_size model_parallel_size context_parallel_size pipe_partition_method sequence_parallel
        output_layer_parallelism is_pipe_parallel is_context_parallel requires_attention_mask""",
    "communication and memory": """
        zero_reduce_scatter zero_contiguous_gradients zero_*_bucket_size
        zero_allow_untested_optimizer fp32_allreduce prescale_gradients gradient_predivide_factor
        sparse_gradients communication_data_type data_types activation_checkpointing checkpoint_num_layers
        deepspeed_activation_checkpointing contiguous_checkpointing checkpoint_in_cpu synchronize_each_layer
        partition_activations fp16.auto_cast fp16.fp16""",
    "ZeRO's buckets and offloading": " ".join(f"zero_optimization.{name}" for name in _ZERO_TUNING.split()),
    "launcher and cluster": """
        hostfile include exclude num_nodes num_gpus global_num_gpus world_size rank local_rank master_port
        master_addr launcher force_multi detect_nvlink_pairs no_ssh_check comment account distributed_backend
        deepspeed deepspeed_mpi deepspeed_slurm deepspeed_jsrun deepscale deepscale_config user_script
        adlr_autoresume* autotuning autotuning_run git_hash config_files do_train do_valid do_test
        deepspeed_extra_args.ssh_port world_info node_rank enable_each_rank_log""",
    "data loading": """
        data_impl num_workers mmap_warmup use_shared_fs short_seq_prob allow_chopped merge_file
        weight_by_num_documents weighted_sampler_alpha""",
    "raytrain stores and resumes checkpoints itself": """
        save load checkpoint s3_path s3_chunk_size checkpoint_validation_with_forward_pass no_save_optim
        no_save_rng no_load_optim no_load_rng override_lr_scheduler use_checkpoint_lr_scheduler""",
    "logging and profiling": """
        log_dir log_grad_pct_zeros log_param_norm log_grad_norm log_optimizer_states log_gradient_noise_scale
        gradient_noise_scale_* steps_per_print wall_clock_breakdown dump_state flops_profiler comms_logger
        csv_monitor tensorboard wandb wandb_* use_comet comet_* memory_profiling* profile_step_*
        profile_backward peak_theoretical_tflops char_level_ppl deepspeed_extra_args.comms_logger
        deepspeed_extra_args.flops_profiler""",
    "text generation and benchmarks": """
        text_gen_type temperature top_p top_k return_logits maximum_tokens prompt_end sample_input_file
        sample_output_file num_samples recompute eval_results_prefix eval_tasks precompute_model_name""",
    "GPT-NeoX derives it from another key": """
        batch_size gas lr optimizer_type clip_grad zero_stage dynamic_loss_scale curriculum_seqlen""",
    "belongs to a part that this model lacks": """
        layernorm_epsilon rms_norm_epsilon scalenorm_epsilon rotary_pct rotary_emb_base rpe_* gmlp_attn_dim
        sparsity_config gpt_j_tied param_sharing_style mamba_* rwkv_* moe_* expert_interval use_tutel
        create_moe_param_group enable_expert_tensor_parallelism""",
    NO_EFFECT: """
        fp16.loss_scale fp16.loss_scale_window fp16.initial_scale_power fp16.hysteresis fp16.min_loss_scale
        fp16.consecutive_hysteresis loss_scale loss_scale_window hysteresis min_scale""",
}
# Settings that matter only while their feature is on.
_SETTINGS = {
    "use_mup": "mup_* coord_check save_base_shapes base_shapes_file",
    "train_impl": "dpo_* kto_* kl_* fp32_reinforce reinforce_leave_one_out",
    "te_fp8_mha": "te_fp8_*",
}


def judge_other_keys(config: Config) -> None:
    for key, (why, *off) in _FEATURES.items():
        config.lose_if_on(key, why, *off)
    for section, why in _SECTIONS.items():
        if config.has(f"{section}.enabled") and not config.is_on(f"{section}.enabled", False):
            config.ignore(section, NO_EFFECT)
        else:
            config.lose_if_on(section, why)
    for section in ("fp16", "bf16", "optimizer", "zero_optimization", "deepspeed_extra_args"):
        config.is_on(section)  # an empty one is known, and says nothing
    config.ignore_all(_IRRELEVANT)
    config.ignore_all({f"settings of {key}": patterns for key, patterns in _SETTINGS.items()})
