# A modern GPT of seven billion parameters.
# Command:  deepspeed --hostfile HOSTS --module lexkiln pretrain gpt-7b --data DATA --out RUN
# Cost:     6.76B parameters (50,257 ids), 168B tokens; fits 32 GPUs of 80 GB;
#           about 4,600 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
revision: 2
model:
  family: qwen3
  embedding_norm: true
  layers: 36
  hidden: 4096
  heads: 32
  kv_heads: 8
train:
  steps: 40000
  seq_len: 4096
  global_batch: 1024
optimizer: # The rates and the weight decay are what the scaling rules give for this model, budget and batch.
  kind: muon
  lr: 0.00083
  embedding_lr_scale: 160
  weight_decay: 0.12
  schedule: linear
  warmup_fraction: 0.02
  hold_fraction: 0.38
  final_lr_scale: 0.25
  average_fraction: 0.04
