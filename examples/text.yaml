# A small language model from scratch, in about five CPU-minutes.
#
# It reads JSONL with a `text` field from data/text/ in this folder; any text will do. The figures in docs/benchmarks.md
# are for 15 MB of public-domain text: four books (a chapter a line) and Pepys's diary (a paragraph a line) from
# https://standardebooks.org, and the Universal Declaration of Human Rights in 388 translations (udhr2 in NLTK's data).
#   batchloom train text.yaml --out runs/text
#   batchloom generate runs/text "Up, and to the office, where" --temperature 0.8
tokenizer: {train: {vocab_size: 2048}}
sources:
  books: {kind: text, path: data/text/books.jsonl.gz, validation: 0.02}
  diary: {kind: text, path: data/text/diary.jsonl.gz, validation: 0.02}
  udhr: {kind: text, path: data/text/udhr.jsonl.gz, validation: 0.02}
batch: {layout: packed, rows: 8, length: 256}
train:
  model: {layers: 2, width: 96, heads: 3}
  steps: 1100
  learning_rate: 0.008
  decay: linear
  final_rate_share: 0
  log_every: 50
  checkpoint_every: 250
  evaluate_batches: 10
