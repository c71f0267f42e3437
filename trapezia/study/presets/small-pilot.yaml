# Chooses each arm's rate for the `small` study, and measures how much seeds differ. It scores only validation
# text, and shares no seed with `small`.
seeds: [201, 202, 203, 204, 205]
tuning_seeds: 2
parallel: 2

data:
  sources: [books/train]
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

tune:
  optimizer.lr: [0.01, 0.02, 0.04]

arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}
  # Its width is the one that comes nearest to the others' number of parameters.
  transformer:
    model: {mixer: attention, rope_fraction: 1.0, d_model: 56, head_dim: 28}
    tune: {optimizer.lr: [0.005, 0.01, 0.02]}
