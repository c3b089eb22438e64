"""From the ways that people name files to a list of paths."""
