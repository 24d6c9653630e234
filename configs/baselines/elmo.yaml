# A small ELMo: a character CNN, then a forward and a backward LSTM.
# To use it in rnn-tag or rnn-classify, set model.elmo=RUN.
# Command:  lexkiln baseline elmo --data TEXT --out RUN
# See docs/baselines.md for its keys, measured scores and times.
words:
  lowercase: false
model:
  cell: lstm
  layers: 2
  hidden: 160
train:
  epochs: 1
  fewest_steps: 200
  global_batch: 96
  seq_len: 64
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
