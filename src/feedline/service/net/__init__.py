"""Listening and connecting over TCP, and the port for metrics."""
