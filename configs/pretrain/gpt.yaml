# A modern GPT of any depth, whose other settings follow from scaling rules.
# Command:  lexkiln pretrain gpt --data DATA --out RUN --set model.layers=20 train.tokens=10B
# Cost:     what `lexkiln plan` estimates for the same settings; by default 20 tokens for each parameter of the blocks
# Expected: the losses in docs/scaling.md
scaling:
  rules: true
  seq_len_ramp: true
model:
  family: qwen3
  embedding_norm: true
optimizer:
  kind: muon
  schedule: linear
  warmup_fraction: 0.02
  hold_fraction: 0.38
  final_lr_scale: 0.25
  average_fraction: 0.04
