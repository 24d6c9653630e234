# Image classification from a pre-trained ViT or masked autoencoder.
# Command:  lexkiln finetune images --model MODEL --data IMAGES --out RUN
model:
  family: vit
objective:
  crop_scale: 0.8
train:
  global_batch: 32
  micro_batch: 32
  val_every: 1000
optimizer:
  kind: adamw
  lr: 1.0e-4 # at width 768
  beta2: 0.999
  weight_decay: 0.01
  schedule: linear
  warmup_fraction: 0.06
  final_lr_scale: 0.0
checkpoint:
  every: 1000
  keep: 1
stability:  # Once a classifier fits its data, one hard batch has a much larger gradient than all others.
  spike_factor: 0
  stop_on_divergence: false
