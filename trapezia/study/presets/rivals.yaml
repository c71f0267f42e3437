# Five mixers at 187M parameters on 5B tokens, each at its own best rate, beside GPT-2 in bits per byte.
smoke: true
seeds: [1, 2, 3]

data:
  sources: [fineweb-edu]
  tokenizer: meta-llama/Llama-3.1-8B
  validation_tokens: 10000000
  max_tokens: 5010000000
  parts: 8

train:
  ranks: 8
  steps: 9537
  optimizer.warmup_fraction: 0.02

arms:
  attention: {extends: 187m-attention}
  gated-deltanet: {extends: 187m-gated-deltanet}
  mamba2: {extends: 187m-mamba2}
  non-rotary: {extends: 187m, model.rope_fraction: 0}
  rotary: {extends: 187m}

tune:
  optimizer.lr: [1.0e-3, 3.0e-3, 9.0e-3]

baselines:
  gpt2: openai-community/gpt2

# Lengths count bytes, so that every tokenizer meets the same text. 2,000 bytes fit GPT-2's 1,024 positions.
evaluations:
  books: {command: eval pg19, unit: bytes, lengths: [1000, 2000], scored: 400}
