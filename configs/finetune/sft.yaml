# Instruction tuning of a GPT on conversations.
# Command:  lexkiln finetune sft --model MODEL --data DATA --out RUN
task:
  dev_fraction: 0.05
train:
  epochs: 2
  global_batch: 32
  compile: false # every batch has another length, and a run is short
  val_every: 500
  val_examples: 128
optimizer:
  kind: adamw
  lr: 5.0e-5 # at width 768
  beta2: 0.999
  weight_decay: 0.0
  schedule: linear
  warmup_fraction: 0.03
  final_lr_scale: 0.0
checkpoint:
  every: 1000
  keep: 1
