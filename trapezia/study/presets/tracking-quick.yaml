# The same seven models on two cores. Every model gets the same, easier recipe: a loss on every prefix,
# a curriculum from very short samples, and initial steps long enough for a half turn.
extends: tracking-paper
seeds: [101, 102, 103, 104, 105] # not the seed 42 that the recipe was developed with
tune: null
parallel: 2

train:
  steps: 4000
  batch: {size: 8, micro: 8}
  # The loss sits at 0 until a longer sample fails. With a long memory for Adam's scale, that one gradient
  # would throw the angles off.
  optimizer: {lr: 7.0e-4, betas: [0.9, 0.9], weight_decay: 0, warmup_fraction: 0.025}
  optimizer.cosine_steps: null
  optimizer.cooldown_steps: 0
  task: {supervision: every, lengths: longest, first_length: 6, ramp: geometric, ramp_steps: 2800}
  task.initial_step: 1.5
  task.initial_decay: 0.003
  task.validation_samples: 512
  # The recipe was chosen with these, where the paper's presets have others.
  model.vocab_multiple: 1
  validation.every: 500
  optimizer.cooldown_holds: false
  checkpoint: {every: 500, milestone_every: 500, keep_best: false}

grid:
  task:
    parity: {extends: parity}
    mod3: {extends: mod3}
