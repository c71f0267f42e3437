"""Streams with a planted event, followed by text that says when it happened."""
