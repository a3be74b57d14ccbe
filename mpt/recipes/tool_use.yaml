# mpt grpo tool_use: teaches a small chat model to call a tool for products, on synthetic data. Runs on a CPU.
output: runs/tool_use
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
data:
  train: ${here}/tool_use_train.jsonl
  eval: ${here}/tool_use_eval.jsonl
  chat_template: ${here}/chatml_tools.jinja
reward:
  function: ${here}/answers.py:correct
rollout:
  tools:
    - ${here}/multiply.py:multiply
  max_turns: 2
  prompts_per_step: 2
  max_new_tokens: 80
optim:
  lr: 5e-4
train:
  steps: 10
eval:
  every: 10
