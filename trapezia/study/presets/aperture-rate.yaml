# When does a pulse peak? The same readouts and recipe, trained at 8 frames a second and tested at up to 32.
extends: aperture-onset

data:
  streams: rate
  test_streams: 512

train:
  steps: 500
  data.context: 18
  model.mass_scales_step: true # Training frames have mass 1, so only the weighted tests feel this.
