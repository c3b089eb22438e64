"""Feedline feeds machine-learning trainers."""
