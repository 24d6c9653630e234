# Revision 1 of gpt-1b, under which the runs that began with it resume and fork.
model:
  family: qwen3
  layers: 18
  hidden: 2048
  heads: 16
  kv_heads: 8
train:
  steps: 25000
  seq_len: 2048
  global_batch: 512
optimizer:
  kind: muon
  lr: 0.001
  weight_decay: 0.1
  schedule: linear
  warmup_fraction: 0.01
  hold_fraction: 0.4
  final_lr_scale: 0.0
