# mpt dpo tiny_dpo: teaches distilgpt2 with DPO to prefer the positive ending of a synthetic review.
output: runs/tiny_dpo
model:
  path: distilbert/distilgpt2
data:
  train: ${here}/tiny_pairs_train.jsonl
  eval: ${here}/tiny_pairs_eval.jsonl
optim:
  lr: 1e-5
train:
  steps: 15
  batch_size: 8
