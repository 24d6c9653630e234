# GPT-2 large.
# Command:  lexkiln pretrain gpt2-774m --data DATA --out RUN --ranks 8
# Cost:     774.0M parameters (50,257 ids), 31B tokens; fits 8 GPUs of 80 GB;
#           about 100 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 36
  hidden: 1280
  heads: 20
train:
  steps: 60000
  seq_len: 1024
  global_batch: 512
optimizer:
  kind: adamw
  lr: 0.00025
  warmup_fraction: 0.01
