# The resolved settings of an mpt run.
output: lora
kernels: auto
model:
  path: model
  random_init: false
  num_layers_unfrozen: null
lora:
  rank: 0
  alpha: null
  targets: null
  path: adapter
data:
  train: prompts.txt
  eval: null
  shuffle: true
  chat_template: null
  columns: {}
  overlong: error
  chat_template_kwargs: {}
  as_chat: false
  max_prompt_tokens: null
train:
  steps: 1
  seed: 0
  microbatch_tokens: null
  precision: fp32
  recompute: false
  fp8: false
  init_from: null
  offload: false
optim:
  lr: 0.01
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: constant
  warmup_steps: 0
  decay_steps: null
  min_lr_ratio: 0.0
  implementation: torch
parallel:
  tp: 1
  pp: 1
  virtual_stages: 1
  timeout: 1800.0
eval:
  every: 50
  metric: null
  lower_is_better: false
  function: null
  samples_per_prompt: 1
  pass_reward: 1.0
  temperature: null
  top_p: null
  top_k: null
  max_new_tokens: null
checkpoint:
  every: 50
  keep: 2
  background: true
log:
  tensorboard: false
  wandb: null
reward:
  function: null
  model: reward
  model_weight: 1.0
  model_label: null
  timeout: 600.0
rollout:
  cache_gib: null
  max_batch: 512
  prefill_tokens: 8192
  cuda_graphs: true
  engine: hybrid_engine
  prompts_per_step: 2
  samples_per_prompt: 2
  max_new_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: -1
  stop: []
  stop_ids: []
  ignore_eos: false
  save: false
  function: null
  max_staleness: 0
  new_tokens_per_chunk: 256
  servers: []
  weights_dir: null
  timeout: 600.0
  retries: 5
algorithm:
  epochs: 1
  minibatches: 1
  kl_coef: 0.05
  kl_in: loss
  kl_target: null
  kl_horizon: 10000.0
  loss: ppo
  loss_args: {}
  advantage: grpo
  advantage_args: {}
  whiten_advantages: false
  value_clip: 0.2
  value_coef: 1.0
  reward_clip: null
  reward_scale: 1.0
  length_buffer: 0
  length_penalty: 1.0
  dynamic_sampling: 0
reference:
  path: null
