# An LSTM decoder that attends to the feature map of a frozen ResNet-50, which is downloaded.
# Command:  lexkiln baseline caption --data COCO --out RUN
# See docs/baselines.md for its keys.
encoder: microsoft/resnet-50
vocabulary:
  size: 10000
  min_count: 1
model:
  cell: lstm
  layers: 1
  hidden: 192
  attention: additive
  dropout: 0.2
train:
  epochs: 5
  fewest_steps: 300
  global_batch: 32
  seq_len: 50
optimizer:
  kind: adamw
  lr: 0.003
  weight_decay: 0.05
  momentum: 0.9
  beta2: 0.99
  schedule: linear
  warmup_fraction: 0.03
  hold_fraction: 0.2
  final_lr_scale: 0.0
