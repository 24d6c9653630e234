# BERT-large, with whole-word masking.
# Command:  lexkiln pretrain bert-large --data DATA --out RUN --ranks 8
# Cost:     336.2M parameters (30,522 ids), 66B tokens; fits 8 GPUs of 80 GB;
#           about 83 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: bert
  layers: 24
  hidden: 1024
  heads: 16
  dropout: 0.1
  attention_dropout: 0.0
objective:
  pairs: next
  whole_words: true
train:
  steps: 125000
  seq_len: 512
  global_batch: 1024
optimizer:
  kind: adamw
  lr: 0.0002
  warmup_fraction: 0.05
  weight_decay: 0.01
  beta2: 0.98
  eps: 1.0e-6
  schedule: linear
  final_lr_scale: 0.0
