data: {sources: [text/train], vocab_size: 288, validation_tokens: 128, books: text/test}
train: {extends: run.yaml}
arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}
evaluations:
  pg19: {command: eval pg19, lengths: [64, 128], scored: 16, device: cpu, backend: chunked}
