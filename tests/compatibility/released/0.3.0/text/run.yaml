extends: tiny
steps: 8
device: cpu
backend: chunked
peak_tflops: 1
model: {d_model: 8, n_layers: 1, d_mlp: 16, d_state: 8, head_dim: 8, mimo_rank: 2}
data.context: 24
batch: {size: 4, micro: 2}
validation: {every: 4, tokens: 128}
