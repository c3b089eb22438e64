"""Pure integer functions. Their outputs are part of the checkpoint format."""
