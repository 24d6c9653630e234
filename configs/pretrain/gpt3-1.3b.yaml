# The shape of GPT-3 1.3B, with dense attention in every layer.
# Command:  lexkiln pretrain gpt3-1.3b --data DATA --out RUN --ranks 8
# Cost:     1.32B parameters (50,257 ids), 300B tokens; fits 8 GPUs of 80 GB;
#           about 1,600 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 24
  hidden: 2048
  heads: 16
train:
  steps: 286000
  seq_len: 2048
  global_batch: 512
optimizer:
  kind: adamw
  lr: 0.00020
  warmup_fraction: 0.01
