# GPT-2 medium.
# Command:  lexkiln pretrain gpt2-355m --data DATA --out RUN --ranks 8
# Cost:     354.8M parameters (50,257 ids), 21B tokens; fits 8 GPUs of 80 GB;
#           about 31 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 24
  hidden: 1024
  heads: 16
train:
  steps: 40000
  seq_len: 1024
  global_batch: 512
optimizer:
  kind: adamw
  lr: 0.0003
  warmup_fraction: 0.01
