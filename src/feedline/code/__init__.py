"""The user's own code: how it reaches workers, how it is called, and whether it has changed."""
