# The five mixers beside GPT-2 in minutes on one core. It tries the commands out, and ranks nothing.
data:
  sources: [python-stdlib]
  hold_out: 4
  vocab_size: 512
  max_tokens: 200000
  validation_tokens: 4096

train:
  extends: tiny

arms:
  attention: {model.mixer: attention, model.rope_fraction: 1.0}
  gated-deltanet: {model.mixer: gated_deltanet}
  mamba2: {model.mixer: mamba2}
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}

baselines:
  gpt2: openai-community/gpt2

evaluations:
  code: {command: eval pg19, unit: bytes, lengths: [400], scored: 200, limit: 8}
