extends: mod3
task:
  name: arithmetic
  ramp_steps: 10000
  validation_samples: 4096
model:
  n_layers: 3
  overdamping: 0.95
optimizer:
  warmup_fraction: 0.1
  cosine_steps: null
  cooldown_steps: 0
  cooldown_holds: false
