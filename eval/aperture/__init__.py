"""Scoring readouts on the onset and sampling-rate streams, and their report."""
