# The paper's comparison at a size for two cores, with a Transformer beside it. `small-pilot` chose the rates and
# the number of seeds. It reads books/train and books/test. For others: --set data.sources=[DIR] data.books=DIR
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
primary: {evaluation: books, measure: perplexity/256, arm: rotary}
parallel: 2

data:
  sources: [books/train]
  books: books/test
  vocab_size: 512
  validation_tokens: 131072

train:
  extends: tiny
  steps: 1000
  model: {d_model: 48, n_layers: 2, d_mlp: 128, d_state: 32, head_dim: 32, mimo_rank: 1}
  data.context: 256
  batch: {size: 4, micro: 4}
  optimizer: {schedule: linear, warmup_fraction: 0.1}
  checkpoint.every: 0
  validation: {every: 0, tokens: 131072}

arms:
  non-rotary: {model.rope_fraction: 0, optimizer.lr: 0.02}
  rotary: {model.rope_fraction: 0.5, optimizer.lr: 0.02}
  transformer: # This width matches the others' number of parameters.
    model: {mixer: attention, rope_fraction: 1.0, d_model: 56, head_dim: 28}
    optimizer.lr: 0.01

evaluations:
  books: {command: eval pg19, lengths: [256, 2000], scored: 250}
