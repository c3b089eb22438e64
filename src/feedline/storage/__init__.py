"""Bytes: listing, reading and the disk cache."""
