"""Pretraining. `launch.train` sets a run up, and `loop.Loop` takes its steps."""
