"""Runs requests: what workers do, and the calling thread when there are none."""
