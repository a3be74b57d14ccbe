# mpt grpo grpo_qwen3_5_lora: Qwen3.5-9B on one 80 GB GPU, with adapters on all of its text model's projections.
output: runs/grpo_qwen3_5_lora
model:
  path: Qwen/Qwen3.5-9B
lora:
  rank: 16
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  columns: {prompt: question}
  as_chat: true
  max_prompt_tokens: 512
reward:
  function: ${here}/answers.py:correct
rollout:
  prompts_per_step: 16
  samples_per_prompt: 8
  max_new_tokens: 2048
optim:
  lr: 1e-5
train:
  steps: 200
  recompute: true
