# The shape of GPT-3 175B, with dense attention in every layer.
# Command:  deepspeed --hostfile HOSTS --module lexkiln pretrain gpt3-175b --data DATA --out RUN
# Cost:     174.60B parameters (50,257 ids), 299B tokens; fits 1024 GPUs of 80 GB;
#           about 220,000 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 96
  hidden: 12288
  heads: 96
train:
  steps: 95000
  seq_len: 2048
  global_batch: 1536
optimizer:
  kind: adamw
  lr: 0.00006
  warmup_fraction: 0.01
