"""Video, sound and images as tokens, in documents with text."""
