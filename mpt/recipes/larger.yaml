# mpt grpo larger: teaches a small chat model to name the larger of two numbers, on synthetic data. Runs on a CPU.
output: runs/larger
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
data:
  train: ${here}/larger_train.jsonl
  eval: ${here}/larger_eval.jsonl
reward:
  function: ${here}/answers.py:correct
rollout:
  max_new_tokens: 8
optim:
  lr: 5e-4
train:
  steps: 40
eval:
  every: 10
  temperature: 0
