"""Multiple-choice questions about clips, scored by likelihood."""
