"""A study: arms, a grid and seeds, turned into commands with dependencies and run to a report."""
