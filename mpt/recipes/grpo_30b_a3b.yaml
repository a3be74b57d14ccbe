# torchrun --nnodes 2 --nproc-per-node 8 ... -m mpt grpo grpo_30b_a3b: a mixture of experts on two nodes of eight 80 GB GPUs.
output: runs/grpo_30b_a3b
model:
  path: Qwen/Qwen3-30B-A3B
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
  # Each node holds all experts once, so tokens never cross the network.
  ep: 8
train:
  steps: 200
  microbatch_tokens: 8192
  recompute: true
