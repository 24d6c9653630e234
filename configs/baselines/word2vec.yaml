# Skip-gram with negative sampling, at gensim's default settings.
# Command:  lexkiln baseline word2vec --data TEXT --out RUN
# See docs/baselines.md for its keys, measured scores and times.
vocabulary:
  size: 1000000
  min_count: 5
model:
  kind: skipgram
  hidden: 100
  window: 5
  negatives: 5
train:
  epochs: 5
optimizer:
  lr: 0.025
