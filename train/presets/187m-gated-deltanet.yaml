# Gated DeltaNet with the depth, width, state size and recipe of the 187M model. The MLP makes up the size.
extends: 187m
model:
  mixer: gated_deltanet
  head_dim: 256 # six heads, with keys of 128 channels and values of 256
  d_mlp: 1152
