# DistilBERT. Add `--set objective.teacher=MODEL`, and prepare the data with that model's tokenizer.
# Command:  lexkiln pretrain distilbert-base --data DATA --out RUN --ranks 8
# Cost:     67.0M parameters (30,522 ids), 10B tokens; fits 8 GPUs of 80 GB;
#           about 2 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: distilbert
  layers: 6
  hidden: 768
  heads: 12
  dropout: 0.1
  attention_dropout: 0.0
train:
  steps: 20000
  seq_len: 512
  global_batch: 1024
optimizer:
  kind: adamw
  lr: 0.0005
  warmup_fraction: 0.05
  weight_decay: 0.01
  beta2: 0.98
  eps: 1.0e-6
  schedule: linear
  final_lr_scale: 0.0
