# Mamba-2 with the depth, width, state size and recipe of the 187M model. The MLP makes up the size.
extends: 187m
model:
  mixer: mamba2
  d_mlp: 1536
