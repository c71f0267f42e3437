# The same five mixers for one core, on about the smallest task that attention learns in so few steps.
extends: mqar

train:
  steps: 1300
  task: {vocab_size: 32, last_length: 16, pairs: 4, validation_samples: 512}
  model: {d_model: 32, d_state: 16, head_dim: 16, tie_embeddings: false}
  batch: {size: 32, micro: 32}
  optimizer: {schedule: wsd, cooldown_steps: 200, warmup_fraction: 0.025, weight_decay: 0}
  checkpoint.every: 0
  validation.every: 0

grid: null

tune:
  optimizer.lr: [1.0e-3, 3.0e-3, 1.0e-2]
