# Logistic regression on the TF-IDF of word and character n-grams.
# Command:  lexkiln baseline tfidf --data DATA --out RUN
# See docs/baselines.md for its keys, measured scores and times.
features:
  weighting: tfidf
  word_ngrams: 2
  char_ngrams: 4
penalty: 0.1
