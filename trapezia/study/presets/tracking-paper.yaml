# The paper's state-tracking sweep of eight rates and two seeds, with the rotary model added, and then ten
# further seeds at each model's best rate. Each stack takes one core, and each of Mamba-2's 26 runs on
# arithmetic takes one GPU or one core. For one task, add --set grid.task=mod3.
seeds: [42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53]
tuning_seeds: 2
stack: true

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

tune:
  optimizer.lr: [1.0e-4, 1.93e-4, 3.73e-4, 7.2e-4, 1.39e-3, 2.68e-3, 5.18e-3, 1.0e-2]
