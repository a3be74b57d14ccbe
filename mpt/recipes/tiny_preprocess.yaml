# mpt preprocess tiny_preprocess: trains a sentencepiece tokenizer on 300 synthetic one-line reviews, and tokenises them for tiny_pretrain.
output: runs/tiny_tokens
data:
  train: ${here}/tiny_text.txt
tokenizer:
  vocab_size: 500
