"""Training many state-tracking runs at once, by exact shortcuts."""
