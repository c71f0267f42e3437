# The smallest whole study: two ranks and no download. It tries out a machine or a site file.
data:
  sources: [python-stdlib]
  hold_out: 4
  vocab_size: 512
  max_tokens: 200000
  validation_tokens: 4096
  parts: 2

train:
  extends: tiny
  ranks: 2

arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}

evaluations:
  pg19: {command: eval pg19, lengths: [128, 512]}
