# mpt ppo sentiment: teaches distilgpt2 to continue any opening in a positive tone. Runs on a CPU.
output: runs/sentiment
model:
  path: distilbert/distilgpt2
data:
  train: ${here}/sentiment_train.txt
  eval: ${here}/sentiment_eval.txt
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  model_label: positive
rollout:
  prompts_per_step: 32
  max_new_tokens: 16
algorithm:
  kl_coef: 0.02
optim:
  lr: 5e-5
train:
  steps: 16
eval:
  pass_reward: 0.5
