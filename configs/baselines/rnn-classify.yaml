# A bidirectional LSTM classifier with max pooling.
# Command:  lexkiln baseline rnn-classify --data DATA --out RUN
# See docs/baselines.md for its keys, measured scores and times.
vocabulary:
  min_count: 1
model:
  cell: lstm
  layers: 1
  hidden: 128
  dropout: 0.4
  word_dropout: 0.1
train:
  epochs: 4
  fewest_steps: 200
  global_batch: 128
  seq_len: 512
optimizer:
  kind: adamw
  lr: 0.003
  weight_decay: 0.1
  momentum: 0.9
  beta2: 0.99
  schedule: linear
  warmup_fraction: 0.03
  hold_fraction: 0.2
  final_lr_scale: 0.0
