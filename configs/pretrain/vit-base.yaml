# ViT-B/16, supervised; 300 epochs of ImageNet-1k.
# Command:  lexkiln pretrain vit-base --data DATA --out RUN --ranks 8
# Cost:     86.6M parameters (1,000 classes), 384M images; fits 8 GPUs of 80 GB;
#           about 27 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured
model:
  family: vit
  layers: 12
  hidden: 768
  heads: 12
  image_size: 224
  patch: 16
objective:
  label_smoothing: 0.1
  randaugment_ops: 2
  mixup: 0.5
train:
  steps: 375000
  global_batch: 1024
  val_every: 5000
  val_examples: 50000
optimizer:
  kind: adamw
  lr: 0.0006
  warmup_fraction: 0.05
  weight_decay: 0.2
  final_lr_scale: 0.0
