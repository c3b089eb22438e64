"""A service: the dispatcher, its workers, and a trainer's way to them."""
