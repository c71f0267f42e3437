"""Training many one-layer state-tracking runs at once, by an exact shortcut."""
