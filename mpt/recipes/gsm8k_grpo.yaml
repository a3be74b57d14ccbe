# mpt grpo gsm8k_grpo: for one 80 GB GPU or more. GSM8K is by Cobbe et al. (OpenAI), under the MIT licence.
output: runs/gsm8k_grpo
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
  prompts_per_step: 64
  max_new_tokens: 512
train:
  steps: 300
  microbatch_tokens: 16384
eval:
  every: 25
  temperature: 0
