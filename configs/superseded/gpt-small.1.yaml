# Revision 1 of gpt-small, under which the runs that began with it resume and fork.
model:
  family: qwen3
  layers: 12
  hidden: 768
  heads: 12
train:
  steps: 10000
  seq_len: 1024
  global_batch: 512
optimizer:
  kind: muon
  lr: 0.002
  weight_decay: 0.05
  schedule: linear
  warmup_fraction: 0.01
  hold_fraction: 0.4
  final_lr_scale: 0.0
