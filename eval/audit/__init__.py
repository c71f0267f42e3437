"""Aperture's algebraic claims, measured through this project's own code."""
