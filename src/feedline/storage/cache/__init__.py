"""The disk cache that a host's processes share."""
