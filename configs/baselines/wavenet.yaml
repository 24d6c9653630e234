# A small WaveNet with a receptive field of 1,024 samples, conditioned on mel frames.
# Command:  lexkiln baseline wavenet --data AUDIO --out RUN
# See docs/speech.md for its keys, measured scores and times.
model:
  condition: mel
  layers: 10
  cycles: 1
  hidden: 32
  skip: 96
train:
  epochs: 6
  fewest_steps: 500
  global_batch: 3
  seq_len: 6000
  val_examples: 48
optimizer:
  kind: muon
  lr: 0.008
  weight_decay: 0.01
  momentum: 0.9
  beta2: 0.99
  schedule: linear
  warmup_fraction: 0.03
  hold_fraction: 0.2
  final_lr_scale: 0.0
