"""The language model, its mixers, generation and the formats of a checkpoint.

Start at `language_model.py` and `mamba3.py`. `mixer.py` has the table of mixers.
"""
