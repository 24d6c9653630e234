# Japanese web pages and books.
# Command:  lexkiln prepare CORPUS --out DATA --tokenizer TOKENIZER --recipe japanese
clean:
  normalize: nfkc
  languages: ja
  repetition: true
  gopher: true
  c4: true
  mask: true
dedup:
  exact: true
  near: true
