# A bidirectional LSTM encoder and an LSTM decoder with attention.
# Command:  lexkiln baseline seq2seq --data PAIRS --out RUN
# See docs/baselines.md for its keys, measured scores and times.
model:
  cell: lstm
  layers: 1
  hidden: 192
  attention: dot
  teacher_forcing: 1.0
  dropout: 0.1
train:
  epochs: 4
  fewest_steps: 200
  global_batch: 192
  seq_len: 100
optimizer:
  kind: muon
  lr: 0.008
  weight_decay: 0.05
  momentum: 0.9
  beta2: 0.99
  schedule: linear
  warmup_fraction: 0.03
  hold_fraction: 0.2
  final_lr_scale: 0.0
