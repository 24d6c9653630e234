# A bidirectional LSTM over words and their characters, for parts of speech or named entities.
# Command:  lexkiln baseline rnn-tag --data DATA --out RUN
# See docs/baselines.md for its keys, measured scores and times.
model:
  cell: lstm
  layers: 1
  hidden: 128
  dropout: 0.3
  word_dropout: 0.1
  characters: true
train:
  epochs: 6
  fewest_steps: 200
  global_batch: 64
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
