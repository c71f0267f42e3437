"""Which parts of a clip each of its tokens covers."""
