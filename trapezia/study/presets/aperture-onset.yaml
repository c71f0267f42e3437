# When does an inserted event begin? Eight readouts, on windows of your own videos compressed eightfold.
# Name the videos: --set data.clips=[a.mp4,b.mp4] data.held_out_clips=[c.mp4]
seeds: [1, 2, 3, 4, 5]
parallel: 2

data:
  streams: onset

train:
  extends: tiny
  steps: 1200
  model: {d_model: 32, d_mlp: 0, mimo_rank: 1, tie_embeddings: false}
  data.context: 14
  batch: {size: 64, micro: 64}
  optimizer.warmup_fraction: 0.05
  checkpoint.every: 0
  validation: {every: 0, tokens: 16384}

arms:
  exact: {model.readout: exact}
  rms: {model.readout: rms}
  centre: {model.readout: centre}
  width_feature: {model.readout: width_feature}
  mn_sinc: {model.readout: mn_sinc}
  cutoff: {model.readout: cutoff}
  ppe: {model.readout: ppe}
  index: {model.readout: index}

evaluations:
  aperture: {command: eval aperture, split: test}
