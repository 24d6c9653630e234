# English web pages.
# Command:  lexkiln prepare CRAWL --out DATA --tokenizer TOKENIZER --recipe web
clean:
  normalize: nfc
  languages: en
  repetition: true
  gopher: true
  c4: true
  mask: true
dedup:
  exact: true
  near: true
