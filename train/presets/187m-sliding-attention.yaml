# The Transformer baseline with a window of a quarter of its context in every layer.
extends: 187m-attention
model:
  mixer: sliding_attention
  window: 512
