# ViT-L/16 as a masked autoencoder; 800 epochs of ImageNet-1k.
# Command:  lexkiln pretrain mae-large --data DATA --out RUN --ranks 8
# Cost:     329.5M parameters, 1024M images; fits 8 GPUs of 80 GB;
#           about 85 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: vit_mae
  layers: 24
  hidden: 1024
  heads: 16
  image_size: 224
  patch: 16
  decoder_layers: 8
  decoder_heads: 16
objective:
  crop_scale: 0.2
train:
  steps: 250000
  global_batch: 4096
  val_every: 5000
  val_examples: 4096
optimizer:
  kind: adamw
  lr: 0.0024
  warmup_fraction: 0.05
  weight_decay: 0.05
  final_lr_scale: 0.0
