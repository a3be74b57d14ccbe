# mpt ppo gsm8k_ppo: for one 80 GB GPU or more. GSM8K is by Cobbe et al. (OpenAI), under the MIT licence.
output: runs/gsm8k_ppo
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  columns: {prompt: question}
  as_chat: true
reward:
  function: ${here}/answers.py:correct
rollout:
  prompts_per_step: 256
  max_new_tokens: 512
algorithm:
  epochs: 1
  minibatches: 4
  kl_coef: 0.001
  advantage_args: {lam: 1.0}
critic:
  lr: 1e-5
train:
  steps: 300
  microbatch_tokens: 16384
eval:
  every: 25
  temperature: 0
