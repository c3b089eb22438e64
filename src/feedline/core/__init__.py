"""Errors, settings, nested batches and buffers."""
