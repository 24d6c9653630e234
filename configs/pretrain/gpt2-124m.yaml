# GPT-2 small.
# Command:  lexkiln pretrain gpt2-124m --data DATA --out RUN --ranks 8
# Cost:     124.4M parameters (50,257 ids), 10B tokens; fits 8 GPUs of 80 GB;
#           about 5 GPU-hours if each sustains 400 TFLOP/s
# Expected: not measured; OpenAI's model of this shape has a WikiText-2 perplexity of 29.41
model:
  family: gpt2
  layers: 12
  hidden: 768
  heads: 12
train:
  steps: 20000
  seq_len: 1024
  global_batch: 512
optimizer:
  kind: adamw
  lr: 0.0006
  warmup_fraction: 0.01
