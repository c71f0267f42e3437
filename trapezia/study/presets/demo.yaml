# What `trapezia demo` runs: a few minutes on two cores.
data:
  sources: [python-stdlib]
  hold_out: 12
  vocab_size: 1024
  validation_tokens: 32768

train:
  extends: tiny
  ranks: 2
  steps: 500
  data.context: 256
  batch: {size: 8, micro: 8}
  checkpoint.every: 250
  validation: {every: 250, tokens: 32768}

arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}

evaluations:
  held-out: {command: eval pg19, lengths: [256, 1000, 2000]}
