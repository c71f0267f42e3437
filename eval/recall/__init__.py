"""`eval recall`: synthetic tests of what a model can retrieve from a long context."""
