# Do the positions of merged visual tokens change a pretrained model's answers? Seven readouts at a quarter of
# the tokens, beside the uncompressed model, on MVBench and Video-MME. Nothing is trained.
# That the paper's 3B and 7B models are Qwen2.5-Omni is inferred. The frames and the policy are ours.
smoke: true

baselines:
  omni-3b: Qwen/Qwen2.5-Omni-3B
  omni-7b: Qwen/Qwen2.5-Omni-7B

evaluations:
  mvbench:
    command: eval choice
    data: OpenGVLab/MVBench
    frames: 16
    max_pixels: 200704 # 448 × 448, which is 256 tokens for two frames
    keep: ["1", "0.25"]
    readouts: [exact, rms, centre, mn_sinc, cutoff, ppe, index]
    reverse: true
    cache_gb: 0 # A clip is read once.
    ranks: 4
  video-mme:
    command: eval choice
    data: lmms-lab/Video-MME
    frames: 32
    max_pixels: 200704
    keep: ["1", "0.25"]
    readouts: [exact, rms, centre, mn_sinc, cutoff, ppe, index]
    cache_gb: 0
    ranks: 4
