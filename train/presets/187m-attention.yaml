# A Transformer baseline with the depth, width and recipe of the 187M model. The MLP makes up the size.
extends: 187m
model:
  mixer: attention
  d_mlp: 2176
  rope_fraction: 1.0
