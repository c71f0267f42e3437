# Multi-query associative recall at one of Zoology's settings, for a GPU. Each step has fresh samples.
steps: 25000
task:
  name: mqar
  vocab_size: 8192
  last_length: 256
  pairs: 16
model:
  d_model: 128
  n_layers: 2
  d_mlp: 0
  d_state: 32
  head_dim: 32
batch:
  size: 256
  micro: 256
optimizer:
  lr: 2.0e-3
  warmup_fraction: 0.05
checkpoint:
  every: 2500
  milestone_every: 0
validation:
  every: 2500
