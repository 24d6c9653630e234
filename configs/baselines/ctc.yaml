# A bidirectional LSTM with CTC over characters, SpecAugment, and beam search with a 3-gram language model.
# Command:  lexkiln baseline ctc --data AUDIO --out RUN
# See docs/speech.md for its keys, measured scores and times.
model:
  encoder: rnn
  units: characters
  layers: 2
  hidden: 96
  stride: 2
  dropout: 0.1
train:
  epochs: 30
  fewest_steps: 600
  global_batch: 32
optimizer:
  kind: muon
  lr: 0.005
  weight_decay: 0.05
  momentum: 0.9
  beta2: 0.99
  schedule: linear
  warmup_fraction: 0.03
  hold_fraction: 0.2
  final_lr_scale: 0.0
