"""Evaluating a model on pictures and sound."""
