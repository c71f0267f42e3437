"""Probes of what a trained model does with its phase. evaluators.py lists them, and each has a module."""
