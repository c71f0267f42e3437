"""The perplexity of a corpus of text, or of the text in media documents."""
