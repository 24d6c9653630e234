# A masked autoencoder for a laptop and small images.
# Command:  lexkiln pretrain mae-tiny --data DATA --out RUN
# Cost:     128,000 images; 3 minutes on one CPU core
# Expected: val_loss 0.41 after training on the first 10,000 images of Fashion-MNIST
model:
  family: vit_mae
  layers: 4
  hidden: 128
  heads: 4
objective:
  crop_scale: 0.8
train:
  steps: 1000
  global_batch: 128
  micro_batch: 128
  val_examples: 2000
optimizer:
  kind: muon
  lr: 0.003
  final_lr_scale: 0.0
