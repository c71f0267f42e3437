# The paper's state-tracking sweep, with the rotary model added: 336 runs of one GPU or one core each.
seeds: [42, 43]

arms:
  mamba2: {model.mixer: mamba2}
  no_rotation: {model.rope_fraction: 0}
  static: {model.dynamics: static}
  overdamped: {model.dynamics: overdamped}
  critical: {model.dynamics: critical}
  underdamped: {model.dynamics: underdamped}
  rotary: {model.dynamics: rotary}

grid:
  task:
    parity: {extends: parity}
    mod3: {extends: mod3}
    arithmetic: {extends: arithmetic}
  optimizer.lr: [1.0e-4, 1.93e-4, 3.73e-4, 7.2e-4, 1.39e-3, 2.68e-3, 5.18e-3, 1.0e-2]
