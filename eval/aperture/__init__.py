"""Experiments on merged media tokens: accuracy on timed streams, an audit of the algebra, and a figure."""
