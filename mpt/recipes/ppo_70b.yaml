# torchrun --nnodes 8 --nproc-per-node 8 ... -m mpt ppo ppo_70b: for 8, 12, 16 or more nodes of eight 80 GB GPUs.
output: runs/ppo_70b
model:
  path: meta-llama/Llama-3.1-70B-Instruct
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  columns: {prompt: question}
  as_chat: true
  max_prompt_tokens: 512
reward:
  function: ${here}/answers.py:correct
rollout:
  prompts_per_step: 512
  max_new_tokens: 1024
algorithm:
  epochs: 1
  minibatches: 4
  kl_coef: 0.001
critic:
  lr: 1e-5
parallel:
  tp: 8
  pp: 4
train:
  steps: 200
  microbatch_tokens: 8192
  recompute: true
