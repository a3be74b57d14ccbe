# mpt grpo grpo_30b_a3b_lora: a mixture of experts on one 80 GB GPU, with adapters on its attention.
output: runs/grpo_30b_a3b_lora
model:
  path: Qwen/Qwen3-30B-A3B
lora:
  rank: 16
  targets: [q_proj, k_proj, v_proj, o_proj]
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  columns: {prompt: question}
  as_chat: true
  max_prompt_tokens: 512
reward:
  function: ${here}/answers.py:correct
rollout:
  prompts_per_step: 6
  samples_per_prompt: 8
  max_new_tokens: 2048
optim:
  lr: 1e-5
train:
  steps: 200
  recompute: true
