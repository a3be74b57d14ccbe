# mpt sft tiny_sft: fine-tunes distilgpt2 on the positive endings of 60 synthetic reviews.
output: runs/tiny_sft
model:
  path: distilbert/distilgpt2
data:
  train: ${here}/tiny_pairs_train.jsonl
  eval: ${here}/tiny_pairs_eval.jsonl
  columns:
    completion: chosen
optim:
  lr: 5e-5
train:
  steps: 15
  batch_size: 8
