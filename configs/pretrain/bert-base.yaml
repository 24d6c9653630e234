# BERT-base, with masked language modeling and next-sentence prediction.
# Command:  lexkiln pretrain bert-base --data DATA --out RUN --ranks 8
# Cost:     110.1M parameters (30,522 ids), 66B tokens; fits 8 GPUs of 80 GB;
#           about 23 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured; Google's model of this shape averages 79.6 on GLUE's test sets
model:
  family: bert
  layers: 12
  hidden: 768
  heads: 12
  dropout: 0.1
  attention_dropout: 0.0
objective:
  pairs: next
train:
  steps: 125000
  seq_len: 512
  global_batch: 1024
optimizer:
  kind: adamw
  lr: 0.0004
  warmup_fraction: 0.05
  weight_decay: 0.01
  beta2: 0.98
  eps: 1.0e-6
  schedule: linear
  final_lr_scale: 0.0
