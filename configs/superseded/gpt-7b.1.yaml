# Revision 1 of gpt-7b, under which the runs that began with it resume and fork.
model:
  family: qwen3
  layers: 36
  hidden: 4096
  heads: 32
  kv_heads: 8
train:
  steps: 40000
  seq_len: 4096
  global_batch: 1024
optimizer:
  kind: muon
  lr: 0.0005
  weight_decay: 0.1
  schedule: linear
  warmup_fraction: 0.01
  hold_fraction: 0.4
  final_lr_scale: 0.0
