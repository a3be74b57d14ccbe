# mpt grpo calculator: multi-turn episodes with a tool, on synthetic sums. Runs on a CPU.
output: runs/calculator
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
data:
  train: ${here}/calculator_train.jsonl
  eval: ${here}/calculator_eval.jsonl
reward:
  function: ${here}/answers.py:correct
rollout:
  function: ${here}/calculator.py:run
  prompts_per_step: 4
  max_new_tokens: 40
optim:
  lr: 3e-4
train:
  steps: 10
