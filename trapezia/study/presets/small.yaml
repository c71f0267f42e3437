# The paper's comparison at a size for two cores: one pass over about 26 MB of books, with three seeds.
# It reads books/train and books/test. For others: --set data.sources=[DIR] data.books=DIR
seeds: [1, 2, 3]
parallel: 2

data:
  sources: [books/train]
  books: books/test
  vocab_size: 4096
  validation_tokens: 65536

train:
  extends: tiny
  steps: 1650
  model: {d_model: 96, n_layers: 4, d_mlp: 128, d_state: 32, head_dim: 32, mimo_rank: 4}
  data.context: 1024
  batch: {size: 4, micro: 4}
  optimizer: {lr: 6.0e-3, min_lr: 1.0e-4, warmup_fraction: 0.05}
  checkpoint: {every: 150, milestone_every: 0}
  validation: {every: 150, tokens: 32768}

arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}

evaluations:
  books: {command: eval pg19}
  probe-perplexity: {command: probe perplexity, lengths: [2000]}
  probe-state: {command: probe state}
  probe-phase: {command: probe phase}
