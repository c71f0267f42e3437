# The recipe of version 0.1.0, which a folder that was begun with it keeps.
extends: tracking-quick
train:
  optimizer: {lr: 2.0e-3, betas: [0.9, 0.99]}
  task.initial_decay: 0.01
