# ModernBERT for a laptop, trained with Muon. It converges much faster than bert-tiny.
# Command:  lexkiln pretrain modernbert-tiny --data DATA --out RUN
# Cost:     2.5M tokens; 7 minutes on one CPU core
# Expected: val_mask_loss 5.25 on 16 MB of Wikipedia with 8,192 WordPiece ids; a unigram model has 7.16
model:
  family: modernbert
  layers: 4
  hidden: 256
  heads: 4
objective:
  mask_rate: 0.3
train:
  steps: 600
  seq_len: 128
  global_batch: 32
  micro_batch: 32
optimizer:
  kind: muon
  lr: 0.003
  momentum: 0.9
  weight_decay: 0.0
  schedule: linear
  warmup_fraction: 0.02
  hold_fraction: 0.4
  final_lr_scale: 0.0
