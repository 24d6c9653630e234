# RoBERTa-base: BERT without sentence pairs.
# Command:  lexkiln pretrain roberta-base --data DATA --out RUN --ranks 8
# Cost:     124.7M parameters (50,265 ids), 105B tokens; fits 8 GPUs of 80 GB;
#           about 37 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: roberta
  layers: 12
  hidden: 768
  heads: 12
  dropout: 0.1
  attention_dropout: 0.0
train:
  steps: 100000
  seq_len: 512
  global_batch: 2048
optimizer:
  kind: adamw
  lr: 0.0006
  warmup_fraction: 0.05
  weight_decay: 0.01
  beta2: 0.98
  eps: 1.0e-6
  schedule: linear
  final_lr_scale: 0.0
