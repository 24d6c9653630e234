# A modern GPT with the depth and width of GPT-2 124M.
# Command:  lexkiln pretrain gpt-small --data DATA --out RUN --ranks 8
# Cost:     162.2M parameters (50,257 ids), 5B tokens; fits 8 GPUs of 80 GB;
#           about 3 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
revision: 2
model:
  family: qwen3
  embedding_norm: true
  layers: 12
  hidden: 768
  heads: 12
train:
  steps: 10000
  seq_len: 1024
  global_batch: 512
optimizer: # The rates and the weight decay are what the scaling rules give for this model, budget and batch.
  kind: muon
  lr: 0.0026
  embedding_lr_scale: 69
  weight_decay: 0.15
  schedule: linear
  warmup_fraction: 0.02
  hold_fraction: 0.38
  final_lr_scale: 0.25
  average_fraction: 0.04
