# A GMM-HMM on MFCCs, with three states for each phoneme.
# Command:  lexkiln baseline hmm --data AUDIO --lexicon cmudict.dict --out RUN
# See docs/speech.md for its keys, measured scores and times.
model:
  states: 3
  gaussians: 16
  passes: 3
  word_penalty: 40
