# A 5-gram language model of words, with interpolated, modified Kneser-Ney smoothing.
# Command:  lexkiln baseline ngram --data TEXT --out RUN
# See docs/baselines.md for its keys, measured scores and times.
order: 5
vocabulary:
  size: 50000
  min_count: 2
