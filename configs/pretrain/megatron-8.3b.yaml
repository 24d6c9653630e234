# The largest GPT of the Megatron-LM paper.
# Command:  deepspeed --hostfile HOSTS --module lexkiln pretrain megatron-8.3b --data DATA --out RUN
# Cost:     8.31B parameters (50,257 ids), 157B tokens; fits 64 GPUs of 80 GB;
#           about 5,400 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 72
  hidden: 3072
  heads: 32
train:
  steps: 300000
  seq_len: 1024
  global_batch: 512
optimizer:
  kind: adamw
  lr: 0.00015
  warmup_fraction: 0.01
  weight_decay: 0.01
