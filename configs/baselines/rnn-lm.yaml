# A word-level LSTM language model, with the same vocabulary and held-out lines as `ngram`.
# Command:  lexkiln baseline rnn-lm --data TEXT --out RUN
# See docs/baselines.md for its keys, measured scores and times.
model:
  cell: lstm
  layers: 1
  hidden: 256
  dropout: 0.1
train:
  epochs: 2
  fewest_steps: 200
  global_batch: 96
  seq_len: 32
optimizer:
  kind: muon
  lr: 0.006
  weight_decay: 0.05
  momentum: 0.9
  beta2: 0.99
  schedule: linear
  warmup_fraction: 0.01
  hold_fraction: 0.2
  final_lr_scale: 0.0
