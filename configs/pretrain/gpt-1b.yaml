# A modern GPT of a billion parameters.
# Command:  lexkiln pretrain gpt-1b --data DATA --out RUN --ranks 8
# Cost:     1.04B parameters (50,257 ids), 26B tokens; fits 8 GPUs of 80 GB;
#           about 100 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
revision: 2
model:
  family: qwen3
  embedding_norm: true
  layers: 18
  hidden: 2048
  heads: 16
  kv_heads: 8
train:
  steps: 25000
  seq_len: 2048
  global_batch: 512
optimizer: # The rates and the weight decay are what the scaling rules give for this model, budget and batch.
  kind: muon
  lr: 0.0012
  embedding_lr_scale: 110
  weight_decay: 0.13
  schedule: linear
  warmup_fraction: 0.02
  hold_fraction: 0.38
  final_lr_scale: 0.25
  average_fraction: 0.04
