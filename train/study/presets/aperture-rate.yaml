# When does a pulse peak? The same readouts and recipe, trained at 8 frames a second and tested at up to 32.
extends: aperture-onset

data:
  streams: rate
  train_streams: 16384
  test_streams: 512

train:
  steps: 400
  data.context: 18
  batch: {size: 32, micro: 32}
  model.mass_scales_step: true # Training frames have mass 1, so only the weighted tests feel this.
