# A classic GPT-2 for a laptop, trained with AdamW.
# Command:  lexkiln pretrain gpt2-tiny --data DATA --out RUN
# Cost:     1.2M tokens; 6 minutes on one CPU core
# Expected: val_loss 6.08 (2.30 bits per byte) on 16 MB of Wikipedia with 8,192 BPE ids; a unigram model has 7.28
model:
  family: gpt2
  layers: 4
  hidden: 256
  heads: 4
train:
  steps: 300
  seq_len: 256
  global_batch: 16
  micro_batch: 16
optimizer:
  kind: adamw
  lr: 0.002
  warmup_fraction: 0.1
