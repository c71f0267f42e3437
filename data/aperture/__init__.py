"""Aperture: positions that survive merging. Needs only torch and numpy."""
