# mpt distill distill_gpt2: gpt2 teaches distilgpt2 on the student's own continuations. Runs on a CPU.
output: runs/distill_gpt2
model:
  path: distilbert/distilgpt2
teacher:
  path: openai-community/gpt2
data:
  train: ${here}/sentiment_train.txt
  eval: ${here}/sentiment_eval.txt
rollout:
  prompts_per_step: 16
  samples_per_prompt: 2
  max_new_tokens: 16
optim:
  lr: 5e-5
train:
  steps: 10
eval:
  samples_per_prompt: 2
