"""The user's own code: which modules it is, how it reaches workers, and whether it has changed."""
