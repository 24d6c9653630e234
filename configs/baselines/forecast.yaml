# A small LSTM over the recent values of a series and calendar features.
# Command:  lexkiln baseline forecast --data SERIES.csv --out RUN
# See docs/baselines.md for its keys, measured scores and times.
horizon: 1
model:
  cell: lstm
  layers: 1
  hidden: 48
train:
  epochs: 8
  fewest_steps: 400
  global_batch: 64
  seq_len: 36
optimizer:
  kind: adamw
  lr: 0.005
  weight_decay: 0.1
  momentum: 0.9
  beta2: 0.99
  schedule: linear
  warmup_fraction: 0.03
  hold_fraction: 0.2
  final_lr_scale: 0.0
