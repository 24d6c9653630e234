# ALBERT-base, with shared layers, a factorized embedding and sentence-order prediction.
# Command:  lexkiln pretrain albert-base --data DATA --out RUN --ranks 8
# Cost:     11.8M parameters (30,000 ids), 66B tokens; fits 8 GPUs of 80 GB;
#           about 23 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: albert
  layers: 12
  hidden: 768
  heads: 12
objective:
  pairs: order
train:
  steps: 125000
  seq_len: 512
  global_batch: 1024
optimizer:
  kind: adamw
  lr: 0.0004
  warmup_fraction: 0.05
  weight_decay: 0.01
  beta2: 0.98
  eps: 1.0e-6
  schedule: linear
  final_lr_scale: 0.0
