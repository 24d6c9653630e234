# A modern GPT with the depth and width of GPT-2 355M.
# Command:  lexkiln pretrain gpt-medium --data DATA --out RUN --ranks 8
# Cost:     406.5M parameters (50,257 ids), 10B tokens; fits 8 GPUs of 80 GB;
#           about 16 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
revision: 2
model:
  family: qwen3
  embedding_norm: true
  layers: 24
  hidden: 1024
  heads: 16
train:
  steps: 20000
  seq_len: 1024
  global_batch: 512
optimizer: # The rates and the weight decay are what the scaling rules give for this model, budget and batch.
  kind: muon
  lr: 0.0017
  embedding_lr_scale: 80
  weight_decay: 0.11
  schedule: linear
  warmup_fraction: 0.02
  hold_fraction: 0.38
  final_lr_scale: 0.25
  average_fraction: 0.04
