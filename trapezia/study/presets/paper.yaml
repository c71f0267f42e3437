# "Understanding Mamba-3 Through Oscillatory Dynamics": both arms at both sizes, on 100B tokens.
smoke: true
seeds: [42]

data:
  sources: [fineweb-edu]
  tokenizer: meta-llama/Llama-3.1-8B
  validation_tokens: 10000000
  max_tokens: 100001000000 # 190,735 steps read a little over 100B
  parts: 32

train:
  probe.data: fla-hub/pg19

arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}

grid:
  size:
    187m: {extends: 187m, ranks: 16}
    444m: {extends: 444m, ranks: 32}

evaluations:
  fineweb-edu: {command: eval corpus, corpus: fineweb-edu, data: validation}
  pg19: {command: eval pg19}
  codeparrot: {command: eval corpus, corpus: codeparrot}
  math-hard: {command: eval corpus, corpus: math-hard}
  triviaqa: {command: eval corpus, corpus: triviaqa}
  slimpajama: {command: eval corpus, corpus: slimpajama}
  tasks: {command: eval tasks}
  longbench: {command: eval longbench, ranks: 4}
  probe-perplexity: {command: probe perplexity, ranks: 4}
  probe-layers: {command: probe layers, ranks: 4}
  probe-state: {command: probe state}
  probe-phase: {command: probe phase}
  recall: {command: eval recall, ranks: 4} # beyond the paper
