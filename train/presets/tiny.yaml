# Seconds on one core, on any prepared set: the vocabulary comes from the data, and d_state and the
# context grow to hold its media.
steps: 40
model:
  d_model: 64
  n_layers: 2
  d_mlp: 128
  d_state: 32
  head_dim: 32
  mimo_rank: 2
data:
  context: 64
batch:
  size: 8
  micro: 8
optimizer:
  lr: 1.0e-2
  warmup_fraction: 0.1
checkpoint:
  every: 20
  milestone_every: 0
validation:
  every: 20
  tokens: 4096
