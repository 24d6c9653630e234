# Word segmentation, tagging, lemmatization and dependency parsing from raw text.
# Command:  lexkiln finetune parse --model MODEL --data TREEBANK --out RUN
train:
  epochs: 5
  global_batch: 16
  micro_batch: 16
  compile: false # every batch has another length, and a run is short
  val_every: 500
  val_examples: 128
optimizer:
  kind: adamw
  lr: 5.0e-5 # at width 768
  beta2: 0.98
  weight_decay: 0.01
  schedule: linear
  warmup_fraction: 0.06
  final_lr_scale: 0.0
checkpoint:
  every: 1000
  keep: 1
