"""Zip archives, which stand for folders."""
