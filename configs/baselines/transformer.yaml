# A small version of the original Transformer, with post-norm blocks, sinusoidal positions and label smoothing.
# Command:  lexkiln baseline transformer --data PAIRS --out RUN
# See docs/baselines.md for its keys, measured scores and times.
model:
  layers: 2
  hidden: 128
  heads: 4
  dropout: 0.1
  label_smoothing: 0.1
train:
  epochs: 4
  fewest_steps: 200
  global_batch: 192
  seq_len: 100
optimizer:
  kind: muon
  lr: 0.006
  weight_decay: 0.05
  momentum: 0.9
  beta2: 0.99
  schedule: linear
  warmup_fraction: 0.03
  hold_fraction: 0.2
  final_lr_scale: 0.0
