# PUBLISHED FIGURES. Every number in this file was copied from a paper, and none was measured with trapezia.
# Reports and probes print them beside their own figures, and label them as published.

# The paper's language models, for `trapezia compare`.
language_models:
  source: Liang and Song, “Understanding Mamba-3 Through Oscillatory Dynamics” (arXiv:2610.13341)
  # A run is one of these models if it has the recipe, one of the sizes and one of the variants.
  recipe:
    steps: 190735
    init_from: null
    branch_from: null
    model.mixer: mamba3
    model.vocab_size: 128256
    model.d_state: 128
    model.head_dim: 64
    model.expand: 2
    model.n_groups: 1
    model.mimo_rank: 4
    model.dynamics: rotary
    model.out_norm: false
    model.decay_activation: heavy_tail
    model.decay_floor: 1.0e-4
    model.tie_embeddings: true
    data.context: 2048
    data.reset_documents: false
    batch.size: 256
    optimizer.name: adamw
    optimizer.schedule: cosine
    optimizer.warmup_steps: null
    optimizer.min_lr: 1.0e-5
    optimizer.warmup_fraction: 0.00375
    optimizer.cosine_steps: null
    optimizer.cooldown_steps: 0
    optimizer.betas: [0.9, 0.95]
    optimizer.eps: 1.0e-8
    optimizer.weight_decay: 0.1
    optimizer.decayed: projections
    optimizer.clip: 1.0
  unset:
    [model.attention_every, model.layer_pattern, model.picture_features, model.sound_features, data.carry_state]
  sizes:
    187M: {model.d_model: 768, model.n_layers: 12, model.d_mlp: 1280, optimizer.lr: 3.0e-3}
    444M: {model.d_model: 1024, model.n_layers: 24, model.d_mlp: 1792, optimizer.lr: 1.5e-3}
  variants: {0.0: non-rotary, 0.5: rotary}  # by model.rope_fraction
  # A result that has one of these settings must have this value of it.
  protocol: {num_fewshot: {}, max_length: 2048, max_prompt_tokens: 65536}
  # Each measure names the evaluator (or the logged loss) and the key of ours that stand beside it.
  measures:
    "Validation perplexity (published: FineWeb-Edu)":
      evaluator: metrics/validation_loss
      key: perplexity
      figures: {187M non-rotary: 16.32, 187M rotary: 16.18, 444M non-rotary: 12.68, 444M rotary: 12.60}
    LAMBADA perplexity:
      evaluator: tasks
      key: task/lambada_openai/perplexity
      figures: {187M non-rotary: 38.04, 187M rotary: 32.97, 444M non-rotary: 18.38, 444M rotary: 17.19}
    Mean of the seven tasks:
      evaluator: tasks
      key: mean
      figures: {187M non-rotary: 43.63, 187M rotary: 43.43, 444M non-rotary: 50.18, 444M rotary: 51.08}
    LongBench-E:
      evaluator: longbench
      title: LongBench-E  # the same evaluator also scores plain LongBench, under that title
      key: mean
      figures: {187M non-rotary: 9.76, 187M rotary: 9.53, 444M non-rotary: 10.61, 444M rotary: 13.22}

# The official 1.5B checkpoints on PG-19, for `probe perplexity` and `probe state`.
probes:
  source: arXiv:2610.13341
  perplexity:  # by context length: the native perplexity, and the ratio to it under each intervention
    SISO:
      native: {2000: 21.09, 16000: 21.41, 64000: 20.60}
      removal: {2000: 3.22, 16000: 13.34, 64000: 41.33}
      reversal: {2000: 7.22, 16000: 27.93, 64000: 74.10}
      shuffle: {2000: 2.38, 16000: 4.49, 64000: 7.25}
      decay: {2000: 5.43, 16000: 5.91, 64000: 6.08}
      tail_b: {64000: 9.04}
      tail_c: {64000: 12.18}
      tail_both: {64000: 2.08}
    MIMO:
      native: {2000: 21.12, 16000: 21.47, 64000: 20.52}
      removal: {2000: 9.34, 16000: 14.92, 64000: 15.08}
      reversal: {2000: 3.52, 16000: 3.67, 64000: 3.60}
      shuffle: {2000: 3.05, 16000: 3.28, 64000: 3.20}
      decay: {2000: 1.22, 16000: 1.21, 64000: 1.21}
      tail_b: {64000: 4.89}
      tail_c: {64000: 5.74}
      tail_both: {64000: 2.90}
  state_length: 64000
  state:
    SISO:
      native: {cosine: 0.294, rms: 7.621}
      removal: {cosine: 0.474, rms: 9.437}
    MIMO:
      native: {cosine: 0.242, rms: 10.078}
      removal: {cosine: 0.499, rms: 12.047}

# State tracking, for `trapezia tracking`.
tracking:
  source: arXiv:2610.13341
  variants_of: mamba3  # the mixer whose dynamics the rows after the first are
  scaled_accuracy:
    mamba2: {parity: 3.91, mod3: 0.04, arithmetic: 36.76}
    no_rotation: {parity: 3.03, mod3: 0.78, arithmetic: 48.95}
    static: {parity: 4.05, mod3: 0.85, arithmetic: 25.49}
    overdamped: {parity: 3.27, mod3: 0.58, arithmetic: 81.60}
    critical: {parity: 3.22, mod3: 0.32, arithmetic: 1.97}
    underdamped: {parity: 100.00, mod3: 95.26, arithmetic: 95.68}
  recipe:
    steps: 10000
    precision: fp32
    batch.size: 256
    model.d_model: 64
    model.d_state: 64
    model.head_dim: 64
    model.n_layers: 1
    model.d_mlp: 0
    model.mimo_rank: 1
    model.expand: 2
    model.rope_fraction: 0.5
    model.overdamping: 1.0
    model.out_norm: false
    model.decay_activation: heavy_tail
    model.tie_embeddings: false
    optimizer.name: adamw
    optimizer.schedule: cosine
    optimizer.warmup_steps: null
    optimizer.min_lr: 1.0e-6
    optimizer.decayed: matrices
    optimizer.warmup_fraction: 0.05
    optimizer.cosine_steps: 16000
    optimizer.cooldown_steps: 1000
    optimizer.cooldown_holds: true
    optimizer.betas: [0.9, 0.999]
    optimizer.weight_decay: 0.1
    optimizer.clip: 10.0
    task.first_length: 40
    task.last_length: 160
    task.ramp_steps: 6000
    task.ramp: linear
    task.lengths: uniform
    task.supervision: last
    task.test_length: 224
    task.initial_step: null
    task.initial_decay: null
  changes_by_task:
    arithmetic:
      model.n_layers: 3
      model.overdamping: 0.95
      optimizer.warmup_fraction: 0.1
      optimizer.cosine_steps: null
      optimizer.cooldown_steps: 0
      optimizer.cooldown_holds: false
      task.ramp_steps: 10000

# For `aperture report` and `aperture audit`. The figures are text, with the paper's own digits.
aperture:
  source: "Aperture: Merge-Consistent Rotary States for Compressed Tokens"
  onset_gain_of_exact: {width_feature: "+3.25 pt [+1.55, +4.94]", centre: "-0.20 pt, unresolved"}
  accuracy_at_32_fps: {rms: "99.7", width_feature: "84.5"}
  video_qa:
    mvbench: {exact: "65.63", ppe: "67.12"}
    mvbench_gain_of_exact: {centre: "within 0.5 pt"}
    same_answer_reversed: "66"
  audit:
    trees: "5.33e-15"
    normalised: "0.2684"
    summary_unequal: "0.220"
    summary_equal: "6.5e-17"
    width_recovery: "1.03e-14"
    rank_centres: "1"
    rank_boundary: "0"
    rank_span_odd: "0"
    rank_span_even: "1"
    centre_bound: ">= 4"
    cost_folded: "+2.8%"
    cost_unfolded: "+25%"
