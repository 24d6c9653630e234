# Turing-NLG.
# Command:  deepspeed --hostfile HOSTS --module lexkiln pretrain turing-nlg-17b --data DATA --out RUN
# Cost:     17.18B parameters (50,257 ids), 157B tokens; fits 256 GPUs of 80 GB;
#           about 11,000 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: gpt2
  layers: 78
  hidden: 4256
  heads: 28
train:
  steps: 300000
  seq_len: 1024
  global_batch: 512
optimizer:
  kind: adamw
  lr: 0.00015
  warmup_fraction: 0.01
  weight_decay: 0.01
