# The shape of GPT-3 6.7B, with dense attention in every layer.
# Command:  deepspeed --hostfile HOSTS --module lexkiln pretrain gpt3-6.7b --data DATA --out RUN
# Cost:     6.66B parameters (50,257 ids), 300B tokens; fits 64 GPUs of 80 GB;
#           about 8,300 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 32
  hidden: 4096
  heads: 32
train:
  steps: 143000
  seq_len: 2048
  global_batch: 1024
optimizer:
  kind: adamw
  lr: 0.00012
  warmup_fraction: 0.01
