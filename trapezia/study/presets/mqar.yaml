# Recall against the size of the state: five mixers at four widths, each at its own best rate, on one GPU a run.
seeds: [1, 2, 3]

train:
  extends: mqar

arms:
  attention: {model.mixer: attention, model.rope_fraction: 1.0}
  gated-deltanet: {model.mixer: gated_deltanet}
  mamba2: {model.mixer: mamba2}
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}

grid:
  model.d_model: [32, 64, 128, 256]

tune:
  optimizer.lr: [1.0e-4, 4.6e-4, 2.2e-3, 1.0e-2]

evaluations:
  mqar: {command: eval mqar}
