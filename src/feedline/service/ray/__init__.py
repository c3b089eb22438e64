"""A service's workers on a Ray cluster."""
