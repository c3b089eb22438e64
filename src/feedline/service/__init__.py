"""Workers, here or elsewhere, and everything that talks to them."""
