# Revision 1 of gpt-medium, under which the runs that began with it resume and fork.
model:
  family: qwen3
  layers: 24
  hidden: 1024
  heads: 16
train:
  steps: 20000
  seq_len: 1024
  global_batch: 512
optimizer:
  kind: muon
  lr: 0.0015
  weight_decay: 0.05
  schedule: linear
  warmup_fraction: 0.01
  hold_fraction: 0.4
  final_lr_scale: 0.0
