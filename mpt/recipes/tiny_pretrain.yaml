# mpt pretrain tiny_pretrain: pretrains a two-layer Llama on synthetic reviews. First: mpt preprocess tiny_preprocess
output: runs/tiny_pretrain
model:
  path: ${here}/tiny_model.json
  random_init: true
data:
  train: runs/tiny_tokens
  split: 900,50,50
  sequence_length: 64
optim:
  lr: 5e-3
  schedule: cosine
  warmup_steps: 10
  decay_steps: 100
  min_lr_ratio: 0.1
train:
  steps: 100
  batch_size: 8
