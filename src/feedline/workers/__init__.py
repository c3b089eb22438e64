"""Processes that run requests, on this host or another."""
