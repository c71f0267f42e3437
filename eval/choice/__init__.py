"""Multiple-choice questions about clips.

`questions` reads them, in the layouts of `benchmarks`, which `staging` downloads. `job` puts them to a
checkpoint and `video` to a pretrained video model, by likelihood or with `letters`. `scores` adds them up.
"""
