# The paper's state-tracking protocol, at the one rate that its authors name.
steps: 10000
precision: fp32
task:
  name: mod3
  validation_samples: 2048
model:
  vocab_multiple: 4 # adds the authors' padding id, which is in the softmax and is never a target
  d_model: 64
  n_layers: 1
  d_mlp: 0
  d_state: 64
  head_dim: 64
  mimo_rank: 1
  tie_embeddings: false
batch:
  size: 256
  micro: 64
optimizer:
  lr: 7.2e-4
  min_lr: 1.0e-6
  warmup_fraction: 0.05
  cosine_steps: 16000
  cooldown_steps: 1000
  cooldown_holds: true
  betas: [0.9, 0.999]
  decayed: matrices
  clip: 10.0
  max_skipped: 10000 # a rate that diverges is a result of the sweep, and must not hold up its report
checkpoint:
  every: 1000
  milestone_every: 0
  keep_best: true
validation:
  every: 250
