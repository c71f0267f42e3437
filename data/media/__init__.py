"""Video, audio and images as tokens, in documents with text."""
