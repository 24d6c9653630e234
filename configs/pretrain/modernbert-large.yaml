# ModernBERT-large, trained with Muon.
# Command:  lexkiln pretrain modernbert-large --data DATA --out RUN --ranks 8
# Cost:     395.9M parameters (50,368 ids), 52B tokens; fits 8 GPUs of 80 GB;
#           about 75 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: modernbert
  layers: 28
  hidden: 1024
  heads: 16
  mlp: 2624
objective:
  mask_rate: 0.3
train:
  steps: 50000
  seq_len: 1024
  global_batch: 1024
optimizer:
  kind: muon
  lr: 0.001
  weight_decay: 0.05
  schedule: linear
  warmup_fraction: 0.01
  hold_fraction: 0.4
  final_lr_scale: 0.0
