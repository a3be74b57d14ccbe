# torchrun --nproc-per-node 8 -m mpt grpo grpo_qwen3_5: all of Qwen3.5-9B's text model, on one node of eight 80 GB GPUs.
output: runs/grpo_qwen3_5
model:
  path: Qwen/Qwen3.5-9B
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  columns: {prompt: question}
  as_chat: true
  max_prompt_tokens: 512
reward:
  function: ${here}/answers.py:correct
rollout:
  prompts_per_step: 64
  samples_per_prompt: 8
  max_new_tokens: 2048
parallel:
  tp: 2
train:
  steps: 200
  microbatch_tokens: 8192
  recompute: true
