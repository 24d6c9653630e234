# Skip-gram with character n-grams, so that an unseen word also has a vector.
# Command:  lexkiln baseline fasttext --data TEXT --out RUN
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
