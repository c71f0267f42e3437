# The 187M model with attention in every sixth block. The MLP makes up the size.
extends: 187m
model:
  layer_pattern: [mamba3, mamba3, mamba3, mamba3, mamba3, attention]
  attention_rope_fraction: 1.0
  d_mlp: 1408
