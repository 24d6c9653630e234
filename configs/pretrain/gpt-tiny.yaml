# A modern GPT for a laptop, with RoPE, RMSNorm, QK-norm, a gated MLP and the Muon optimizer.
# Command:  lexkiln pretrain gpt-tiny --data DATA --out RUN
# Cost:     2.0M tokens; 11 minutes on one CPU core
# Expected: val_loss 4.85 (1.83 bits per byte) on 16 MB of Wikipedia with 8,192 BPE ids; a unigram model has 7.28
model:
  family: qwen3
  layers: 4
  hidden: 256
  heads: 4
train:
  steps: 500
  seq_len: 256
  global_batch: 16
  micro_batch: 16
optimizer:
  kind: muon
  lr: 0.007
  momentum: 0.85
  weight_decay: 0.0
  schedule: linear
  warmup_fraction: 0.02
  hold_fraction: 0.4
  final_lr_scale: 0.0
