data: {sources: [text/train], vocab_size: 288, validation_tokens: 128, books: text/test}
train: {extends: run.yaml}
seeds: [1, 2]
trunk: {steps: 4, optimizer.schedule: constant}
arms:
  plain: {}
  clipped: {optimizer.clip: 0.1, tune: {optimizer.lr: [0.003, 0.01]}}
primary: {evaluation: pg19, measure: perplexity/64}
evaluations:
  pg19: {command: eval pg19, lengths: [64], scored: 16, device: cpu, backend: chunked}
