"""The names of the controls, which spoil the streams of a task's first test."""

SHUFFLED, PERMUTED_WIDTHS = CONTROLS = "shuffled", "permuted-widths"
