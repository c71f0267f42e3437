extends: mod3
task:
  name: parity
  validation_samples: 4096
model:
  vocab_multiple: 3
validation:
  every: 100
