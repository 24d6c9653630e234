# GPT-2 XL.
# Command:  lexkiln pretrain gpt2-1.5b --data DATA --out RUN --ranks 8
# Cost:     1.56B parameters (50,257 ids), 31B tokens; fits 8 GPUs of 80 GB;
#           about 200 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 48
  hidden: 1600
  heads: 25
train:
  steps: 60000
  seq_len: 1024
  global_batch: 512
optimizer:
  kind: adamw
  lr: 0.0002
  warmup_fraction: 0.01
