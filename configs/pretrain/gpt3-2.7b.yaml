# The shape of GPT-3 2.7B, with dense attention in every layer.
# Command:  deepspeed --hostfile HOSTS --module lexkiln pretrain gpt3-2.7b --data DATA --out RUN
# Cost:     2.65B parameters (50,257 ids), 300B tokens; fits 32 GPUs of 80 GB;
#           about 3,300 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 32
  hidden: 2560
  heads: 32
train:
  steps: 286000
  seq_len: 2048
  global_batch: 512
optimizer:
  kind: adamw
  lr: 0.00016
  warmup_fraction: 0.01
