"""What TRL's and verl's keys are called in mpt, for the error about an unknown key."""

from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple


class Counterpart(NamedTuple):
    """The names of one setting. Each field lists its names with spaces between them."""

    mpt: str
    """The first of these that the command has is suggested. It is empty if mpt needs no key."""
    trl: str = ""
    verl: str = ""
    """Without the leading `actor_rollout_ref.`."""
    note: str = ""


_GLOBAL = "It counts over all ranks, and train.microbatch_tokens decides the memory."
_NO_ACCUMULATION = "A step's size is set over all ranks, and train.microbatch_tokens cuts it into passes."
COUNTERPARTS = (
    # The run.
    Counterpart("output", "output_dir", "trainer.default_local_dir"),
    Counterpart("train.steps", "max_steps", "trainer.total_training_steps"),
    Counterpart("train.epochs", "num_train_epochs", "trainer.total_epochs"),
    Counterpart("train.seed", "seed data_seed", "data.seed"),
    Counterpart("train.precision", "bf16 fp16 dtype", "rollout.dtype actor.megatron.dtype"),
    Counterpart("train.recompute", "gradient_checkpointing", "model.enable_gradient_checkpointing"),
    Counterpart(
        "train.offload",
        verl="actor.fsdp_config.param_offload actor.fsdp_config.optimizer_offload ref.fsdp_config.param_offload "
        "actor.megatron.param_offload actor.megatron.optimizer_offload",
    ),
    Counterpart("train.batch_size rollout.prompts_per_step", "per_device_train_batch_size", note=_GLOBAL),
    Counterpart("rollout.prompts_per_step train.batch_size", verl="data.train_batch_size"),
    Counterpart(
        "train.microbatch_tokens",
        "gradient_accumulation_steps per_device_eval_batch_size",
        "actor.ppo_max_token_len_per_gpu actor.ppo_micro_batch_size actor.ppo_micro_batch_size_per_gpu "
        "actor.use_dynamic_bsz ref.log_prob_micro_batch_size_per_gpu rollout.log_prob_micro_batch_size_per_gpu "
        "critic.ppo_micro_batch_size_per_gpu critic.ppo_max_token_len_per_gpu",
        _NO_ACCUMULATION,
    ),
    Counterpart(
        "train.init_from",
        "resume_from_checkpoint",
        "trainer.resume_from_path trainer.resume_mode",
        "That forks another run. To resume this one, run the same command again.",
    ),
    Counterpart("train.load_balancing_coef", "router_aux_loss_coef"),
    Counterpart("checkpoint.every", "save_steps save_strategy", "trainer.save_freq"),
    Counterpart("checkpoint.keep", "save_total_limit", "trainer.max_actor_ckpt_to_keep"),
    Counterpart("eval.every", "eval_steps eval_strategy", "trainer.test_freq"),
    Counterpart("eval.metric", "metric_for_best_model"),
    Counterpart("eval.lower_is_better", "greater_is_better", note="It says the opposite."),
    Counterpart("eval.samples_per_prompt", "num_generations_eval", "rollout.val_kwargs.n"),
    Counterpart("eval.temperature", verl="rollout.val_kwargs.temperature rollout.val_kwargs.do_sample"),
    Counterpart("eval.top_p", verl="rollout.val_kwargs.top_p"),
    Counterpart("eval.top_k", verl="rollout.val_kwargs.top_k"),
    Counterpart("log.wandb", "report_to", "trainer.logger", "There is log.tensorboard too."),
    Counterpart("log.wandb", verl="trainer.project_name"),
    Counterpart("output", "run_name", "trainer.experiment_name", "A run has the name of its folder."),
    Counterpart("log.profile_steps", verl="global_profiler.steps"),
    Counterpart("rollout.save", "log_completions", "trainer.rollout_data_dir"),
    # Models.
    Counterpart("model.path", "model_name_or_path", "model.path"),
    Counterpart("critic.path", verl="critic.model.path"),
    Counterpart("teacher.path", "teacher_model_name_or_path", "distillation.teacher_models.teacher_model.model_path"),
    Counterpart("lora.rank", "lora_r use_peft peft_config", "model.lora_rank model.lora.rank"),
    Counterpart("lora.alpha", "lora_alpha", "model.lora_alpha model.lora.alpha"),
    Counterpart("lora.targets", "lora_target_modules", "model.target_modules"),
    Counterpart("lora.path", verl="model.lora_adapter_path"),
    Counterpart("parallel.tp", verl="actor.megatron.tensor_model_parallel_size"),
    Counterpart("rollout.tp parallel.tp", "vllm_tensor_parallel_size", "rollout.tensor_model_parallel_size"),
    Counterpart("parallel.pp", verl="actor.megatron.pipeline_model_parallel_size"),
    Counterpart("parallel.virtual_stages", verl="actor.megatron.virtual_pipeline_model_parallel_size"),
    Counterpart("parallel.ep", verl="actor.megatron.expert_model_parallel_size"),
    Counterpart("parallel.cp", verl="actor.megatron.context_parallel_size actor.ulysses_sequence_parallel_size"),
    Counterpart("parallel.timeout", "ddp_timeout", "nccl_timeout"),
    # The optimizer.
    Counterpart("optim.lr", "learning_rate", "actor.optim.lr"),
    Counterpart("critic.lr", verl="critic.optim.lr"),
    Counterpart("optim.schedule", "lr_scheduler_type", "actor.optim.lr_scheduler_type actor.optim.lr_decay_style"),
    Counterpart("optim.warmup_steps", "warmup_steps", "actor.optim.lr_warmup_steps"),
    Counterpart("optim.warmup_ratio", verl="actor.optim.lr_warmup_steps_ratio"),
    Counterpart("optim.weight_decay", "weight_decay", "actor.optim.weight_decay"),
    Counterpart("optim.clip_norm", "max_grad_norm", "actor.grad_clip actor.optim.clip_grad"),
    Counterpart("optim.beta1", "adam_beta1"),
    Counterpart("optim.beta2", "adam_beta2"),
    Counterpart("optim.eps", "adam_epsilon"),
    # Data.
    Counterpart("data.train", "dataset_name train_dataset", "data.train_files"),
    Counterpart("data.eval", "eval_dataset", "data.val_files"),
    Counterpart("data.shuffle", "shuffle_dataset"),
    Counterpart("data.columns.text", "dataset_text_field"),
    Counterpart("data.columns.prompt", verl="data.prompt_key"),
    Counterpart("data.max_tokens", "max_length"),
    Counterpart("data.max_prompt_tokens", verl="data.max_prompt_length rollout.prompt_length"),
    Counterpart("data.overlong", "truncation_mode", "data.truncation data.filter_overlong_prompts"),
    Counterpart("data.chat_template", "chat_template_path", "model.custom_chat_template"),
    Counterpart("data.chat_template_kwargs", "chat_template_kwargs", "data.apply_chat_template_kwargs"),
    # Sampling.
    Counterpart("rollout.samples_per_prompt", "num_generations", "rollout.n"),
    Counterpart("rollout.prompts_per_step", "generation_batch_size", note="It counts prompts, not samples."),
    Counterpart("rollout.max_new_tokens", "max_completion_length", "data.max_response_length rollout.response_length"),
    Counterpart("rollout.temperature", "temperature", "rollout.temperature"),
    Counterpart("rollout.top_p", "top_p", "rollout.top_p"),
    Counterpart("rollout.top_k", "top_k", "rollout.top_k"),
    Counterpart("rollout.cache_gib", "vllm_gpu_memory_utilization", "rollout.gpu_memory_utilization", "It is in GiB."),
    Counterpart("rollout.max_batch", verl="rollout.max_num_seqs"),
    Counterpart("rollout.prefill_tokens", verl="rollout.max_num_batched_tokens"),
    Counterpart("rollout.prefix_cache", verl="rollout.enable_prefix_caching"),
    Counterpart("rollout.cuda_graphs", verl="rollout.enforce_eager", note="It says the opposite."),
    Counterpart("rollout.tools", "tools", "rollout.multi_turn.tool_config_path rollout.multi_turn.function_tool_path"),
    Counterpart("rollout.environment", "environment_factory"),
    Counterpart("rollout.max_turns", "max_tool_calling_iterations", note="Add one, for the final answer."),
    Counterpart("rollout.max_turns", verl="rollout.multi_turn.max_assistant_turns"),
    # Rewards and the algorithm.
    Counterpart(
        "reward.function",
        "reward_funcs reward_weights",
        "custom_reward_function.path custom_reward_function.name "
        "reward.custom_reward_function.path reward.custom_reward_function.name",
        "It takes file.py:name, or a mapping of those to weights.",
    ),
    Counterpart("reward.model", verl="reward_model.model.path reward.reward_model.model_path"),
    Counterpart("reward.workers", verl="reward.num_workers"),
    Counterpart("algorithm.beta algorithm.kl_coef", "beta"),
    Counterpart("algorithm.kl_coef", verl="actor.kl_loss_coef algorithm.kl_ctrl.kl_coef"),
    Counterpart("algorithm.kl_in", verl="actor.use_kl_loss algorithm.use_kl_in_reward"),
    Counterpart("algorithm.kl_target", verl="algorithm.kl_ctrl.target_kl"),
    Counterpart("algorithm.kl_horizon", verl="algorithm.kl_ctrl.horizon"),
    Counterpart("algorithm.epochs", "num_iterations", "actor.ppo_epochs"),
    Counterpart(
        "algorithm.minibatches",
        "steps_per_generation",
        "actor.ppo_mini_batch_size",
        "It is the number of updates in a pass over the step's samples.",
    ),
    Counterpart("algorithm.advantage", verl="algorithm.adv_estimator"),
    Counterpart("algorithm.advantage", "multi_objective_aggregation", note="normalize_then_sum is gdpo."),
    Counterpart("algorithm.advantage_args.scale", "scale_rewards", "algorithm.norm_adv_by_std_in_grpo"),
    Counterpart("algorithm.advantage_args.gamma", verl="algorithm.gamma"),
    Counterpart("algorithm.advantage_args.lam", verl="algorithm.lam"),
    Counterpart("algorithm.loss", "loss_type importance_sampling_level", "actor.policy_loss.loss_mode"),
    Counterpart("algorithm.loss_args.mean_of_samples", verl="actor.loss_agg_mode"),
    Counterpart("algorithm.loss_args.clip", "epsilon", "actor.clip_ratio actor.clip_ratio_low"),
    Counterpart("algorithm.loss_args.clip_high", "epsilon_high", "actor.clip_ratio_high"),
    Counterpart("algorithm.loss_args.entropy_coef", "entropy_coef", "actor.entropy_coeff"),
    Counterpart("algorithm.loss_args.temperature_pos", "sapo_temperature_pos", "actor.tau_pos"),
    Counterpart("algorithm.loss_args.temperature_neg", "sapo_temperature_neg", "actor.tau_neg"),
    Counterpart("algorithm.value_clip", verl="critic.cliprange_value"),
    Counterpart("algorithm.mask_cut_samples", "mask_truncated_completions"),
    Counterpart(
        "algorithm.dynamic_sampling", verl="algorithm.filter_groups.enable algorithm.filter_groups.max_num_gen_batches"
    ),
    Counterpart("algorithm.routing_replay", verl="rollout.enable_rollout_routing_replay"),
    # What mpt needs no key for.
    Counterpart("", "use_vllm vllm_mode", "rollout.name", "Generation is built in."),
    Counterpart("", "packing padding_free", "model.use_remove_padding", "Tokens are always packed without padding."),
    Counterpart("", "use_liger_kernel", "model.use_liger model.use_fused_kernels", "The kernels are always fused."),
    Counterpart("", "logging_steps", note="Every step is logged."),
    Counterpart("", verl="trainer.nnodes trainer.n_gpus_per_node", note="Give torchrun --nnodes and --nproc-per-node."),
)
_VERL_PREFIX = "actor_rollout_ref."
_MAX_DEPTH = 5


def foreign_key_hint(key: str, value: Any, known: Container[str]) -> str:
    """Sentences on the counterpart of a key from TRL or verl, or nothing. `known` has the command's keys.

    A section of verl's nested YAML arrives as one key with a mapping, so the keys inside it are tried too.
    """
    for name in _names_in(key, value, _MAX_DEPTH):
        # Hydra, which reads verl's keys, marks added ones with plus signs.
        bare = name.lstrip("+").removeprefix(_VERL_PREFIX)
        for counterpart in COUNTERPARTS:
            library = "TRL" if name in counterpart.trl.split() else "verl" if bare in counterpart.verl.split() else None
            own = next((each for each in counterpart.mpt.split() if _is_known(each, known)), None)
            if library and own:
                return f" For {library}'s {name}, use {own}. {counterpart.note}".rstrip()
            if library and not counterpart.mpt:
                return f" Leave out {library}'s {name}. {counterpart.note}"
    return ""


def _is_known(key: str, known: Container[str]) -> bool:
    """An entry of a mapping, such as algorithm.loss_args.clip, is known if the mapping is."""
    return key in known or key.rpartition(".")[0] in known


def _names_in(key: str, value: Any, depth: int) -> Iterator[str]:
    yield key
    if depth and isinstance(value, Mapping):
        for name, item in value.items():
            yield from _names_in(f"{key}.{name}", item, depth - 1)
