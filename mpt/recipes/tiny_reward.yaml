# mpt reward tiny_reward: turns distilgpt2 into a reward model that prefers the positive ending of a synthetic review.
output: runs/tiny_reward
model:
  path: distilbert/distilgpt2
data:
  train: ${here}/tiny_pairs_train.jsonl
  eval: ${here}/tiny_pairs_eval.jsonl
optim:
  lr: 5e-5
train:
  steps: 15
  batch_size: 8
