# A supervised ViT for a laptop and small images.
# Command:  lexkiln pretrain vit-tiny --data DATA --out RUN
# Cost:     192,000 images; 6 minutes on one CPU core
# Expected: val_accuracy 0.886 after training on the first 10,000 images of Fashion-MNIST
model:
  family: vit
  layers: 4
  hidden: 128
  heads: 4
objective:
  crop_scale: 0.8
  label_smoothing: 0.1
train:
  steps: 1500
  global_batch: 128
  micro_batch: 128
  val_examples: 2000
optimizer:
  kind: muon
  lr: 0.012
  head_lr_scale: 2.0
  momentum: 0.85
  weight_decay: 0.05
  schedule: linear
  hold_fraction: 0.3
  final_lr_scale: 0.0
