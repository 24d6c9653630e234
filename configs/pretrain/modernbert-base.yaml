# ModernBERT-base, trained with Muon.
# Command:  lexkiln pretrain modernbert-base --data DATA --out RUN --ranks 8
# Cost:     149.7M parameters (50,368 ids), 52B tokens; fits 8 GPUs of 80 GB;
#           about 24 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: modernbert
  layers: 22
  hidden: 768
  heads: 12
objective:
  mask_rate: 0.3
train:
  steps: 50000
  seq_len: 1024
  global_batch: 1024
optimizer:
  kind: muon
  lr: 0.0015
  weight_decay: 0.05
  schedule: linear
  warmup_fraction: 0.01
  hold_fraction: 0.4
  final_lr_scale: 0.0
