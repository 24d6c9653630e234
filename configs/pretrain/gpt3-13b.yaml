# The shape of GPT-3 13B, with dense attention in every layer.
# Command:  deepspeed --hostfile HOSTS --module lexkiln pretrain gpt3-13b --data DATA --out RUN
# Cost:     12.85B parameters (50,257 ids), 300B tokens; fits 128 GPUs of 80 GB;
#           about 16,000 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 40
  hidden: 5120
  heads: 40
train:
  steps: 143000
  seq_len: 2048
  global_batch: 1024
optimizer:
  kind: adamw
  lr: 0.00010
  warmup_fraction: 0.01
