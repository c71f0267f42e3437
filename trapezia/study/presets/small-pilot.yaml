# Chooses each arm's rate for the `small` study, and measures how much seeds differ. It scores only validation
# text, and shares no seed with `small`.
extends: small
seeds: [201, 202, 203, 204, 205]
tuning_seeds: 2
primary: null
evaluations: {}
data.books: null

tune:
  optimizer.lr: [0.01, 0.02, 0.04]

arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}
  transformer:
    model: {mixer: attention, rope_fraction: 1.0, d_model: 56, head_dim: 28}
    tune: {optimizer.lr: [0.005, 0.01, 0.02]}
