# Continued pre-training of a published GPT on a new language or domain.
# Command:  lexkiln pretrain gpt-continued --init MODEL --data NEW=3 --data GENERAL=1 --out RUN --ranks 8
# Cost:     for Llama 3.2 1B, 1.24B parameters (128,256 ids), 2.1B tokens; fits 8 GPUs of 80 GB;
#           about 11 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
# GENERAL is text like the model's original data, which limits forgetting.
# --init replaces this section, which is the shape of Llama 3.2 1B.
model:
  family: llama
  layers: 16
  hidden: 2048
  heads: 32
  kv_heads: 8
  mlp: 8192
  tied: true
train:
  steps: 4000
  seq_len: 2048
  global_batch: 256
optimizer:
  kind: adamw
  lr: 0.0001  # --init lowers it for a wide model, unless you set it.
  weight_decay: 0.1
  schedule: cosine
  warmup_fraction: 0.02
  final_lr_scale: 0.1
