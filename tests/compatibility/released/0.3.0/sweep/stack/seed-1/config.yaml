run_dir: $HERE/stack/seed-1
steps: 8
seed: 1
arm: null
group: null
device: cpu
precision: fp32
backend: cpu
compile: false
activation_checkpointing: false
init_from: null
init_order: continue
stop_at: null
peak_tflops: 1.0
loggers: []
model:
  mixer: mamba3
  vocab_size: 3
  vocab_multiple: 4
  d_model: 8
  n_layers: 1
  d_mlp: 0
  d_state: 8
  head_dim: 8
  expand: 2
  n_groups: 1
  mimo_rank: 1
  rope_fraction: 0.5
  dynamics: rotary
  overdamping: 1.0
  out_norm: false
  decay_activation: heavy_tail
  decay_floor: 0.0001
  conv_width: 4
  tie_embeddings: false
  media_pairs: 0
  picture_features: 0
  sound_features: 0
  readout: exact
  media_bias: true
  mass_scales_step: false
  attention_every: 0
  kv_heads: 0
  attention_rope_fraction: null
  rope_base: 10000.0
  mixer_options: {}
data:
  path: null
  mix: {}
  context: 2048
  reset_documents: false
task:
  name: mod3
  first_length: 40
  last_length: 160
  ramp_steps: 6000
  ramp: linear
  lengths: uniform
  supervision: last
  test_length: 224
  validation_samples: 8
  initial_step: null
  initial_decay: null
batch:
  size: 4
  micro: 4
optimizer:
  lr: 0.00072
  min_lr: 1.0e-06
  warmup_fraction: 0.05
  cosine_steps: 16000
  cooldown_steps: 2
  cooldown_holds: true
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.1
  decayed: matrices
  clip: 10.0
  max_skipped: 10000
checkpoint:
  every: 1000
  every_minutes: 30.0
  keep: 3
  milestone_every: 0
  keep_best: true
validation:
  every: 250
  tokens: 10000000
probe:
  data: null
  lengths:
  - 2000
  - 8000
  - 16000
  - 32000
  - 64000
  books: 32
diagnostics:
  every: 0
deepspeed:
  zero_stage: 0
  settings: {}
  timeout_minutes: 15.0
  long_timeout_minutes: 60.0
trust_code: false
allow_edited_mixer: false
